"""The decoder-only transformer that every family fills with its own layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from treadle.backends.ops import Ops, T
from treadle.backends.weights import Matrix, Precision, Split
from treadle.checkpoint.config import Config
from treadle.models.experts import Experts
from treadle.models.layers import AttentionLayer, Layer, Norm
from treadle.models.rope import build_rope, context_length
from treadle.models.scope import Scope
from treadle.models.share import WHOLE, Share
from treadle.models.vision import VisionTower

MAX_LAYERS = 1024

BuildLayer = Callable[[Scope, int], tuple[AttentionLayer, Layer]]


class Prediction(NamedTuple):
    """Where a family's checkpoints may have a multi-token-prediction layer."""

    build_layer: BuildLayer
    block: str
    embedding_norm: str
    state_norm: str
    projection: str
    final_norm: str


class Block:
    def __init__(
        self, config: Config, scope: Scope, index: int, build: BuildLayer, scale: float = 1.0
    ) -> None:
        hidden = config.size("hidden_size")
        self.attention_norm = Norm(config, scope, "input_layernorm", hidden)
        self.mlp_norm = Norm(config, scope, "post_attention_layernorm", hidden)
        self.attention, self.mlp = build(scope, index)
        self._shared, self._scale = scope.share.ranks > 1, scale

    def __call__(self, ops: Ops[T], x: T, rotation: T, *, last: bool) -> T:
        """The last returns only the selected rows: the others have no more to give to the cache."""
        attended = self.attention(ops, self.attention_norm(ops, x), rotation)
        if last:
            x, attended = ops.select(x), ops.select(attended)
        x = self._add(ops, x, self.attention.output(ops, attended))
        return self._add(ops, x, self.mlp(ops, self.mlp_norm(ops, x)))

    def _add(self, ops: Ops[T], x: T, update: T) -> T:
        return ops.add(x, ops.sum_ranks(update) if self._shared else update, self._scale)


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
        prediction: Prediction | None = None,
        share: Share = WHOLE,
    ) -> None:
        self.config, self.share, self.prediction = config, share, prediction
        self.divided: Callable[..., Decoder] = partial(  # takes `share`
            Decoder,
            config,
            build_layer,
            embedding_scale=embedding_scale,
            residual_scale=residual_scale,
            logit_scale=logit_scale,
            build_vision=build_vision,
            prediction=prediction,
        )
        if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
            raise config.error(f"hidden_act {activation!r} is not supported. Treadle runs silu")
        self.vocab_size = vocab = config.size("vocab_size")
        self.hidden_size = hidden = config.size("hidden_size")
        self.context_length = context_length(config)
        self.embedding_scale = embedding_scale
        self.logit_scale = logit_scale

        root = Scope(share=share)
        self.weights = root.weights
        self.vocab_widths = [len(share.some(vocab, rank)) for rank in range(share.ranks)]

        def table(name: str) -> Matrix:
            [rows], own = root.stack({name: vocab}, hidden), share.some(vocab)
            stack, first = (rows.own(own, Split.COLUMN),), own.start if share.ranks > 1 else None
            return root.declare(Matrix((stack,), Split.COLUMN, False, Precision.HIGH, first=first))

        self.embedding = table("model.embed_tokens")
        self.blocks = [
            Block(config, root / "model.layers" / index, index, build_layer, residual_scale)
            for index in range(config.size("num_hidden_layers", most=MAX_LAYERS))
        ]
        self.norm = Norm(config, root, "model.norm", hidden)
        self.unembedding = self.embedding
        if not config.flag("tie_word_embeddings"):
            self.unembedding = table("lm_head")

        # The first rank encodes the images, alone.
        self.vision = (
            build_vision(Scope("", [] if share.rank else self.weights)) if build_vision else None
        )

        attention, count = self.blocks[0].attention, len(self.blocks)
        self.all_kv_heads = attention.all_kv_heads
        self.rope = build_rope(config, attention.rope_dim)
        routed = any(isinstance(block.mlp, Experts) for block in self.blocks)
        self.cache_shape = replace(attention.cache_shape, layers=count, precise=routed)
        # Layers for drafting further tokens follow the model's own in the checkpoint.
        drafting = range(count, count + min(config.count("num_nextn_predict_layers"), MAX_LAYERS))
        self.spare_prefixes = tuple(f"model.layers.{index}." for index in drafting)

    def embed(self, ops: Ops[T]) -> T:
        x = ops.embed(self.embedding)
        return ops.scale(ops.sum_ranks(x) if self.share.ranks > 1 else x, self.embedding_scale)

    def trunk(self, ops: Ops[T]) -> T:
        """The final hidden states of the batch's selected rows."""
        x, rotation = self.embed(ops), ops.rotation(self.rope)
        for block in self.blocks:
            x = block(ops, x, rotation, last=block is self.blocks[-1])
        return self.norm(ops, x)

    def head(self, ops: Ops[T], hidden: T) -> T:
        logits = ops.linear(ops.scale(hidden, self.logit_scale), self.unembedding)
        return ops.gather_ranks(logits, self.vocab_widths) if self.share.ranks > 1 else logits
