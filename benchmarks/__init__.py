"""inferq against plain transformers. Run `python -m benchmarks --help` from the checkout."""
