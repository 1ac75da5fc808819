"""Small checkpoints, and ways to run the pieces of the engine alone."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from treadle import LLM, SamplingParams
from treadle.backends.base import Batch, Chunk
from treadle.backends.weights import Matrix, Rows, Split, Vector

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

PASSAGE = (
    "A treadle is a lever worked by the foot. Spinners, potters and printers used one to keep a "
    "wheel turning while both hands stayed free for the work, and by 1880 nearly every sewing "
    "machine had one. The flywheel stores 3 or 4 strokes' worth of energy, so the needle never "
    "stalls.\n\ndef speed(strokes, ratio):\n    return strokes * ratio  # stitches a minute\n"
)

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


TORCH = {"backend": "torch", "device": "cpu", "dtype": "float32", "num_gpu_blocks_override": 128}
PADDED = TORCH | {"graph_mode": "padded", "skip_warmup": True}
TREADLE = [sys.executable, "-m", "treadle"]


def run(*arguments, input=""):
    command = [*TREADLE, *map(str, arguments)]
    return subprocess.run(command, input=input, capture_output=True, text=True, timeout=120)


def assert_one_message(result, text):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert re.match(f"Error: .*{text}", result.stderr.splitlines()[-1])


def shared_file(name):
    path = Path(__file__).parents[2] / "shared" / name
    if not path.exists():
        pytest.skip(f"the reference data has no {name}")
    return path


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
SHAPES = {
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "ernie4_5": {"head_dim": 24},
    "ernie4_5_moe": {"moe_intermediate_size": 45, "moe_num_experts": 7, "moe_k": 3},
    "qwen2_moe": QWEN_MOE | {"shared_expert_intermediate_size": 70},
    "qwen3_moe": QWEN_MOE,
}


def save_tiny(folder, model_type="llama", dtype=torch.bfloat16, shard_size="1GB", **settings):
    """Saves a random model with transformers, and a tokenizer of bytes."""
    settings = TINY | SHAPES.get(model_type, {}) | settings
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return save_tokenizer(folder)


def randomised(model):
    """Large enough that every weight, norms and router biases too, moves the logits."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if "correction_bias" in name:
            tensor.normal_(0, 0.15)
        elif tensor.ndim == 1:
            tensor.normal_(1 if name.endswith("weight") else 0, 0.3)
        else:
            inputs = tensor[0].numel() if tensor.ndim > 3 else tensor.shape[-1]
            tensor.normal_(0, 1.3 * inputs**-0.5)
    return model


def save_tokenizer(folder, *extra_tokens):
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


def edit_json(path, *removed, **changes):
    content = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in removed
    }
    path.write_text(json.dumps(content | changes))


def logprob_gap(llm, model, tokens):
    return logprob_gaps(llm, model, tokens)[1]


def logprob_gaps(llm, model, tokens):
    """The mean absolute difference from transformers in float32: over each position's next token,
    and over that token and the five likeliest."""
    [output] = llm.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=5))
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    gaps = [
        {token: abs(entry.logprob - row[token].item()) for token, entry in entries.items()}
        for row, entries in zip(expected, output.prompt_logprobs[1:], strict=True)
    ]
    own = [row[token] for row, token in zip(gaps, tokens[1:], strict=True)]
    return np.mean(own), np.mean([gap for row in gaps for gap in row.values()])


def answer(model, **options):
    params = SamplingParams(temperature=0, logprobs=0, ignore_eos=True)
    return LLM(model, **options).generate("Hello", params)[0].outputs


def eager(speculator):
    """Has it draft whatever it can, as if that took no time."""
    speculator._costs = SimpleNamespace(
        token_seconds=1e9, of=lambda count, _: count, least_price=lambda _: 0, observe=lambda *_: 0
    )
    return speculator


def children(pid):
    listed = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in listed for child in path.read_text().split()]


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class Bench:
    """Runs single operations of a backend on arrays."""

    def __init__(self, backend):
        self.backend = backend
        self._arrays = {}

    def dtype(self, rows):
        return self._arrays[rows.name].dtype

    def read(self, rows):
        flat = self._arrays[rows.name].reshape(-1, rows.shape[-1])
        return flat[rows.first : rows.first + rows.count]

    def scales(self, rows):
        return np.ones((rows.count, -(-rows.width // 64)), np.float32)

    def input_scale(self, rows):
        return None

    def _rows(self, array):
        name = str(len(self._arrays))
        self._arrays[name] = np.ascontiguousarray(array)
        return Rows(name, array.shape, 0, array.size // array.shape[-1])

    def matrix(self, *experts, **kind):
        """Each expert is a list of parts."""
        stacks = tuple(tuple(map(self._rows, parts)) for parts in experts)
        matrix = Matrix(stacks, Split.REPLICATED, **kind)
        self.backend.load(matrix, self)
        return matrix

    def vector(self, *parts):
        vector = Vector(tuple(map(self._rows, parts)), Split.REPLICATED)
        self.backend.load(vector, self)
        return vector

    def apply(self, operation, x):
        return self.backend.compile_head(operation, x.shape[1])(x).copy()

    def on_batch(self, operation, rows, **kind):
        """Returns a function of chunks and their indices into `rows`, which `operation` gets."""
        table = self.matrix([rows], **kind)
        run = self.backend.compile_trunk(lambda ops: operation(ops, ops.embed(table)))

        def step(*pieces):
            batch = Batch([], [], [], [])
            for start, indices, blocks in pieces:
                batch.tokens.extend(indices)
                batch.rope_positions.extend(range(start, start + len(indices)))
                batch.chunks.append(Chunk(start, len(indices), list(blocks)))
            return run(batch).copy()

        return step
