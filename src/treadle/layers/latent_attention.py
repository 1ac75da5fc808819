"""Multi-head latent attention, always in the absorbed form, so that prompts and answers share one
arithmetic. Queries go into the latent's space, and what they attend to comes back out of it."""

from treadle.backends.base import CacheShape
from treadle.backends.ops import Ops, T
from treadle.backends.weights import Matrix, Precision, Split, TensorSlice
from treadle.checkpoint.config import Config
from treadle.layers.linear import Linear
from treadle.layers.moe import MAX_EXPERTS
from treadle.layers.norm import RMSNorm
from treadle.layers.rope import yarn_gain
from treadle.layers.scope import Scope
from treadle.layers.shard import scaled


class LatentAttention:
    def __init__(self, config: Config, scope: Scope, layer: int) -> None:
        scope /= "self_attn"
        hidden, bias = config.size("hidden_size"), config.flag("attention_bias")
        heads, self.total_kv_heads = config.size("num_attention_heads", maximum=MAX_EXPERTS), 1
        own, _ = scope.shard.heads(heads, 1)
        self.heads = len(own)
        self.rank, self.rope_dim = config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
        plain, value = config.size("qk_nope_head_dim"), config.size("v_head_dim")
        self.layer, self.adjacent_rope = layer, config.flag("rope_interleave", True)
        self.cache_shape = CacheShape(1, 1, self.rank + self.rope_dim, self.rank)
        gain = yarn_gain(config.rope, config.rope.get("mscale_all_dim", float, 0))
        self.scale = (plain + self.rope_dim) ** -0.5 * gain**2

        def by_head(name: str, inputs: int, first: int, second: int) -> list[list[TensorSlice]]:
            """Every head's first rows, and every head's second."""
            [whole] = scope.stack({name: heads * (first + second)}, inputs)
            starts = [head * (first + second) for head in own]
            return [
                [whole.slice_rows(s + offset, n) for s in starts]
                for offset, n in ((0, first), (first, second))
            ]

        def declare(
            *experts: tuple[TensorSlice, ...], per_head: bool = True, transposed: bool = False
        ) -> Matrix:
            split = Split.EXPERT if per_head else Split.COLUMN
            return scope.declare(
                Matrix(experts, split, False, Precision.HIGH, transposed, per_head)
            )

        self.query_rank = config.count("q_lora_rank")
        parts = {"q_a_proj": self.query_rank} if self.query_rank else {}
        parts["kv_a_proj_with_mqa"] = self.rank + self.rope_dim
        self.compress = Linear(
            scope, parts, hidden, Split.REPLICATED, bias=bias, precision=Precision.HIGH
        )
        self.query_norm = (
            RMSNorm(config, scope, "q_a_layernorm", self.query_rank) if self.query_rank else None
        )
        self.latent_norm = RMSNorm(config, scope, "kv_a_layernorm", self.rank)

        name = "q_b_proj" if self.query_rank else "q_proj"
        plain_rows, rope_rows = by_head(name, self.query_rank or hidden, plain, self.rope_dim)
        self.query_widths = self.heads * plain, self.heads * self.rope_dim
        self.queries = declare((*plain_rows, *rope_rows), per_head=False)
        key_rows, value_rows = by_head("kv_b_proj", self.rank, plain, value)
        self.into_latent = declare(*zip(key_rows), transposed=True)
        self.out_of_latent = declare(*zip(value_rows))
        self.o_proj = Linear(
            scope, {"o_proj": hidden}, heads * value, Split.ROW, bias=bias, own=[scaled(own, value)]
        )

    def __call__(self, ops: Ops[T], x: T, cos_sin: T) -> T:
        widths = [width for width in (self.query_rank, self.rank, self.rope_dim) if width]
        *compressed, latent, key = ops.split(self.compress(ops, x), widths)
        if self.query_norm:
            x = self.query_norm(ops, compressed[0])
        plain, turning = ops.split(ops.linear(x, self.queries), self.query_widths)
        turning, key = (ops.rope(part, cos_sin, self.adjacent_rope) for part in (turning, key))
        queries = ops.concat(ops.linear_per_head(plain, self.into_latent), turning, self.heads)
        latents = ops.concat(self.latent_norm(ops, latent), key)
        return ops.latent_attention(queries, latents, self.layer, self.scale, self.rank)

    def output(self, ops: Ops[T], x: T) -> T:
        return self.o_proj(ops, ops.linear_per_head(x, self.out_of_latent))
