"""Serves a worker's layers to clients that bring their own hidden states."""
