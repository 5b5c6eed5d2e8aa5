"""Attention over the paged KV pool: one interface, a reference and tuned back ends."""
