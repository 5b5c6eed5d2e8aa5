"""The coordinator: the queue and its HTTP API. It never imports torch or the worker."""
