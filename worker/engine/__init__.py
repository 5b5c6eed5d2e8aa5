"""Continuous batching over a paged KV pool. It knows tokens, and nothing of text or jobs."""
