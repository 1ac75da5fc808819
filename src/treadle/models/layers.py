"""The layers that families share. Building one declares its weights; calling it computes."""

from collections.abc import Mapping
from dataclasses import dataclass

from treadle.backends.ops import Ops, T
from treadle.backends.weights import Matrix, Precision, Split
from treadle.checkpoint.config import Config
from treadle.models.scope import Scope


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
    ) -> None:
        self.matrix = scope.matrix(parts, inputs, split, gated=gated, precision=precision)
        bias_split = Split.REPLICATED if split is Split.ROW else split
        self.bias = scope.vector(parts, "bias", bias_split) if bias else None

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.linear(x, self.matrix, self.bias)


class Norm:
    def __init__(self, config: Config, scope: Scope, name: str, size: int) -> None:
        self.gains = scope.vector({name: size}, "weight", Split.REPLICATED)
        self.epsilon = config.number("rms_norm_eps", 1e-6)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.norm(x, self.gains, self.epsilon)


class Attention:
    """Grouped-query attention. Its caller applies `output`, perhaps to fewer rows."""

    def __init__(
        self,
        config: Config,
        scope: Scope,
        layer: int,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        window: int | None = None,
        scale: float | None = None,
    ) -> None:
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", heads)
        if heads % self.kv_heads:
            raise config.error("num_attention_heads must be a multiple of num_key_value_heads")
        if not config.has("head_dim") and hidden % heads:
            raise config.error("hidden_size must be a multiple of num_attention_heads")
        self.head_dim = size = config.size("head_dim", hidden // heads)
        self.layer, self.window, self.scale = layer, window, scale or size**-0.5

        scope /= "self_attn"
        self.widths = heads * size, self.kv_heads * size, self.kv_heads * size
        parts = dict(zip(("q_proj", "k_proj", "v_proj"), self.widths, strict=True))
        self.qkv = Linear(
            scope, parts, hidden, Split.COLUMN, bias=qkv_bias, precision=Precision.HIGH
        )
        self.q_norm = Norm(config, scope, "q_norm", size) if qk_norm else None
        self.k_norm = Norm(config, scope, "k_norm", size) if qk_norm else None
        self.output = Linear(scope, {"o_proj": hidden}, heads * size, Split.ROW, bias=output_bias)

    def __call__(self, ops: Ops[T], x: T, rotation: T) -> T:
        queries, keys, values = ops.split(self.qkv(ops, x), self.widths)
        if self.q_norm and self.k_norm:
            queries, keys = self.q_norm(ops, queries), self.k_norm(ops, keys)
        queries, keys = ops.rope(queries, rotation), ops.rope(keys, rotation)
        return ops.attention(queries, keys, values, self.layer, self.scale, self.window)


class GatedMLP:
    def __init__(self, config: Config, scope: Scope, *, bias: bool = False) -> None:
        hidden, width = config.size("hidden_size"), config.size("intermediate_size")
        parts = {"gate_proj": width, "up_proj": width}
        self.gate_up = Linear(scope, parts, hidden, Split.COLUMN, bias=bias, gated=True)
        self.down = Linear(scope, {"down_proj": hidden}, width, Split.ROW, bias=bias)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return self.down(ops, self.gate_up(ops, x))


@dataclass(frozen=True)
class Experts:
    router: Matrix
    gate_up: Matrix
    down: Matrix
    top_k: int

    def __call__(self, ops: Ops[T], x: T) -> T:
        routes = ops.route(ops.linear(x, self.router), self.top_k)
        return ops.experts(x, routes, self.gate_up, self.down)
