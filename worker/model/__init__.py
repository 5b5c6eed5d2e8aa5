"""Loads a transformers model and runs packed steps through it."""
