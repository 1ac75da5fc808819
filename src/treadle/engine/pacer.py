"""Sizes chunks of prompts by time, so that answers keep streaming while a long prompt is read."""

LEAST_TOKENS = 16  # below this, reading the weights is most of a step, and smaller saves no time
FIRST_TOKENS = 64


class Pacer:
    """A token's cost depends on the model, the machine and its position, so it is measured."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.tokens = FIRST_TOKENS  # of prompts, in the next step

    def observe(self, prompt_tokens: int, seconds: float) -> None:
        """Repeated, this settles on the chunk whose whole step takes the target time."""
        fitting = int(prompt_tokens * self._seconds / max(seconds, 1e-6))
        # A small chunk that came in on time says nothing against a larger one.
        if prompt_tokens and (seconds > self._seconds or fitting > self.tokens):
            self.tokens = max(fitting, LEAST_TOKENS)
