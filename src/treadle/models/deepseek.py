"""DeepSeek-V2, V3 and R1: latent attention, and experts that are chosen from the best groups."""

from treadle.backends.ops import Routing
from treadle.backends.weights import Split, TensorSlice, Vector
from treadle.checkpoint.config import Config
from treadle.layers.base import Layer
from treadle.layers.decoder import Decoder, MTPSpec
from treadle.layers.latent_attention import LatentAttention
from treadle.layers.mlp import GatedMLP
from treadle.layers.moe import MAX_EXPERTS, MixtureOfExperts, declare_experts
from treadle.layers.scope import Scope

WIDTHS = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
V2 = {"max_position_embeddings": 2048, "n_shared_experts": 2}
V3 = {
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def build(config: Config) -> Decoder:
    v3 = config.get("model_type", str) == "deepseek_v3"
    config = config.with_defaults(**WIDTHS, **(V3 if v3 else V2))
    bias = config.flag("mlp_bias")

    def layer(scope: Scope, index: int) -> tuple[LatentAttention, Layer]:
        every = config.size("moe_layer_freq", 1)
        if index < config.count("first_k_dense_replace") or index % every:
            return LatentAttention(config, scope, index), GatedMLP(config, scope / "mlp", bias=bias)
        return sparse_layer(scope, index)

    def sparse_layer(scope: Scope, index: int) -> tuple[LatentAttention, Layer]:
        attention, scope = LatentAttention(config, scope, index), scope / "mlp"
        count = config.size("n_routed_experts", maximum=MAX_EXPERTS)
        steering = TensorSlice(f"{scope.prefix}gate.e_score_correction_bias", (count,), 0, 1)
        width = config.count("n_shared_experts") * config.size("moe_intermediate_size")
        return attention, MixtureOfExperts(
            *declare_experts(config, scope, count),
            _routing(config, count, v3),
            scope.declare(Vector((steering,), Split.REPLICATED)) if v3 else None,
            GatedMLP(config, scope / "shared_experts", width, bias=bias) if width else None,
        )

    block = f"model.layers.{config.size('num_hidden_layers')}"
    names = (f"{block}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    return Decoder(config, layer, mtp_spec=MTPSpec(sparse_layer, block, *names))


def _routing(config: Config, count: int, v3: bool) -> Routing:
    methods = ("noaux_tc",) if v3 else ("greedy", "group_limited_greedy")
    if (method := config.get("topk_method", str, methods[0])) not in methods:
        raise config.error(f"topk_method must be {' or '.join(methods)}, not {method!r}")
    group_score_top_k, groups, kept = 2 if v3 else 1, 1, 1
    if method != "greedy":
        groups = config.size("n_group", maximum=max(count // group_score_top_k, 1))
        kept = config.size("topk_group", maximum=groups)
    if count % groups:
        raise config.error("n_routed_experts must be a multiple of n_group")
    return Routing(
        config.size("num_experts_per_tok", maximum=count // groups * kept),
        sigmoid=v3,
        renormalize=v3 and config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", 1),
        num_groups=groups,
        top_k_groups=kept,
        group_score_top_k=group_score_top_k,
    )
