"""The decoder-only transformer that every family fills with its own layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from treadle.backends.ops import Ops, T
from treadle.backends.weights import Matrix, Precision, Split
from treadle.checkpoint.config import Config
from treadle.layers.base import AttentionLayer, Layer
from treadle.layers.moe import MixtureOfExperts
from treadle.layers.norm import RMSNorm
from treadle.layers.rope import build_rope, context_length
from treadle.layers.scope import Scope
from treadle.layers.shard import UNSHARDED, ShardSpec
from treadle.layers.vision import VisionTower

MAX_LAYERS = 1024

BuildLayer = Callable[[Scope, int], tuple[AttentionLayer, Layer]]


class MTPSpec(NamedTuple):
    """Where a family's checkpoints may have a multi-token-prediction layer."""

    build_layer: BuildLayer
    block: str
    embedding_norm: str
    state_norm: str
    projection: str
    final_norm: str


class DecoderLayer:
    def __init__(
        self, config: Config, scope: Scope, index: int, build: BuildLayer, scale: float = 1.0
    ) -> None:
        hidden = config.size("hidden_size")
        self.attention_norm = RMSNorm(config, scope, "input_layernorm", hidden)
        self.mlp_norm = RMSNorm(config, scope, "post_attention_layernorm", hidden)
        self.attention, self.mlp = build(scope, index)
        self._shared, self._scale = scope.shard.world_size > 1, scale

    def __call__(self, ops: Ops[T], x: T, cos_sin: T, *, last: bool) -> T:
        """The last returns only the selected rows: the others have no more to give to the cache."""
        attended = self.attention(ops, self.attention_norm(ops, x), cos_sin)
        if last:
            x, attended = ops.select_rows(x), ops.select_rows(attended)
        x = self._add(ops, x, self.attention.output(ops, attended))
        return self._add(ops, x, self.mlp(ops, self.mlp_norm(ops, x)))

    def _add(self, ops: Ops[T], x: T, update: T) -> T:
        return ops.add(x, ops.all_reduce(update) if self._shared else update, self._scale)


class Decoder:
    def __init__(
        self,
        config: Config,
        build_layer: BuildLayer,
        *,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logit_scale: float = 1.0,
        build_vision: Callable[[Scope], VisionTower] | None = None,
        mtp_spec: MTPSpec | None = None,
        shard: ShardSpec = UNSHARDED,
    ) -> None:
        self.config, self.shard, self.mtp_spec = config, shard, mtp_spec
        self.sharded: Callable[..., Decoder] = partial(  # takes `shard`
            Decoder,
            config,
            build_layer,
            embedding_scale=embedding_scale,
            residual_scale=residual_scale,
            logit_scale=logit_scale,
            build_vision=build_vision,
            mtp_spec=mtp_spec,
        )
        if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
            raise config.error(f"hidden_act {activation!r} is not supported. Treadle runs silu")
        self.vocab_size = vocab = config.size("vocab_size")
        self.hidden_size = hidden = config.size("hidden_size")
        self.context_length = context_length(config)
        self.embedding_scale = embedding_scale
        self.logit_scale = logit_scale

        root = Scope(shard=shard)
        self.weights = root.weights
        self.vocab_widths = [len(shard.partition(vocab, rank)) for rank in range(shard.world_size)]

        def table(name: str) -> Matrix:
            [rows], own = root.stack({name: vocab}, hidden), shard.partition(vocab)
            stack, first = (
                (rows.shard(own, Split.COLUMN),),
                own.start if shard.world_size > 1 else None,
            )
            return root.declare(
                Matrix((stack,), Split.COLUMN, False, Precision.HIGH, shard_start=first)
            )

        self.embedding = table("model.embed_tokens")
        self.blocks = [
            DecoderLayer(config, root / "model.layers" / index, index, build_layer, residual_scale)
            for index in range(config.size("num_hidden_layers", maximum=MAX_LAYERS))
        ]
        self.norm = RMSNorm(config, root, "model.norm", hidden)
        self.lm_head = self.embedding
        if not config.flag("tie_word_embeddings"):
            self.lm_head = table("lm_head")

        # The first rank encodes the images, alone.
        self.vision = (
            build_vision(Scope("", [] if shard.rank else self.weights)) if build_vision else None
        )

        attention, count = self.blocks[0].attention, len(self.blocks)
        self.total_kv_heads = attention.total_kv_heads
        self.rope = build_rope(config, attention.rope_dim)
        routed = any(isinstance(block.mlp, MixtureOfExperts) for block in self.blocks)
        self.cache_shape = replace(attention.cache_shape, num_layers=count, high_precision=routed)
        # Layers for drafting further tokens follow the model's own in the checkpoint.
        drafting = range(count, count + min(config.count("num_nextn_predict_layers"), MAX_LAYERS))
        self.unused_prefixes = tuple(f"model.layers.{index}." for index in drafting)

    def embed(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding)
        return ops.scale(
            ops.all_reduce(x) if self.shard.world_size > 1 else x, self.embedding_scale
        )

    def trunk(self, ops: Ops[T]) -> T:
        """The final hidden states of the batch's selected rows."""
        x, cos_sin = self.embed(ops), ops.rope_cos_sin(self.rope)
        for block in self.blocks:
            x = block(ops, x, cos_sin, last=block is self.blocks[-1])
        return self.norm(ops, x)

    def head(self, ops: Ops[T], hidden: T) -> T:
        logits = ops.linear(ops.scale(hidden, self.logit_scale), self.lm_head)
        return ops.all_gather(logits, self.vocab_widths) if self.shard.world_size > 1 else logits
