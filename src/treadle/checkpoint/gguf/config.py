"""Translates a GGUF file's metadata into the config.json that its model came with."""

from treadle.checkpoint.config import Config
from treadle.checkpoint.gguf.architectures import ARCHITECTURES
from treadle.checkpoint.gguf.metadata import Metadata, Settings
from treadle.checkpoint.gguf.repository import GgufRepository

# Each key of config.json, with the GGUF key that follows the architecture's name.
REQUIRED_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
}
OPTIONAL_KEYS = {
    "intermediate_size": "feed_forward_length",
    "num_experts_per_tok": "expert_used_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}
SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def model_config(repository: GgufRepository) -> Config:
    """Return the model's config. Raises LoadError if its architecture is not supported."""
    general = Config(repository.header.metadata, repository.files[0].name)
    architecture = general.get("general.architecture", str)
    if architecture not in ARCHITECTURES:
        raise general.error(
            f"the architecture {architecture!r:.100} is not supported. "
            f"From GGUF files, Treadle runs {', '.join(ARCHITECTURES)}"
        )
    if any(key.startswith("prism.hadamard.") for key in general.keys):
        raise general.error("its prism.hadamard keys ask for a transform that Treadle lacks")
    if "token_embd.weight" not in repository.header.tensors:
        raise general.error("it has no token_embd.weight, so it is not a whole model")
    file = Metadata(repository, f"{architecture}.")
    if not file.get_bool("attention.causal", True) or file.get("pooling_type", int, 0) > 0:
        raise general.error("it is an embedding model, which does not generate text")
    settings = {name: file.get_positive_int(key) for name, key in REQUIRED_KEYS.items()}
    num_heads = settings["num_attention_heads"]
    kv_heads = file.per_layer("attention.head_count_kv", int, num_heads)  # 0 without attention
    head_dim = file.get_positive_int(
        "attention.key_length", settings["hidden_size"] // num_heads or 1
    )
    common: Settings = {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": file.num_layers,
        "num_nextn_predict_layers": file.get_non_negative_int("nextn_predict_layers"),
        "num_key_value_heads": max(kv_heads, default=0),
        "head_dim": head_dim,
        "partial_rotary_factor": file.get_positive_int("rope.dimension_count", head_dim) / head_dim,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": file.has_bias("attn_output"),
        "mlp_bias": file.has_bias("ffn_down"),
        "moe_intermediate_size": file.width_of("ffn_down_exps.weight") or None,
        "rope_scaling": file.rope_scaling(),
        "rope_parameters": None,  # or else a family's default would stand in for no scaling
    }
    common |= settings | file.rename(**OPTIONAL_KEYS)
    return Config(common | ARCHITECTURES[architecture](file), repository.files[0].name)


def generation_config(repository: GgufRepository) -> Config:
    """Return the file's sampling defaults, as generation_config.json has them."""
    sampling = Metadata(repository, "general.sampling.").rename(**SAMPLING_KEYS)
    return Config(sampling, repository.files[0].name)
