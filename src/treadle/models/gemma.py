"""Defines the text models of Gemma 3 and 4, which mix sliding windows with full attention.

A norm stands before and after both attention and the MLP.
"""

from typing import Any

from treadle.backends.ops import Ops, Routing, T
from treadle.backends.weights import Activation, Precision, Split
from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.base import FeedForward
from treadle.layers.decoder import BuildLayer, Decoder, DecoderLayer, TokenEmbedding, layer_types
from treadle.layers.linear import Linear
from treadle.layers.mlp import GatedMLP
from treadle.layers.moe import MAX_EXPERTS, MixtureOfExperts, declare_expert_mlps, declare_router
from treadle.layers.norm import RMSNorm
from treadle.layers.scope import Scope

SLIDING, FULL = "sliding_attention", "full_attention"
GELU = Activation.GELU_TANH
DEFAULTS = {
    "vocab_size": 262_144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
DEFAULTS_BY_FAMILY = {
    "gemma3": {"vocab_size": 262_208, "sliding_window": 4096, "norm_offset": 1},
    "gemma4": {"sliding_window": 512, "hidden_size_per_layer_input": 256},
    "gemma4_unified": {"sliding_window": 1024, "max_position_embeddings": 262_144},
}
GEMMA4_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


def build(config: Config) -> Decoder:
    """Build a Gemma model. Of a multimodal checkpoint, it builds only the text model."""
    family = config.get("model_type", str).removesuffix("_text")
    config = config.flattened("text_config").with_defaults(**DEFAULTS | DEFAULTS_BY_FAMILY[family])
    if config.get("use_bidirectional_attention", Any, False) not in (False, "vision"):
        raise config.error("a model with use_bidirectional_attention does not generate text")
    if config.has("attn_logit_softcapping"):
        raise config.error("attn_logit_softcapping is not supported")
    if config.get("hidden_activation", str, "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise config.error("hidden_activation must be gelu_pytorch_tanh")
    if set(config.get("rope_parameters", dict[str, Any], {})) - {SLIDING, FULL}:
        raise config.error(f"rope_parameters may have only the keys {SLIDING} and {FULL}")
    is_gemma3, period = family == "gemma3", config.get_positive_int("sliding_window_pattern", 6)
    types = layer_types(config, (SLIDING, FULL), lambda i: SLIDING if (i + 1) % period else FULL)
    if not is_gemma3:
        types[-1] = FULL
    num_unshared = max(len(types) - config.get_non_negative_int("num_kv_shared_layers"), 0)
    last_unshared = {kind: index for index, kind in enumerate(types[:num_unshared])}
    if set(types) != set(last_unshared):
        raise config.error("num_kv_shared_layers leaves a type of layer with no cache to read")
    bias = config.get_bool("attention_bias")

    def build_layer(scope: Scope, index: int) -> tuple[Attention, FeedForward]:
        kind, size = types[index], config.get_positive_int("intermediate_size")
        attention_class: type[Attention] = Attention if is_gemma3 else NormedValueAttention
        if index >= num_unshared:
            attention_class = SharedAttention
            size *= 2 if config.get_bool("use_double_wide_mlp") else 1
        elif kind == FULL and config.get_bool("attention_k_eq_v"):
            attention_class = KeyAsValueAttention
        attention = attention_class(
            _attention_config(config, kind, index, is_gemma3),
            scope,
            index if index < num_unshared else last_unshared[kind],
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=True,
            window=config.get_positive_int("sliding_window") if kind == SLIDING else None,
            frees_window=True,
            scale=config.get_positive_float("query_pre_attn_scalar", 256) ** -0.5
            if is_gemma3
            else 1,
        )
        return attention, GatedMLP(config, scope / "mlp", size, activation=GELU)

    has_inputs = config.get_non_negative_int("hidden_size_per_layer_input")
    return Decoder(
        config,
        build_layer,
        embedding_scale=config.get_positive_int("hidden_size") ** 0.5,
        logit_softcap=config.get("final_logit_softcapping", float, 0.0),
        layer_class=Gemma3Layer if is_gemma3 else Gemma4Layer,
        module_names={
            "post_attention_layernorm": "pre_feedforward_layernorm",
            "attention_output_norm": "post_attention_layernorm",
        },
        unused_prefixes=tuple(
            f"model.layers.{index}.self_attn.{name}"
            for index in range(num_unshared, len(types))
            for name in ("k_", "v_")
        ),
        build_layer_inputs=(lambda root: PerLayerInputs(config, root)) if has_inputs else None,
    )


def _attention_config(config: Config, kind: str, index: int, is_gemma3: bool) -> Config:
    """Return the config as one layer's attention sees it, with its own rope and heads."""
    rope: dict[str, Any] = {"rope_theta": config.get_positive_float("rope_local_base_freq", 1e4)}
    heads: dict[str, Any] = {}
    if kind == FULL and is_gemma3:
        rope = {"rope_theta": config.get_positive_float("rope_theta", 1e6)}
    elif kind == FULL:
        rope = {} if config.section("rope_parameters").has(kind) else GEMMA4_FULL_ROPE
        heads["head_dim"] = config.get_positive_int("global_head_dim", 512)
        if config.get_bool("attention_k_eq_v") and config.has("num_global_key_value_heads"):
            heads["num_key_value_heads"] = config.get_positive_int("num_global_key_value_heads")
    if config.has("per_layer_config"):
        heads = config.get("per_layer_config", dict[str, dict[str, Any]])
        heads = next(
            (item for key, item in heads.items() if key.lstrip("0") == str(index or "")), {}
        )
    rope = rope | config.section("rope_parameters").get(kind, dict[str, Any], {})
    if kind == FULL:
        rope |= config.get("rope_scaling", dict[str, Any], {})
    return config.with_overrides(heads | {"rope_scaling": rope})


class NormedValueAttention(Attention):
    """Normalises each value head too, without weights."""

    def project(self, ops: Ops[T], x: T) -> list[T]:
        queries, keys, *values = super().project(ops, x)
        assert self.k_norm
        return [
            queries,
            keys,
            ops.rms_norm(values[0] if values else keys, self.head_dim, self.k_norm.epsilon),
        ]


class KeyAsValueAttention(NormedValueAttention):
    """Has no v_proj. Its values are k_proj's outputs, before their norm and rope."""

    projections = ("q_proj", "k_proj")


class SharedAttention(Attention):
    """Has only queries, and attends over the cache of the layer whose index it is given."""

    projections = ("q_proj",)
    writes_cache = False

    def __call__(self, ops: Ops[T], x: T, cos_sin: T | None) -> T:
        queries = self.norm_and_rotate(ops, self.qkv_proj(ops, x), self.q_norm, cos_sin)
        return ops.shared_attention(queries, self.cache_layer, self.scale, self.window)


class Gemma3Layer(DecoderLayer):
    """A decoder layer that also normalises the outputs of attention and of the MLP."""

    def __init__(
        self,
        config: Config,
        scope: Scope,
        index: int,
        build_layer: BuildLayer,
        residual_scale: float,
    ) -> None:
        super().__init__(config, scope, index, build_layer, residual_scale)
        size = config.get_positive_int("hidden_size")
        self.attention_output_norm = RMSNorm(config, scope, "attention_output_norm", size)
        self.mlp_output_norm = RMSNorm(config, scope, "post_feedforward_layernorm", size)

    def feed_forward(self, ops: Ops[T], x: T, attention_output: T) -> T:
        x = ops.add(x, self.attention_output_norm(ops, attention_output))
        return ops.add(x, self.mlp_output_norm(ops, self.run_mlps(ops, x)))

    def run_mlps(self, ops: Ops[T], x: T) -> T:
        """Return the MLP's output for the residual stream `x`, summed over the ranks."""
        return self.sum_ranks(ops, self.mlp(ops, self.mlp_norm(ops, x)))


class Gemma4Layer(Gemma3Layer):
    """Adds experts beside the MLP and a gated per-layer input, if the config asks, and a scalar."""

    def __init__(
        self,
        config: Config,
        scope: Scope,
        index: int,
        build_layer: BuildLayer,
        residual_scale: float,
    ) -> None:
        super().__init__(config, scope, index, build_layer, residual_scale)
        self._hidden_size = size = config.get_positive_int("hidden_size")
        self.scalar = scope.declare_tensor("layer_scalar", 1)
        self.moe = _build_moe(config, scope) if config.get_bool("enable_moe_block") else None
        if self.moe:
            self.router_gains = (scope / "router").declare_tensor("scale", size)
            self.dense_output_norm = RMSNorm(config, scope, "post_feedforward_layernorm_1", size)
            self.moe_norm = RMSNorm(config, scope, "pre_feedforward_layernorm_2", size)
            self.moe_output_norm = RMSNorm(config, scope, "post_feedforward_layernorm_2", size)
        if input_size := config.get_non_negative_int("hidden_size_per_layer_input"):
            self.input_gate = _replicated(scope, "per_layer_input_gate", input_size, size)
            self.input_proj = _replicated(scope, "per_layer_projection", size, input_size)
            self.input_norm = RMSNorm(config, scope, "post_per_layer_input_norm", size)

    def run_mlps(self, ops: Ops[T], x: T) -> T:
        dense = super().run_mlps(ops, x)
        if not self.moe:
            return dense
        router_input = ops.rms_norm(x, self.router_gains, self.moe_norm.epsilon)
        routed = self.moe(
            ops, self.moe_norm(ops, x), ops.scale(router_input, self._hidden_size**-0.5)
        )
        return ops.add(
            self.dense_output_norm(ops, dense),
            self.moe_output_norm(ops, self.sum_ranks(ops, routed)),
        )

    def finish(self, ops: Ops[T], x: T, layer_input: T | None) -> T:
        if layer_input is not None:
            gated = ops.multiply(ops.activate(self.input_gate(ops, x), GELU), layer_input)
            x = ops.add(x, self.input_norm(ops, self.input_proj(ops, gated)))
        return ops.scale(x, self.scalar)


class PerLayerInputs:
    """Implements LayerInputs with a second embedding table, plus a projection of the first."""

    def __init__(self, config: Config, root: Scope) -> None:
        self._hidden_size = config.get_positive_int("hidden_size")
        self._size = size = config.get_positive_int("hidden_size_per_layer_input")
        self._num_layers = config.get_positive_int("num_hidden_layers")
        vocab_size, width = config.get_positive_int("vocab_size"), self._num_layers * size
        if config.get_positive_int("vocab_size_per_layer_input", vocab_size) != vocab_size:
            raise config.error("vocab_size_per_layer_input must equal vocab_size")
        scope = root / "model"
        self._table = TokenEmbedding(scope, "embed_tokens_per_layer", vocab_size, width)
        self._proj = _replicated(scope, "per_layer_model_projection", width, self._hidden_size)
        self._norm = RMSNorm(config, scope, "per_layer_projection_norm", size)

    def __call__(self, ops: Ops[T], embeddings: T) -> list[T]:
        projected = self._norm(ops, ops.scale(self._proj(ops, embeddings), self._hidden_size**-0.5))
        inputs = ops.scale(ops.add(projected, self._table(ops, self._size**0.5)), 0.5**0.5)
        return ops.split(inputs, [self._size] * self._num_layers)


def _build_moe(config: Config, scope: Scope) -> MixtureOfExperts:
    num_experts = config.get_positive_int("num_experts", maximum=MAX_EXPERTS)
    experts = [scope / "experts" / expert for expert in range(num_experts)]
    key = (
        "moe_intermediate_size"
        if config.has("moe_intermediate_size")
        else "expert_intermediate_size"
    )
    return MixtureOfExperts(
        declare_router(config, scope, "router.proj", num_experts),
        *declare_expert_mlps(config, experts, config.get_positive_int(key), GELU),
        Routing(config.get_positive_int("top_k_experts", maximum=num_experts)),
        expert_scales=(scope / "router").declare_tensor("per_expert_scale", num_experts),
    )


def _replicated(scope: Scope, name: str, output_size: int, input_size: int) -> Linear:
    return Linear(
        scope, {name: output_size}, input_size, Split.REPLICATED, precision=Precision.HIGH
    )
