"""Defines the multi-token-prediction (MTP) layer, which drafts tokens for speculation."""

from treadle.backends.ops import Ops, T
from treadle.backends.weights import Split
from treadle.layers.decoder import Decoder, DecoderLayer, MTPSpec
from treadle.layers.linear import Linear
from treadle.layers.norm import RMSNorm
from treadle.layers.scope import Scope


class MTPLayer:
    """Predicts the next token from a token and the hidden state that it was sampled from.

    It is one decoder layer, and shares the embedding and the head of `model`.
    """

    def __init__(self, model: Decoder, spec: MTPSpec) -> None:
        config, hidden_size = model.config, model.hidden_size
        root = Scope(shard=model.shard)
        self.weights = root.weights
        self.hidden_size = hidden_size
        self.head = model.head
        self._embed = model.embed
        self._embedding_norm = RMSNorm(config, root, spec.embedding_norm, hidden_size)
        self._hidden_norm = RMSNorm(config, root, spec.hidden_norm, hidden_size)
        self._projection = Linear(
            root, {spec.projection: hidden_size}, 2 * hidden_size, Split.REPLICATED
        )
        self._layer = DecoderLayer(config, root / spec.decoder_layer, 0, spec.build_layer)
        self._final_norm = RMSNorm(config, root, spec.final_norm, hidden_size)
        self.caches = root.caches.spec()
        assert self._layer.attention.rope
        self.ropes = [self._layer.attention.rope]

    def trunk(self, ops: Ops[T]) -> T:
        """Run the layer, and return the final hidden states of the rows that need logits."""
        hidden_states = self._hidden_norm(ops, ops.hidden_states(self.hidden_size))
        embeddings = self._embedding_norm(ops, self._embed(ops))
        x = self._projection(ops, ops.concat(embeddings, hidden_states))
        x = self._layer(ops, x, ops.rope_cos_sin(self.ropes[0]), selects_rows=True)
        return self._final_norm(ops, x)
