"""A multi-token-prediction layer: from a token, and the hidden state that it was drawn from, to the
token after it. It borrows the model's embedding and head."""

from treadle.backends.ops import Ops, T
from treadle.backends.weights import Split
from treadle.layers.decoder import Decoder, DecoderLayer, MTPSpec
from treadle.layers.linear import Linear
from treadle.layers.norm import RMSNorm
from treadle.layers.scope import Scope


class MTPLayer:
    def __init__(self, model: Decoder, where: MTPSpec) -> None:
        config, root, hidden = model.config, Scope(shard=model.shard), model.hidden_size
        self.weights, self.hidden_size, self.rope = root.weights, hidden, model.rope
        self.head, self._embed = model.head, model.embed
        self._embedding_norm = RMSNorm(config, root, where.embedding_norm, hidden)
        self._state_norm = RMSNorm(config, root, where.state_norm, hidden)
        self._projection = Linear(root, {where.projection: hidden}, 2 * hidden, Split.REPLICATED)
        self._block = DecoderLayer(config, root / where.block, 0, where.build_layer)
        self._norm = RMSNorm(config, root, where.final_norm, hidden)
        self.cache_shape = self._block.attention.cache_shape

    def trunk(self, ops: Ops[T]) -> T:
        states = self._state_norm(ops, ops.hidden_states(self.hidden_size))
        x = self._projection(ops, ops.concat(self._embedding_norm(ops, self._embed(ops)), states))
        return self._norm(ops, self._block(ops, x, ops.rope_cos_sin(self.rope), last=True))
