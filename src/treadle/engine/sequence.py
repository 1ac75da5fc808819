"""Holds a request's state inside the engine."""

from treadle.backends.base import TokenLogprobs
from treadle.engine.messages import PrefixBlocks, Request
from treadle.engine.sampling_state import SamplingState


class Sequence:
    """Holds a request's tokens so far, and the KV blocks that they have been computed into.

    Preemption resets `blocks` and `num_computed`, and keeps all the rest.
    """

    def __init__(self, request: Request, imported_blocks: PrefixBlocks | None = None) -> None:
        self.request = request
        self.tokens = [*request.prompt, *request.resumed_tokens]
        self.sampling_state = SamplingState(request)
        self.imported_blocks = imported_blocks  # until they have been written to the KV cache
        self.blocks: list[int] = []
        self.num_computed = 0
        self.num_cached_tokens: int | None = None  # found in the prefix cache at first admission
        self.block_hashes: list[bytes] = []
        self.prompt_logprobs: list[TokenLogprobs] = []  # until the first output takes them
        self.first_scheduled_time = 0.0

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def num_remaining(self) -> int:
        """Return how many more tokens the request's `max_tokens` allows."""
        return self.request.max_tokens - self.num_generated

    @property
    def is_decoding(self) -> bool:
        """Return whether the answer has begun and only its latest token is left to compute."""
        return self.num_computed + 1 == len(self.tokens) > len(self.request.prompt)

    @property
    def first_logits_position(self) -> int:
        """Return the first position whose logits are still needed. No cache hit can skip it."""
        if self.request.params.prompt_logprobs is None or self.num_generated:
            return len(self.tokens) - 1
        return len(self.prompt_logprobs)
