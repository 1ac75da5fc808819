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
KVBlocks = NDArray[np.uint8]  # of the KV cache: [blocks, heads, bytes]

MAX_LOGITS_ROWS = 128  # logits at a time: 78 MB for the largest vocabularies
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
    logits_indices: list[int]  # indices into `tokens` of the rows whose hidden states are wanted
    embedding_indices: list[int] = field(
        default_factory=list
    )  # indices into `tokens` of an image's
    embeddings: list[Array] = field(default_factory=list)  # their rows, when laid end to end
    hidden_states: list[Floats] = field(default_factory=list)  # one for each token, for Ops.states


class Patches(NamedTuple):
    """An image as an encoder takes it."""

    pixels: NDArray[np.float32]  # a row for each patch, window by window
    rope_positions: list[int]
    window_sizes: list[int]


@dataclass(frozen=True)
class CacheShape:
    num_layers: int
    num_kv_heads: int
    head_dim: int
    latent_dim: int = 0  # if set, values are not stored: they are this much of each key
    high_precision: bool = False  # a router follows, where a rounding error can change the experts


@dataclass(frozen=True)
class BatchLimits:
    """The largest that a step can be."""

    max_tokens: int
    max_requests: int
    max_model_len: int
    hidden_size: int  # of the trunk's output
    vocab_size: int = 0
    max_patches: int = 0  # of an image
    patches_per_token: int = 1
    takes_hidden_states: bool = False


class OpCost(NamedTuple):
    """Time, and the work in it that cannot be avoided. A multiply and an add are two operations."""

    seconds: float = 0
    bytes: float = 0  # of weights and the KV cache
    float_operations: float = 0
    integer_operations: float = 0

    def plus(self, other: "OpCost") -> "OpCost":
        return OpCost(*map(operator.add, self, other))


class OpTimer(Protocol):
    """Measures what a backend's operations cost, for `--profile`."""

    def measure_limits(self) -> OpCost:
        """Measure the most work of each kind that the device does in one second."""

    def take_costs(self) -> dict[str, OpCost]:
        """Return each operation's cost since the last call, by its label."""


@dataclass(slots=True)
class SamplingMetadata:
    """How to choose one token from one row of logits. The fields apply in order."""

    repetition_penalty: float = 1.0
    seen_tokens: Collection[int] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_mask: NDArray[np.bool_] | None = None  # for each of the tokenizer's tokens
    temperature: float = 1.0  # 0 takes the best token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # the random number, in [0, 1)


class TokenLogprobs(NamedTuple):
    """A token's standing in the model's own distribution, before any penalty or filter."""

    logprob: float
    rank: int
    top_logprobs: list[tuple[int, float]]  # the likeliest tokens with their logprobs, best first


class ProcessGroupInfo(NamedTuple):
    """How the ranks of one model find each other."""

    rank: int
    world_size: int
    host: str  # this rank's own address
    store_address: tuple[str, int]  # the first rank's, for torch.distributed
    listener_fd: int | None = None  # on the first rank, a file descriptor that is bound to it
    shm_fd: int | None = None  # on one host, the file descriptor of memory that all share


class Backend(Protocol):
    on_host: bool  # its memory is the machine's own
    batch_invariant: bool  # a token's logits do not depend on the rest of the batch
    block_size_multiple: int  # of the tokens in a KV block
    cache_fraction: float  # of the memory that the weights leave
    supports_quantization: bool  # it can quantise float weights at load, for --quantization

    def clone_for_draft_model(self) -> "Backend":
        """Shares the device, the team and the weights, but will have a KV cache of its own."""

    def describe(self) -> str: ...

    def arithmetic_id(self) -> str:
        """Equal wherever the same model computes the same bits."""

    def free_memory(self) -> int: ...

    def weight_format(self, weight: Weight, source: TensorSource) -> str: ...

    def weight_bytes(self, weight: Weight, source: TensorSource) -> int: ...

    def load(self, weight: Weight, source: TensorSource) -> None: ...

    def kv_bytes_per_token(self, shape: CacheShape) -> int:
        """The KV cache's size for each token."""

    def allocate_cache(self, shape: CacheShape, num_blocks: int, block_size: int) -> None: ...

    def cache_format(self) -> str:
        """Equal wherever the bytes of a block mean the same."""

    def read_blocks(self, blocks: Sequence[int]) -> KVBlocks: ...

    def write_blocks(self, blocks: Sequence[int], contents: KVBlocks) -> None: ...

    def init_process_group(self, team: ProcessGroupInfo) -> Callable[[], None]:
        """Comes before anything is compiled. Any thread may call the result, to leave the team."""

    def prepare(self, limits: BatchLimits, ropes: Sequence[Rope]) -> None:
        """Comes after the cache, and before anything is compiled."""

    def compile_trunk(self, trunk: Callable[[Ops[Any]], Any]) -> Callable[[Batch], Array]:
        """The result of a compiled function is valid until its next call."""

    def compile_head(
        self, head: Callable[[Ops[Any], Any], Any], width: int
    ) -> Callable[[Array], Array]: ...

    def compile_encoder(
        self, encoder: Callable[[Ops[Any], Any], Any], width: int
    ) -> Callable[[Patches], Array]: ...

    def sample(
        self, logits: Array, draws: Sequence[SamplingMetadata], vocab_size: int
    ) -> list[int]:
        """Draws a token below `vocab_size` for each row, and leaves the logits unchanged."""

    def compute_logprobs(
        self, logits: Array, tokens: Sequence[int], num_top: int
    ) -> list[TokenLogprobs]: ...

    def warm_up(self, skip: bool) -> None:
        """Runs every shape of all that has been compiled, where a new shape costs time."""

    def op_timer(self) -> OpTimer | None:
        """Return the timer of this backend's operations, or None if it is not profiling."""

    def counters(self) -> dict[str, int]:
        """Of padding and of compilations, so far."""


def weight_bytes(backend: Backend, weights: Sequence[Weight], source: TensorSource) -> int:
    return sum(backend.weight_bytes(weight, source) for weight in weights)
