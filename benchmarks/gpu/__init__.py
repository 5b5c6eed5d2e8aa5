"""The CUDA back end's tests and benchmark, for a machine with only torch and transformers."""
