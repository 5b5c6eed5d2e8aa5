"""The worker: polls a coordinator, generates, and reports OpenAI-style replies."""
