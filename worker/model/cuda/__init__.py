"""Triton kernels, fused layers and graphs that make a loaded model fast on a CUDA device."""
