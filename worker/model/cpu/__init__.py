"""Transformations that make a loaded model fast on a CPU."""
