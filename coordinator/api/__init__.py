"""The HTTP API. A route parses its request, calls the store and shapes the reply."""
