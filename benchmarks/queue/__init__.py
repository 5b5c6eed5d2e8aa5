"""The queue alone, with workers that do no inference. docs/queue-performance.md has the method."""
