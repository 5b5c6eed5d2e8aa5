"""From a request to token sequences, and from their tokens to an OpenAI reply."""
