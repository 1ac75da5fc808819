"""Implements speculative decoding: guesses the next tokens, so that one pass verifies several."""
