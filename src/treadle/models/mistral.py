"""Defines Mistral, which is Llama with an optional sliding window, and its relatives."""

from treadle.backends.ops import Ops, Routing, T
from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.decoder import Decoder
from treadle.layers.mlp import GatedMLP
from treadle.layers.moe import MAX_EXPERTS, MixtureOfExperts, declare_experts
from treadle.layers.scope import Scope

DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8}
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
MINISTRAL_DEFAULTS = {
    "max_position_embeddings": 262_144,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": MINISTRAL_ROPE,
}
MIXTRAL_PROJECTIONS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class PositionScaledAttention(Attention):
    """Multiplies queries by a factor that grows with their position, as Ministral 3 does."""

    def __init__(self, config: Config, scope: Scope, index: int, *, window: int | None) -> None:
        super().__init__(config, scope, index, window=window)
        self._beta = config.rope.get_positive_float("llama_4_scaling_beta")
        self._period = config.rope.get_positive_int("original_max_position_embeddings")

    def project(self, ops: Ops[T], x: T) -> list[T]:
        queries, keys, values = super().project(ops, x)
        return [ops.scale_by_position(queries, self._beta, self._period), keys, values]


def build(config: Config) -> Decoder:
    """Build a Mistral or Ministral 3 model, in which any sliding window applies to every layer."""
    is_ministral = config.get("model_type", str) == "ministral3"
    if is_ministral:
        config = config.with_defaults(**MINISTRAL_DEFAULTS)
    config = config.with_defaults(**DEFAULTS, sliding_window=4096)
    is_scaled = is_ministral and config.rope.get("llama_4_scaling_beta", float, 0)
    attention_class = PositionScaledAttention if is_scaled else Attention

    def build_layer(scope: Scope, index: int) -> tuple[Attention, GatedMLP]:
        attention = attention_class(config, scope, index, window=_window(config))
        return attention, GatedMLP(config, scope / "mlp")

    return Decoder(config, build_layer)


def build_multimodal(config: Config) -> Decoder:
    """Build the text model of Mistral Small 3.1 or later, or of Ministral 3."""
    text = config.flattened("text_config")
    if (model_type := config.section("text_config").get("model_type", str, "mistral")) not in (
        "mistral",
        "ministral3",
    ):
        raise config.error(f"the text model {model_type!r} is not supported")
    is_tied = config.get_bool("tie_word_embeddings") or text.get_bool("tie_word_embeddings")
    return build(text.with_overrides({"tie_word_embeddings": is_tied}))


def build_mixtral(config: Config) -> Decoder:
    """Build a Mixtral model, which has experts in every layer."""
    config = config.with_defaults(**DEFAULTS, rope_theta=1e6, rms_norm_eps=1e-5).with_overrides(
        {"moe_intermediate_size": config.get_positive_int("intermediate_size")}
    )
    num_experts = config.get_positive_int("num_local_experts", 8, maximum=MAX_EXPERTS)
    top_k = config.get_positive_int("num_experts_per_tok", min(2, num_experts), maximum=num_experts)

    def build_layer(scope: Scope, index: int) -> tuple[Attention, MixtureOfExperts]:
        attention = Attention(config, scope, index, window=_window(config))
        matrices = declare_experts(config, scope / "block_sparse_moe", num_experts)
        return attention, MixtureOfExperts(*matrices, Routing(top_k))

    return Decoder(config, build_layer, module_names=MIXTRAL_PROJECTIONS)


def _window(config: Config) -> int | None:
    return config.get_positive_int("sliding_window") if config.has("sliding_window") else None
