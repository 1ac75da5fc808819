"""Estimates how often draft tokens are accepted."""

DECAY = 0.96  # of the weight of past tokens, at each new one


class AcceptanceRate:
    """Keeps a moving average of how often one kind of draft token is right, from a prior."""

    def __init__(self, prior: float) -> None:
        self.value = self._prior = prior
        self._weight = 3.0

    def record(self, accepted: bool) -> None:
        """Add one draft token's outcome to the average."""
        self._weight = self._weight * DECAY + 1
        self.value += (accepted - self.value) / self._weight

    def relax_to_prior(self) -> None:
        """Move the estimate a little towards the prior, so that an unused proposer is retried."""
        self.value += (self._prior - self.value) / 100
