"""Defines grouped-query attention."""

from treadle.backends.base import CacheShape
from treadle.backends.ops import Ops, T
from treadle.backends.weights import Precision, Split
from treadle.checkpoint.config import Config
from treadle.layers.linear import Linear
from treadle.layers.norm import RMSNorm
from treadle.layers.scope import Scope
from treadle.layers.shard import scaled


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
        own_heads, own_kv = scope.shard.heads(heads, kv_heads)
        self.cache_shape, self.total_kv_heads = CacheShape(1, len(own_kv), size), kv_heads
        self.adjacent_rope = adjacent_rope
        self.layer, self.window, self.scale = layer, window, scale or size**-0.5

        scope /= "self_attn"
        own = [scaled(run, size) for run in (own_heads, own_kv, own_kv)]
        self.widths = [len(run) for run in own]
        parts = {"q_proj": heads * size, "k_proj": kv_heads * size, "v_proj": kv_heads * size}
        self.qkv = Linear(
            scope, parts, hidden, Split.COLUMN, bias=qkv_bias, precision=Precision.HIGH, own=own
        )
        self.q_norm = RMSNorm(config, scope, "q_norm", size) if qk_norm else None
        self.k_norm = RMSNorm(config, scope, "k_norm", size) if qk_norm else None
        self.o_proj = Linear(
            scope, {"o_proj": hidden}, heads * size, Split.ROW, bias=output_bias, own=own[:1]
        )

    def __call__(self, ops: Ops[T], x: T, cos_sin: T) -> T:
        queries, keys, values = ops.split(self.qkv(ops, x), self.widths)
        if self.q_norm and self.k_norm:
            queries, keys = self.q_norm(ops, queries), self.k_norm(ops, keys)
        queries, keys = (ops.rope(part, cos_sin, self.adjacent_rope) for part in (queries, keys))
        return ops.attention(queries, keys, values, self.layer, self.scale, self.window)

    def output(self, ops: Ops[T], x: T) -> T:
        return self.o_proj(ops, x)
