"""Guesses an answer's next tokens, so that one pass over the weights can confirm several."""
