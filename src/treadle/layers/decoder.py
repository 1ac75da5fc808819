"""Defines the decoder-only transformer, which each family fills with its choice of layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from treadle.backends.ops import Ops, T
from treadle.backends.weights import Matrix, Precision, Split
from treadle.checkpoint.config import Config
from treadle.layers.base import AttentionLayer, FeedForward
from treadle.layers.moe import MixtureOfExperts
from treadle.layers.norm import RMSNorm
from treadle.layers.rope import build_rope, context_length
from treadle.layers.scope import Scope
from treadle.layers.shard import UNSHARDED, ShardSpec
from treadle.layers.vision import VisionTower

MAX_LAYERS = 1024

# Takes a decoder layer's scope and index, and returns its attention and its MLP.
BuildLayer = Callable[[Scope, int], tuple[AttentionLayer, FeedForward]]


class MTPSpec(NamedTuple):
    """Says how to build a family's multi-token-prediction layer, if a checkpoint has one.

    The strings are the names of its modules in the checkpoint.
    """

    build_layer: BuildLayer
    decoder_layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


class DecoderLayer:
    """One transformer layer: attention and then an MLP, each with a pre-norm and a residual."""

    def __init__(
        self,
        config: Config,
        scope: Scope,
        index: int,
        build_layer: BuildLayer,
        residual_scale: float = 1.0,
    ) -> None:
        hidden_size = config.get_positive_int("hidden_size")
        self.attention_norm = RMSNorm(config, scope, "input_layernorm", hidden_size)
        self.mlp_norm = RMSNorm(config, scope, "post_attention_layernorm", hidden_size)
        self.attention, self.mlp = build_layer(scope, index)
        self._is_sharded = scope.shard.world_size > 1
        self._residual_scale = residual_scale

    def __call__(self, ops: Ops[T], x: T, cos_sin: T, *, is_last: bool) -> T:
        """Run the layer on the hidden states `x`, and return the new ones.

        The model's last layer returns only the rows that need logits, since the other rows have by
        then written all their keys and values to the cache.
        """
        attended = self.attention(ops, self.attention_norm(ops, x), cos_sin)
        if is_last:
            x, attended = ops.select_rows(x), ops.select_rows(attended)
        x = self._add_residual(ops, x, self.attention.output(ops, attended))
        return self._add_residual(ops, x, self.mlp(ops, self.mlp_norm(ops, x)))

    def _add_residual(self, ops: Ops[T], x: T, update: T) -> T:
        """Sum `update` over the ranks, scale it, and add it to the residual stream `x`."""
        if self._is_sharded:
            update = ops.all_reduce(update)
        return ops.add(x, update, self._residual_scale)


class Decoder:
    """A decoder-only transformer, or one rank's shard of it: embedding, layers, norm and head.

    `build_layer` is called once for each layer. Afterwards `weights` lists all that a backend must
    load, and `unused_prefixes` names the layers that a checkpoint may hold beyond those.
    `untie_head` gives the head weights of its own, whatever the config says.
    """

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
        untie_head: bool = False,
    ) -> None:
        self.config = config
        self.shard = shard
        self.mtp_spec = mtp_spec
        # sharded(shard=...) builds the same model again, as one rank's part of it.
        self.sharded: Callable[..., Decoder] = partial(
            Decoder,
            config,
            build_layer,
            embedding_scale=embedding_scale,
            residual_scale=residual_scale,
            logit_scale=logit_scale,
            build_vision=build_vision,
            mtp_spec=mtp_spec,
            untie_head=untie_head,
        )
        if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
            raise config.error(f"hidden_act {activation!r} is not supported. Treadle runs silu")
        self.vocab_size = config.get_positive_int("vocab_size")
        self.hidden_size = config.get_positive_int("hidden_size")
        self.context_length = context_length(config)
        self.embedding_scale = embedding_scale
        self.logit_scale = logit_scale

        root = Scope(shard=shard)
        self.weights = root.weights
        self.vocab_shard_sizes = [
            len(shard.partition(self.vocab_size, rank)) for rank in range(shard.world_size)
        ]
        self.embedding = self._declare_vocab_matrix(root, "model.embed_tokens")
        num_layers = config.get_positive_int("num_hidden_layers", maximum=MAX_LAYERS)
        self.layers = [
            DecoderLayer(config, root / "model.layers" / index, index, build_layer, residual_scale)
            for index in range(num_layers)
        ]
        self.norm = RMSNorm(config, root, "model.norm", self.hidden_size)
        self.lm_head = self.embedding
        if untie_head or not config.get_bool("tie_word_embeddings"):
            self.lm_head = self._declare_vocab_matrix(root, "lm_head")

        # Rank 0 alone encodes images, so the other ranks leave the tower out of their weights.
        vision_scope = Scope(weights=self.weights if shard.rank == 0 else [])
        self.vision = build_vision(vision_scope) if build_vision else None

        attention = self.layers[0].attention
        self.total_kv_heads = attention.total_kv_heads
        self.rope = build_rope(config, attention.rope_dim)
        has_experts = any(isinstance(layer.mlp, MixtureOfExperts) for layer in self.layers)
        self.cache_shape = replace(
            attention.cache_shape, num_layers=num_layers, high_precision=has_experts
        )
        # Multi-token-prediction layers follow the model's layers in the checkpoint.
        num_mtp_layers = min(config.get_non_negative_int("num_nextn_predict_layers"), MAX_LAYERS)
        self.unused_prefixes = tuple(
            f"model.layers.{num_layers + index}." for index in range(num_mtp_layers)
        )

    def embed(self, ops: Ops[T]) -> T:
        """Return the scaled embedding of each token in the batch."""
        x = ops.embed(self.embedding)
        if self.shard.world_size > 1:
            x = ops.all_reduce(x)
        return ops.scale(x, self.embedding_scale)

    def trunk(self, ops: Ops[T]) -> T:
        """Run all the layers, and return the final hidden states of the rows that need logits."""
        x = self.embed(ops)
        cos_sin = ops.rope_cos_sin(self.rope)
        for layer in self.layers:
            x = layer(ops, x, cos_sin, is_last=layer is self.layers[-1])
        return self.norm(ops, x)

    def head(self, ops: Ops[T], hidden_states: T) -> T:
        """Return the logits for final hidden states. Among ranks, only rank 0's are valid."""
        logits = ops.linear(ops.scale(hidden_states, self.logit_scale), self.lm_head)
        if self.shard.world_size > 1:
            return ops.all_gather(logits, self.vocab_shard_sizes)
        return logits

    def _declare_vocab_matrix(self, root: Scope, name: str) -> Matrix:
        """Declare this rank's rows of an embedding table or a head, which has a row per token."""
        [all_rows] = root.weight_slices({name: self.vocab_size}, self.hidden_size)
        local_tokens = self.shard.partition(self.vocab_size)
        parts = (all_rows.shard(local_tokens, Split.COLUMN),)
        shard_start = local_tokens.start if self.shard.world_size > 1 else None
        return root.declare(
            Matrix((parts,), Split.COLUMN, precision=Precision.HIGH, shard_start=shard_start)
        )
