"""inferq: a durable queue for LLM inference."""
