"""Defines grouped-query attention."""

from treadle.backends.base import CacheShape
from treadle.backends.ops import Ops, T
from treadle.backends.weights import Precision, Split
from treadle.checkpoint.config import Config
from treadle.layers.linear import Linear
from treadle.layers.norm import RMSNorm
from treadle.layers.scope import Scope
from treadle.layers.shard import head_features


class Attention:
    """An AttentionLayer that computes grouped-query attention over this rank's heads.

    `qk_norm` normalises each query and key head. `adjacent_rope` rotates neighbouring values
    together, instead of the two halves of a head. `window` is a sliding window in tokens, and
    `scale` multiplies the scores in place of 1 / sqrt(head_dim).
    """

    def __init__(
        self,
        config: Config,
        scope: Scope,
        layer_index: int,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        adjacent_rope: bool = False,
        window: int | None = None,
        scale: float | None = None,
    ) -> None:
        hidden_size = config.get_positive_int("hidden_size")
        num_heads = config.get_positive_int("num_attention_heads")
        num_kv_heads = config.get_positive_int("num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise config.error("num_attention_heads must be a multiple of num_key_value_heads")
        if not config.has("head_dim") and hidden_size % num_heads:
            raise config.error("hidden_size must be a multiple of num_attention_heads")
        head_dim = config.get_positive_int("head_dim", hidden_size // num_heads)
        local_heads, local_kv_heads = scope.shard.partition_heads(num_heads, num_kv_heads)
        self.cache_shape = CacheShape(1, len(local_kv_heads), head_dim)
        self.total_kv_heads = num_kv_heads
        self.rope_dim = head_dim
        self.adjacent_rope = adjacent_rope
        self.layer_index = layer_index
        self.window = window
        self.scale = scale or head_dim**-0.5

        scope /= "self_attn"
        q_size, kv_size = num_heads * head_dim, num_kv_heads * head_dim
        q_range = head_features(local_heads, head_dim)
        kv_range = head_features(local_kv_heads, head_dim)
        self.qkv_sizes = [len(q_range), len(kv_range), len(kv_range)]
        self.qkv_proj = Linear(
            scope,
            {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size},
            hidden_size,
            Split.COLUMN,
            bias=qkv_bias,
            precision=Precision.HIGH,
            shard_ranges=[q_range, kv_range, kv_range],
        )
        self.q_norm = RMSNorm(config, scope, "q_norm", head_dim) if qk_norm else None
        self.k_norm = RMSNorm(config, scope, "k_norm", head_dim) if qk_norm else None
        self.o_proj = Linear(
            scope,
            {"o_proj": hidden_size},
            q_size,
            Split.ROW,
            bias=output_bias,
            shard_ranges=[q_range],
        )

    def __call__(self, ops: Ops[T], x: T, cos_sin: T) -> T:
        queries, keys, values = ops.split(self.qkv_proj(ops, x), self.qkv_sizes)
        if self.q_norm and self.k_norm:
            queries, keys = self.q_norm(ops, queries), self.k_norm(ops, keys)
        queries = ops.rope(queries, cos_sin, self.adjacent_rope)
        keys = ops.rope(keys, cos_sin, self.adjacent_rope)
        return ops.attention(queries, keys, values, self.layer_index, self.scale, self.window)

    def output(self, ops: Ops[T], x: T) -> T:
        return self.o_proj(ops, x)
