"""Defines DeepSeek's multi-head latent attention (MLA).

It always runs in the absorbed form, so that prefill and decode share one arithmetic: queries are
projected into the latent's space, and the attended latents are projected out to values.
"""

from treadle.backends.base import CacheShape
from treadle.backends.ops import Ops, T
from treadle.backends.weights import Matrix, Precision, Split, TensorSlice
from treadle.checkpoint.config import Config
from treadle.layers.linear import Linear
from treadle.layers.moe import MAX_EXPERTS
from treadle.layers.norm import RMSNorm
from treadle.layers.rope import build_rope, yarn_get_mscale
from treadle.layers.scope import Scope
from treadle.layers.shard import head_features


class LatentAttention:
    """An AttentionLayer that caches one latent for each token, which all heads and ranks share."""

    writes_cache = True

    def __init__(self, config: Config, scope: Scope, layer_index: int) -> None:
        scope /= "self_attn"
        hidden_size = config.get_positive_int("hidden_size")
        bias = config.get_bool("attention_bias")
        # A per-head matrix stores each head as an expert, so the limit on experts applies.
        num_heads = config.get_positive_int("num_attention_heads", maximum=MAX_EXPERTS)
        local_heads, _ = scope.shard.partition_heads(num_heads, 1)
        self.num_local_heads = len(local_heads)
        self.kv_lora_rank = config.get_positive_int("kv_lora_rank")
        self.rope_dim = config.get_positive_int("qk_rope_head_dim")
        qk_nope_head_dim = config.get_positive_int("qk_nope_head_dim")
        v_head_dim = config.get_positive_int("v_head_dim")
        self.rope = build_rope(config, self.rope_dim)
        self.adjacent_rope = config.get_bool("rope_interleave", True)
        shape = CacheShape(1, 1, self.kv_lora_rank + self.rope_dim, self.kv_lora_rank)
        self.cache_layer = scope.caches.declare_attention(layer_index, shape, total_kv_heads=1)
        mscale = yarn_get_mscale(config.rope, config.rope.get("mscale_all_dim", float, 0))
        self.scale = (qk_nope_head_dim + self.rope_dim) ** -0.5 * mscale**2

        def split_head_rows(
            name: str, input_size: int, first_dim: int, second_dim: int
        ) -> tuple[list[TensorSlice], list[TensorSlice]]:
            """Return each local head's first `first_dim` rows of a module, and its other rows."""
            [all_rows] = scope.weight_slices(
                {name: num_heads * (first_dim + second_dim)}, input_size
            )
            starts = [head * (first_dim + second_dim) for head in local_heads]
            return (
                [all_rows.slice_rows(start, first_dim) for start in starts],
                [all_rows.slice_rows(start + first_dim, second_dim) for start in starts],
            )

        # It is 0 if queries are not compressed.
        self.q_lora_rank = config.get_non_negative_int("q_lora_rank")
        output_sizes = {"q_a_proj": self.q_lora_rank} if self.q_lora_rank else {}
        output_sizes["kv_a_proj_with_mqa"] = self.kv_lora_rank + self.rope_dim
        self.fused_qkv_a_proj = Linear(
            scope, output_sizes, hidden_size, Split.REPLICATED, bias=bias, precision=Precision.HIGH
        )
        self.q_a_layernorm = (
            RMSNorm(config, scope, "q_a_layernorm", self.q_lora_rank) if self.q_lora_rank else None
        )
        self.kv_a_layernorm = RMSNorm(config, scope, "kv_a_layernorm", self.kv_lora_rank)

        # The query projection's rows are reordered: every head's nope rows, then their rope rows.
        q_name = "q_b_proj" if self.q_lora_rank else "q_proj"
        nope_rows, rope_rows = split_head_rows(
            q_name, self.q_lora_rank or hidden_size, qk_nope_head_dim, self.rope_dim
        )
        self.q_sizes = self.num_local_heads * qk_nope_head_dim, self.num_local_heads * self.rope_dim
        self.q_proj = scope.declare(
            Matrix(((*nope_rows, *rope_rows),), Split.COLUMN, precision=Precision.HIGH)
        )
        key_rows, value_rows = split_head_rows(
            "kv_b_proj", self.kv_lora_rank, qk_nope_head_dim, v_head_dim
        )
        self.query_to_latent = _declare_per_head(scope, key_rows, transposed=True)  # W_UK
        self.latent_to_value = _declare_per_head(scope, value_rows, transposed=False)  # W_UV
        self.o_proj = Linear(
            scope,
            {"o_proj": hidden_size},
            num_heads * v_head_dim,
            Split.ROW,
            bias=bias,
            shard_ranges=[head_features(local_heads, v_head_dim)],
        )

    def __call__(self, ops: Ops[T], x: T, cos_sin: T | None) -> T:
        assert cos_sin is not None
        compressed = self.fused_qkv_a_proj(ops, x)
        kv_sizes = [self.kv_lora_rank, self.rope_dim]
        if self.q_a_layernorm:
            q_latent, kv_latent, k_rope = ops.split(compressed, [self.q_lora_rank, *kv_sizes])
            x = self.q_a_layernorm(ops, q_latent)
        else:
            kv_latent, k_rope = ops.split(compressed, kv_sizes)
        q_nope, q_rope = ops.split(ops.linear(x, self.q_proj), self.q_sizes)
        q_rope = ops.rope(q_rope, cos_sin, self.adjacent_rope)
        k_rope = ops.rope(k_rope, cos_sin, self.adjacent_rope)
        q_absorbed = ops.linear_per_head(q_nope, self.query_to_latent)
        queries = ops.concat(q_absorbed, q_rope, self.num_local_heads)
        latents = ops.concat(self.kv_a_layernorm(ops, kv_latent), k_rope)
        return ops.latent_attention(
            queries, latents, self.cache_layer, self.scale, self.kv_lora_rank
        )

    def output(self, ops: Ops[T], x: T) -> T:
        return self.o_proj(ops, ops.linear_per_head(x, self.latent_to_value))


def _declare_per_head(scope: Scope, head_rows: list[TensorSlice], *, transposed: bool) -> Matrix:
    """Declare a matrix for `Ops.linear_per_head`, from one slice of rows for each head."""
    heads = tuple((rows,) for rows in head_rows)
    return scope.declare(
        Matrix(heads, Split.EXPERT, precision=Precision.HIGH, transposed=transposed, per_head=True)
    )
