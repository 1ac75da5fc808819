"""Saves small random checkpoints with transformers."""

import copy
import json

import tokenizers
import torch
import transformers

# Widths that are multiples of nothing, so that every kernel's tail runs.
TINY = {
    "vocab_size": 301,
    "hidden_size": 84,
    "intermediate_size": 139,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": 256,
    "pad_token_id": None,
}
TINY_TOKENS = 258  # fewer than the embedding has rows


DEEPSEEK = {
    "num_key_value_heads": 6,
    "q_lora_rank": 50,
    "kv_lora_rank": 36,
    "qk_nope_head_dim": 18,
    "qk_rope_head_dim": 10,
    "v_head_dim": 22,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 45,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
}
QWEN_MOE = {"moe_intermediate_size": 45, "num_experts": 7, "num_experts_per_tok": 3}
WINDOW = {"sliding_window": 37, "head_dim": 24}
GEMMA = WINDOW | {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
}
GEMMA4 = GEMMA | {
    "global_head_dim": 48,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 5.0,
}
GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 45,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
GEMMA4_E2B = {
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": 301,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_key_head_dim": 14,
    "linear_value_head_dim": 35,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
DELTA_NET_MOE = DELTA_NET | QWEN_MOE | {"shared_expert_intermediate_size": 70}
LFM2 = {"layer_types": ["conv", "full_attention", "conv"]}
SHAPES = {
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 30},
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4,
    "glm4_moe": QWEN_MOE | {"n_routed_experts": 7, "head_dim": 24},
    "glm4_moe_lite": DEEPSEEK,
    "gpt_oss": WINDOW | {"num_local_experts": 7, "num_experts_per_tok": 3},
    "granitemoehybrid": {
        "layer_types": ["attention"] * 3,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 70,
        "position_embedding_type": "rope",
        "mamba_n_heads": 4,
    },
    "lfm2": LFM2 | {"block_multiple_of": 10},
    "lfm2_moe": LFM2 | QWEN_MOE | {"num_dense_layers": 1},
    "ministral3": {"head_dim": 24},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET_MOE,
    "qwen3_next": DELTA_NET_MOE,
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "ernie4_5": {"head_dim": 24},
    "ernie4_5_moe": {"moe_intermediate_size": 45, "moe_num_experts": 7, "moe_k": 3},
    "qwen2_moe": QWEN_MOE | {"shared_expert_intermediate_size": 70},
    "qwen3_moe": QWEN_MOE,
}


def save_tiny(folder, model_type="llama", dtype=torch.bfloat16, shard_size="1GB", **settings):
    """Save a small random model of a family, with a byte tokenizer, and return its folder."""
    settings = TINY | SHAPES.get(model_type, {}) | settings
    settings = copy.deepcopy(settings)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = randomise_weights(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return save_tokenizer(folder)


def randomise_weights(model):
    """Fill a model with seeded weights so large that each, even a norm's, moves the logits."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith(("correction_bias", "expert_bias")):
            tensor.normal_(0, 0.15)
        elif name.endswith("A_log"):  # from heads that forget at once, to ones that hardly do
            tensor.uniform_(-6, 1)
        elif name.endswith(("scale", "scalar")):
            tensor.normal_(1, 0.2)
        elif tensor.ndim == 1:
            tensor.normal_(1 if name.endswith("weight") else 0, 0.3)
        else:
            inputs = tensor[0].numel() if tensor.ndim > 3 else tensor.shape[-1]
            tensor.normal_(0, 1.3 * inputs**-0.5)
    return model


def save_tokenizer(folder, *extra_tokens):
    """Save a tokenizer with one token for each byte, and a minimal chat template."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: id for id, letter in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<s>", *extra_tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
