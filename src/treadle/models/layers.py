"""The layers that families share. Building one declares its weights; calling it computes."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from treadle.backends.base import CacheShape
from treadle.backends.ops import Ops, T
from treadle.backends.weights import Precision, Split
from treadle.checkpoint.config import Config
from treadle.models.scope import Scope
from treadle.models.share import scaled


class Layer(Protocol):
    def __call__(self, ops: Ops[T], x: T) -> T: ...


class AttentionLayer(Protocol):
    """Its caller applies `output`, perhaps to fewer rows."""

    cache_shape: CacheShape  # of this layer alone
    all_kv_heads: int  # of all the ranks, without the copies
    rope_dim: int

    def __call__(self, ops: Ops[T], x: T, rotation: T) -> T: ...

    def output(self, ops: Ops[T], x: T) -> T: ...


class Linear:
    def __init__(
        self,
        scope: Scope,
        parts: Mapping[str, int],
        inputs: int,
        split: Split,
        *,
        bias: bool = False,
        gated: bool = False,
        precision: Precision = Precision.NORMAL,
        own: Sequence[range] = (),
    ) -> None:
        self.matrix = scope.matrix(parts, inputs, split, gated=gated, precision=precision, own=own)
        if split is Split.ROW:  # the ranks' results are added, so only one adds the bias
            split, own, bias = Split.REPLICATED, (), bias and not scope.share.rank
        self.bias = scope.vector(parts, "bias", split, own) if bias else None

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.linear(x, self.matrix, self.bias)


class Norm:
    def __init__(self, config: Config, scope: Scope, name: str, size: int) -> None:
        self.gains = scope.vector({name: size}, "weight", Split.REPLICATED)
        self.epsilon = config.number("rms_norm_eps", 1e-6)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.norm(x, self.gains, self.epsilon)


class Attention:
    """Grouped-query attention."""

    def __init__(
        self,
        config: Config,
        scope: Scope,
        layer: int,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        adjacent_rope: bool = False,
        window: int | None = None,
        scale: float | None = None,
    ) -> None:
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.error("num_attention_heads must be a multiple of num_key_value_heads")
        if not config.has("head_dim") and hidden % heads:
            raise config.error("hidden_size must be a multiple of num_attention_heads")
        self.rope_dim = size = config.size("head_dim", hidden // heads)
        own_heads, own_kv = scope.share.heads(heads, kv_heads)
        self.cache_shape, self.all_kv_heads = CacheShape(1, len(own_kv), size), kv_heads
        self.adjacent_rope = adjacent_rope
        self.layer, self.window, self.scale = layer, window, scale or size**-0.5

        scope /= "self_attn"
        own = [scaled(run, size) for run in (own_heads, own_kv, own_kv)]
        self.widths = [len(run) for run in own]
        parts = {"q_proj": heads * size, "k_proj": kv_heads * size, "v_proj": kv_heads * size}
        self.qkv = Linear(
            scope, parts, hidden, Split.COLUMN, bias=qkv_bias, precision=Precision.HIGH, own=own
        )
        self.q_norm = Norm(config, scope, "q_norm", size) if qk_norm else None
        self.k_norm = Norm(config, scope, "k_norm", size) if qk_norm else None
        self.o_proj = Linear(
            scope, {"o_proj": hidden}, heads * size, Split.ROW, bias=output_bias, own=own[:1]
        )

    def __call__(self, ops: Ops[T], x: T, rotation: T) -> T:
        queries, keys, values = ops.split(self.qkv(ops, x), self.widths)
        if self.q_norm and self.k_norm:
            queries, keys = self.q_norm(ops, queries), self.k_norm(ops, keys)
        queries, keys = (ops.rope(part, rotation, self.adjacent_rope) for part in (queries, keys))
        return ops.attention(queries, keys, values, self.layer, self.scale, self.window)

    def output(self, ops: Ops[T], x: T) -> T:
        return self.o_proj(ops, x)


class GatedMLP:
    def __init__(self, config: Config, scope: Scope, width: int = 0, *, bias: bool = False) -> None:
        hidden, width = config.size("hidden_size"), width or config.size("intermediate_size")
        parts, own = {"gate_proj": width, "up_proj": width}, [scope.share.width(width)]
        self.gate_up = Linear(
            scope, parts, hidden, Split.COLUMN, bias=bias, gated=True, own=own * 2
        )
        self.down = Linear(scope, {"down_proj": hidden}, width, Split.ROW, bias=bias, own=own)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return self.down(ops, self.gate_up(ops, x))
