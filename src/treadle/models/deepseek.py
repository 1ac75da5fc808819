"""DeepSeek-V2, V3 and R1: latent attention, and experts that are chosen from the best groups."""

from treadle.backends.ops import Routing
from treadle.backends.weights import Rows, Split, Vector
from treadle.checkpoint.config import Config
from treadle.models.decoder import Decoder, Prediction
from treadle.models.experts import MAX_EXPERTS, Experts, declare_experts
from treadle.models.latent_attention import LatentAttention
from treadle.models.layers import GatedMLP, Layer
from treadle.models.scope import Scope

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
        count = config.size("n_routed_experts", most=MAX_EXPERTS)
        steering = Rows(f"{scope.prefix}gate.e_score_correction_bias", (count,), 0, 1)
        width = config.count("n_shared_experts") * config.size("moe_intermediate_size")
        return attention, Experts(
            *declare_experts(config, scope, count),
            _routing(config, count, v3),
            scope.declare(Vector((steering,), Split.REPLICATED)) if v3 else None,
            GatedMLP(config, scope / "shared_experts", width, bias=bias) if width else None,
        )

    block = f"model.layers.{config.size('num_hidden_layers')}"
    names = (f"{block}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    return Decoder(config, layer, prediction=Prediction(sparse_layer, block, *names))


def _routing(config: Config, count: int, v3: bool) -> Routing:
    methods = ("noaux_tc",) if v3 else ("greedy", "group_limited_greedy")
    if (method := config.get("topk_method", str, methods[0])) not in methods:
        raise config.error(f"topk_method must be {' or '.join(methods)}, not {method!r}")
    group_best, groups, kept = 2 if v3 else 1, 1, 1
    if method != "greedy":
        groups = config.size("n_group", most=max(count // group_best, 1))
        kept = config.size("topk_group", most=groups)
    if count % groups:
        raise config.error("n_routed_experts must be a multiple of n_group")
    return Routing(
        config.size("num_experts_per_tok", most=count // groups * kept),
        sigmoid=v3,
        normalise=v3 and config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", 1),
        groups=groups,
        top_groups=kept,
        group_best=group_best,
    )
