"""Types for the C++ extension that csrc/bindings.cpp defines. Bad arguments raise ValueError."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Chunk

_Floats = NDArray[np.float32]
# Temperature, top_k, top_p, min_p, and a uniform random number in [0, 1).
_SamplingMetadata = tuple[float, int, float, float, float]
_Tokens = NDArray[np.int32]
# The fields of backends.base.LogitAdjustments.
_LogitAdjustments = tuple[float, _Tokens, _Tokens, _Floats, _Tokens, NDArray[np.bool_]]

PACK_ROW_ALIGNMENT: int  # `first_row` in Device.pack must be a multiple of this
STRIP_WIDTH: int  # the rows of a recurrent state are padded to a multiple of this
PAGE_SLOTS: int  # positions in a page of the KV cache; block sizes are multiples of this

def preferred_num_planes() -> int:
    """Return the number of memory regions over which this CPU's weights are interleaved."""

def instruction_sets() -> list[str]:
    """Return the instruction sets that both this build and this CPU support, best first."""

class Format(Enum):
    """The formats in which weights can be stored. Checkpoints arrive in the first four."""

    float32 = ...
    float16 = ...
    bfloat16 = ...
    float8_e4m3fn = ...
    packed_bfloat16 = ...
    int16 = ...
    int8 = ...
    int6 = ...
    int4 = ...
    precise_int8 = ...
    quantized = ...

class FactorType(Enum):
    """The types in which the scales, offsets and zeros of quantised weights can be stored."""

    float32 = ...
    float16 = ...
    bfloat16 = ...
    float8_e4m3fn = ...
    int8 = ...
    uint4 = ...

class QuantScheme:
    """Mirrors backends.quantized.QuantScheme. `factors` has a type and a span for each role."""

    def __init__(
        self,
        bits: int,
        zero_point: int,
        levels: Sequence[int],
        factors: Sequence[tuple[FactorType, int] | None],
        /,
    ) -> None: ...

class Arithmetic(Enum):
    """The types in which float weights and attention can be multiplied. bfloat16 needs AMX."""

    float32 = ...
    bfloat16 = ...
    int16 = ...

class Activation(Enum):
    SILU = ...
    SIGMOID = ...
    TANH = ...
    GELU = ...
    GELU_TANH = ...
    CLAMPED_SWIGLU = ...

class KvDtype(Enum):
    """The types in which the KV cache can store keys and values."""

    float16 = ...
    int16 = ...
    int8 = ...

class PackedMatrix:
    """Holds a weight matrix, or one for each expert, in the layout that the kernels read."""

    def __init__(
        self,
        format: Format,
        num_experts: int,
        out_features: int,
        in_features: int,
        gated: bool,
        arithmetic: Arithmetic,
        scheme: QuantScheme | None = None,
    ) -> None:
        """Describe a matrix that has no memory yet. A gated one has two rows for each output."""

    activation: Activation
    def set_input_order(self, order: NDArray[np.int32], /) -> None:
        """Give the input that each column of each expert multiplies, or -1 for none."""

    def set_next(self, part: PackedMatrix, is_up_proj: bool, /) -> None:
        """Append a copy of a finished part: the following outputs, or else this gate's up rows."""

    def set_expert_loader(self, loader: Callable[[list[int]], list[tuple[int, int]]], /) -> None:
        """Have experts come from `loader`, which csrc/runtime/matrix.h describes."""

    def set_shard_offset(self, offset: int, /) -> None:
        """Mark this as one rank's shard, which starts at this expert or embedding row."""

    def track_input_absmax(self) -> None:
        """Make operations that are recorded from now on track their largest input magnitude."""

    def input_absmax(self) -> list[float]:
        """Return each expert's largest input magnitude so far, or [] if it is not tracked."""

class RoutingConfig:
    """Says how a mixture-of-experts router chooses experts. See csrc/runtime/kernels.h."""

    def __init__(
        self,
        use_sigmoid: bool,
        renormalise: bool,
        min_score_sum: float,
        scale: float,
        num_groups: int,
        topk_groups: int,
        group_score_topk: int,
        /,
    ) -> None: ...

class Buffer:
    """Holds the memory of a tensor. Tensors that are never alive together may share one."""

class Tensor:
    """A [rows, width] view of float32 activations. Whatever writes it sets its number of rows."""

    def __init__(self, width: int, buffer: Buffer, /) -> None: ...
    def columns(self, first: int, count: int, /) -> Tensor:
        """Return a view of `count` columns from `first` on, which shares this tensor's memory."""

    def write(self, rows: _Floats, /) -> None:
        """Resize the tensor and copy `rows` into it."""

    def view(self) -> _Floats:
        """Return the contents without copying them. The next write to the buffer may alter them."""

class KvCache:
    """Holds the paged keys and values of all layers. `latent_dim` is 0 except for MLA."""

    arithmetic: Arithmetic  # int16 only for integers, and unless float32 was asked for

    def __init__(
        self,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        latent_dim: int,
        dtype: KvDtype,
        num_blocks: int,
        block_size: int,
        arithmetic: Arithmetic,
        holds_windows: bool,
        /,
    ) -> None: ...
    def view(self) -> NDArray[np.uint8]:
        """Return the cache's memory, writable, as [slabs, layers, heads, pages, bytes]."""

    @staticmethod
    def slot_bytes(head_dim: int, latent_dim: int, dtype: KvDtype, /) -> int:
        """Return the bytes that one position of one head takes in one layer."""

