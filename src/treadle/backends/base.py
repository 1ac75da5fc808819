"""What the engine asks of a backend, and the records it hands over."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.backends.ops import Ops, Rope
from treadle.backends.weights import TensorSource, Weight

# [rows, width] values on the device. The engine only ever indexes their rows.
Array = Any
Floats = NDArray[np.float32]
Blocks = NDArray[np.uint8]  # of the KV cache: [blocks, heads, bytes]

HEAD_ROWS = 128  # logits at a time: 78 MB for the largest vocabularies
MAX_LOGPROBS = 100


class Chunk(NamedTuple):
    """One request's run of consecutive tokens in a batch."""

    start: int  # the first token's position in the cache
    size: int
    blocks: list[int]


@dataclass(frozen=True)
class Batch:
    tokens: list[int]
    rope_positions: list[int]  # [token][axis], flat
    chunks: list[Chunk]
    selected: list[int]  # indices into `tokens` of the rows whose hidden states are wanted
    replaced: list[int] = field(default_factory=list)  # indices into `tokens` of an image's
    embeddings: list[Array] = field(default_factory=list)  # their rows, when laid end to end
    states: list[Floats] = field(default_factory=list)  # one for each token, for Ops.states


class Patches(NamedTuple):
    """An image as an encoder takes it."""

    pixels: NDArray[np.float32]  # a row for each patch, window by window
    rope_positions: list[int]
    window_sizes: list[int]


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    head_dim: int
    latent_dim: int = 0  # if set, values are not stored: they are this much of each key
    precise: bool = False  # a router follows, where a rounding error can change the experts


@dataclass(frozen=True)
class Limits:
    """The largest that a step can be."""

    tokens: int
    requests: int
    length: int  # of a sequence
    width: int  # of the trunk's output
    vocab_size: int = 0
    patches: int = 0  # of an image
    patches_per_token: int = 1
    takes_states: bool = False


class Cost(NamedTuple):
    """Time, and the work in it that cannot be avoided. A multiply and an add are two operations."""

    seconds: float = 0
    bytes: float = 0  # of weights and the KV cache
    float_operations: float = 0
    integer_operations: float = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*map(operator.add, self, other))


@dataclass(slots=True)
class Draw:
    """How to choose one token from one row of logits. The fields apply in order."""

    repetition_penalty: float = 1.0
    repeated: Collection[int] = ()
    bias: Mapping[int, float] = field(default_factory=dict)
    allowed: NDArray[np.bool_] | None = None  # for each of the tokenizer's tokens
    temperature: float = 1.0  # 0 takes the best token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # the random number, in [0, 1)


class Score(NamedTuple):
    """A token's standing in the model's own distribution, before any penalty or filter."""

    logprob: float
    rank: int
    best: list[tuple[int, float]]  # the likeliest tokens with their logprobs, best first


class Team(NamedTuple):
    """How the ranks of one model find each other."""

    rank: int
    size: int
    host: str  # this rank's own address
    store: tuple[str, int]  # the first rank's, for torch.distributed
    listener: int | None = None  # on the first rank, a file descriptor that is bound to it
    memory: int | None = None  # on one host, the file descriptor of memory that all share


class Backend(Protocol):
    on_host: bool  # its memory is the machine's own
    batch_invariant: bool  # a token's logits do not depend on the rest of the batch
    block_multiple: int  # of the tokens in a KV block
    cache_share: float  # of the memory that the weights leave

    def sibling(self) -> "Backend":
        """Shares the device, the team and the weights, but will have a KV cache of its own."""

    def describe(self) -> str: ...

    def arithmetic(self) -> str:
        """Equal wherever the same model computes the same bits."""

    def free_memory(self) -> int: ...

    def weight_format(self, weight: Weight, source: TensorSource) -> str: ...

    def weight_bytes(self, weight: Weight, source: TensorSource) -> int: ...

    def load(self, weight: Weight, source: TensorSource) -> None: ...

    def token_bytes(self, shape: CacheShape) -> int:
        """The KV cache's size for each token."""

    def allocate_cache(self, shape: CacheShape, num_blocks: int, block_size: int) -> None: ...

    def cache_format(self) -> str:
        """Equal wherever the bytes of a block mean the same."""

    def read_blocks(self, blocks: Sequence[int]) -> Blocks: ...

    def write_blocks(self, blocks: Sequence[int], contents: Blocks) -> None: ...

    def join(self, team: Team) -> Callable[[], None]:
        """Comes before anything is compiled. Any thread may call the result, to leave the team."""

    def prepare(self, limits: Limits, ropes: Sequence[Rope]) -> None:
        """Comes after the cache, and before anything is compiled."""

    def compile_trunk(self, trunk: Callable[[Ops[Any]], Any]) -> Callable[[Batch], Array]:
        """The result of a compiled function is valid until its next call."""

    def compile_head(
        self, head: Callable[[Ops[Any], Any], Any], width: int
    ) -> Callable[[Array], Array]: ...

    def compile_encoder(
        self, encoder: Callable[[Ops[Any], Any], Any], width: int
    ) -> Callable[[Patches], Array]: ...

    def sample(self, logits: Array, draws: Sequence[Draw], vocab_size: int) -> list[int]:
        """Draws a token below `vocab_size` for each row, and leaves the logits unchanged."""

    def score(self, logits: Array, tokens: Sequence[int], num_best: int) -> list[Score]: ...

    def warm_up(self, skip: bool) -> None:
        """Runs every shape of all that has been compiled, where a new shape costs time."""

    def counts(self) -> dict[str, int]:
        """Of padding and of compilations, so far."""


def weight_bytes(backend: Backend, weights: Sequence[Weight], source: TensorSource) -> int:
    return sum(backend.weight_bytes(weight, source) for weight in weights)
