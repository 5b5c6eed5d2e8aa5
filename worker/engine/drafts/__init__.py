"""Speculative decoding: guesses at a sequence's next tokens, and which of them are worth a try."""
