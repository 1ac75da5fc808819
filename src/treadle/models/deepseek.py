"""Defines DeepSeek-V2, V3 and R1, which have latent attention and experts in groups."""

from collections.abc import Callable

from treadle.backends.ops import Routing
from treadle.backends.weights import Split, TensorSlice, Vector
from treadle.checkpoint.config import Config
from treadle.layers.base import AttentionLayer, FeedForward
from treadle.layers.decoder import Decoder, MTPSpec
from treadle.layers.latent_attention import LatentAttention
from treadle.layers.mlp import GatedMLP
from treadle.layers.moe import MAX_EXPERTS, MixtureOfExperts, declare_experts
from treadle.layers.scope import Scope

ATTENTION_DEFAULTS = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
V2_DEFAULTS = {"max_position_embeddings": 2048, "n_shared_experts": 2}
V3_DEFAULTS = {
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def build(
    config: Config,
    build_attention: Callable[[Config, Scope, int], AttentionLayer] = LatentAttention,
) -> Decoder:
    """Build a DeepSeek model, whose first layers are dense and whose others have experts."""
    is_v3 = config.get("model_type", str) != "deepseek_v2"
    config = config.with_defaults(**ATTENTION_DEFAULTS, **(V3_DEFAULTS if is_v3 else V2_DEFAULTS))
    bias = config.get_bool("mlp_bias")

    def build_layer(scope: Scope, index: int) -> tuple[AttentionLayer, FeedForward]:
        moe_layer_freq = config.get_positive_int("moe_layer_freq", 1)
        if index < config.get_non_negative_int("first_k_dense_replace") or index % moe_layer_freq:
            return build_attention(config, scope, index), GatedMLP(config, scope / "mlp", bias=bias)
        return build_moe_layer(scope, index)

    def build_moe_layer(scope: Scope, index: int) -> tuple[AttentionLayer, FeedForward]:
        return build_attention(config, scope, index), _build_moe(config, scope / "mlp", is_v3, bias)

    prefix = f"model.layers.{config.get_positive_int('num_hidden_layers')}"
    mtp_spec = MTPSpec(
        build_moe_layer,
        decoder_layer=prefix,
        embedding_norm=f"{prefix}.enorm",
        hidden_norm=f"{prefix}.hnorm",
        projection=f"{prefix}.eh_proj",
        final_norm=f"{prefix}.shared_head.norm",
    )
    return Decoder(config, build_layer, mtp_spec=mtp_spec)


def _build_moe(config: Config, scope: Scope, is_v3: bool, mlp_bias: bool) -> MixtureOfExperts:
    """Build one layer's routed and shared experts. Only V3 has a bias on the router's scores."""
    num_experts = config.get_positive_int("n_routed_experts", maximum=MAX_EXPERTS)
    score_bias = TensorSlice(f"{scope.prefix}gate.e_score_correction_bias", (num_experts,), 0, 1)
    num_shared = config.get_non_negative_int("n_shared_experts")
    shared_size = num_shared * config.get_positive_int("moe_intermediate_size")
    return MixtureOfExperts(
        *declare_experts(config, scope, num_experts),
        _read_routing(config, num_experts, is_v3),
        scope.declare(Vector((score_bias,), Split.REPLICATED)) if is_v3 else None,
        GatedMLP(config, scope / "shared_experts", shared_size, bias=mlp_bias)
        if shared_size
        else None,
    )


def _read_routing(config: Config, num_experts: int, is_v3: bool) -> Routing:
    """Read from the config how the router picks its best groups, and then experts within them."""
    methods = ("noaux_tc",) if is_v3 else ("greedy", "group_limited_greedy")
    if (method := config.get("topk_method", str, methods[0])) not in methods:
        raise config.error(f"topk_method must be {' or '.join(methods)}, not {method!r}")
    group_score_top_k = 2 if is_v3 else 1
    num_groups = top_k_groups = 1
    if method != "greedy":
        num_groups = config.get_positive_int(
            "n_group", maximum=max(num_experts // group_score_top_k, 1)
        )
        top_k_groups = config.get_positive_int("topk_group", maximum=num_groups)
    if num_experts % num_groups:
        raise config.error("n_routed_experts must be a multiple of n_group")
    return Routing(
        config.get_positive_int(
            "num_experts_per_tok", maximum=num_experts // num_groups * top_k_groups
        ),
        sigmoid=is_v3,
        renormalize=is_v3 and config.get_bool("norm_topk_prob"),
        scale=config.get_positive_float("routed_scaling_factor", 1),
        num_groups=num_groups,
        top_k_groups=top_k_groups,
        group_score_top_k=group_score_top_k,
    )
