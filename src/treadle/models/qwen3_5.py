"""Defines Qwen3-Next, and Qwen3.5 and later, in which most layers are Gated DeltaNet."""

from dataclasses import replace
from functools import partial

from treadle.checkpoint.config import Config
from treadle.layers.attention import GatedAttention
from treadle.layers.base import AttentionLayer, FeedForward
from treadle.layers.decoder import Decoder, MTPSpec, layer_types
from treadle.layers.mlp import GatedMLP
from treadle.layers.recurrent import GatedDeltaNet
from treadle.layers.scope import Scope
from treadle.models import qwen3_vl
from treadle.models.qwen_moe import build_mlp

LINEAR, FULL = "linear_attention", "full_attention"
DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "norm_offset": 1,
    "norm_topk_prob": True,
}
TOWER = replace(qwen3_vl.TOWER, has_deepstack=False)


def build(config: Config) -> Decoder:
    """Build a dense or mixture-of-experts model, as its model_type says, with any tower."""
    family = config.get("model_type", str).removesuffix("_text")
    config, build_vision = qwen3_vl.split_config(
        config, TOWER, image_token_id=248_056, mrope_section=(11, 11, 10)
    )
    config = config.with_defaults(**DEFAULTS)
    if family == "qwen3_next":
        config = config.with_defaults(linear_fused_qkvz=True, linear_fused_ba=True)
    if config.get_bool("attention_bias") or not config.get_bool("attn_output_gate", True):
        raise config.error("attention must have an output gate, and no biases")
    if config.get("output_gate_type", str, "silu") not in ("silu", "swish"):
        raise config.error("output_gate_type must be silu")
    period = config.get_positive_int("full_attention_interval", 4)
    types = layer_types(config, (LINEAR, FULL), lambda i: LINEAR if (i + 1) % period else FULL)

    def build_layer(
        scope: Scope, index: int, is_full: bool = False
    ) -> tuple[AttentionLayer, FeedForward]:
        attention: AttentionLayer
        if is_full or types[index] == FULL:
            attention = GatedAttention(config, scope, index, qk_norm=True, partial_rope=True)
        else:
            attention = GatedDeltaNet(config, scope)
        if family == "qwen3_5":
            return attention, GatedMLP(config, scope / "mlp")
        return attention, build_mlp(config, scope / "mlp", index, has_shared_expert=True)

    mtp_spec = MTPSpec(
        partial(build_layer, is_full=True),
        decoder_layer="mtp.layers.0",
        embedding_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        projection="mtp.fc",
        final_norm="mtp.norm",
    )
    return Decoder(config, build_layer, build_vision=build_vision, mtp_spec=mtp_spec)