class StateCache:
    """Holds slots of recurrent states. `sizes` has the floats in each state, then in each log."""

    states_size: int  # the floats at the start of a slot that hold its states
    def __init__(self, sizes: Sequence[int], num_slots: int, /) -> None: ...
    def view(self) -> _Floats:
        """Return the memory, with a row for each slot."""

class Device:
    """Holds one instruction set's kernels, with the threads and memory that they run on.

    Unless they are empty, `cpus` and `numa_nodes` give each thread's logical CPUs and NUMA node.
    """

    pin_error: int  # the error number with which the system refused `cpus`, or 0
    numa_error: int  # the same for `numa_nodes`

    def __init__(
        self,
        instruction_set: str,
        num_threads: int,
        cpus: Sequence[Sequence[int]],
        numa_nodes: Sequence[int],
        /,
    ) -> None: ...
    def measure_roofline(self, bytes: int, /) -> tuple[float, float, float, float, float]:
        """Return the peak bytes read, then float32, bfloat16, int16 and int8 operations per second.

        The bandwidth is measured on a temporary buffer of `bytes`.
        """

    def interleave(self, memory: NDArray[np.uint8], /) -> None:
        """Spread memory that has not been touched yet over the threads' NUMA nodes, if any."""

    def start_trace(self, num_threads: int, /) -> None:
        """Plan loops for this many threads, run them on the real ones, and time their tasks."""

    def take_trace(self) -> list[tuple[str, float, float, list[list[list[float]]]]]:
        """End the trace, and return the fields of a backends.base.TracedOp for each operation."""

    def expert_bytes(self, matrix: PackedMatrix, /) -> int:
        """Return the bytes that one expert of a matrix takes once it is packed."""

    def allocate_matrix(self, matrix: PackedMatrix, /) -> None:
        """Give a matrix zeroed memory of its own."""

    def attach_matrix(self, matrix: PackedMatrix, slots: NDArray[np.uint8], /) -> None:
        """Make the rows of `slots` a matrix's memory, with one expert in each."""

    def pack_quantized(
        self,
        matrix: PackedMatrix,
        codes: NDArray[np.uint8],
        factors: Sequence[NDArray[np.uint8]],
        expert: int,
        first_row: int,
        is_up_proj: bool,
        /,
    ) -> None:
        """Store quantised rows in `matrix`. `factors` has each role's bytes, or an empty array."""

    def pack(
        self,
        matrix: PackedMatrix,
        rows: NDArray[np.uint8],
        format: Format,
        expert: int,
        first_row: int,
        is_up_proj: bool,
        scales: _Floats,
        /,
    ) -> None:
        """Convert checkpoint rows, given as their bytes in `format`, and store them in `matrix`.

        FP8 rows need a scale for every 64 weights of each row; for others, `scales` is empty.
        All must be finite. Raises OverflowError if the matrix is packed_bfloat16 and the weights do
        not fit that.
        """

    def sample(
        self,
        logits: _Floats,
        sampling: Sequence[_SamplingMetadata],
        adjustments: Mapping[int, _LogitAdjustments] = ...,
    ) -> list[int]:
        """Sample one token from each row of `logits`, with its settings and any adjustments.

        A row whose adjusted logits are all NaN or minus infinity gives -1.
        """

    def sampling_probs(self, logits: _Floats, sampling: _SamplingMetadata, /) -> list[float]:
        """Return the probabilities that `sample` draws from, for one row and a temperature > 0."""

    def compute_logprobs(
        self, logits: _Floats, tokens: Sequence[int], num_top: int, /
    ) -> list[tuple[float, int, list[tuple[int, float]]]]:
        """Return each row's token's logprob and rank, and its top (token, logprob) pairs."""

class LoraPart:
    """Holds the fields of a `LoRAPart`, with its matrix packed."""

    def __init__(self, lora_b: PackedMatrix, first_input: int, first_output: int, /) -> None: ...

class ShmCommunicator:
    """One rank's handle on a group of processes that exchange rows through shared memory.

    All ranks map the same file `fd`, which must start as `shared_bytes(world_size)` zeros.
    """

    def __init__(self, fd: int, rank: int, world_size: int, /) -> None: ...
    @staticmethod
    def shared_bytes(world_size: int, /) -> int:
        """Return the size of the shared memory that `world_size` ranks need."""

    def abort(self) -> None:
        """Make any rank raise that is waiting for another, or has to wait later. Thread-safe."""

class Program:
    """A list of kernel calls that is recorded once and replayed for each batch.

    Besides the methods below, it has one for each kernel, named after the operation in
    backends/ops.py, which records a call. Each takes its output tensor first.
    """

    def __init__(self, device: Device, timed: bool, /) -> None: ...
    def record_callback(self, callback: Callable[[], None], /) -> None:
        """Append a call of a Python function, which runs while the device is locked."""

    def fuse_last_call(self) -> None:
        """Make the latest call share the parallel loop of the one before. Both are row-wise."""

    def set_label(self, label: str, /) -> None:
        """Name the latest call, for profiles and traces."""

    def take_costs(self) -> list[tuple[str, float, float, float, float, float, float]]:
        """Return each call's label, and take its seconds, bytes and operations of each arithmetic.

        The seconds are 0 unless the program is timed.
        """

    def run(
        self,
        tokens: Sequence[int],
        rope_positions: Sequence[int],
        chunks: Sequence[Chunk],
        logits_indices: Sequence[int],
        embedding_indices: Sequence[int],
        embeddings: _Floats,
        cache: KvCache | None = None,
        window_cache: KvCache | None = None,
        states: StateCache | None = None,
    ) -> None:
        """Run the recorded calls on one batch, without holding the GIL.

        The rows of `embeddings` replace those of the tokens at `embedding_indices`.
        """
