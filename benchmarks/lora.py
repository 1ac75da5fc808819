"""Compares the throughput of sixteen clients that share four adapters with the base model's.

The adapters are random, in float32, and cover every dense layer. The two batches take turns, and
the script checks that one client of each adapter gets the same answer alone.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from treadle import LLM, LoRARequest, SamplingParams
from treadle.checkpoint.safetensors import make_header
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.options import EngineOptions
from treadle.layers.lora import adaptable_shapes

NUM_ADAPTERS, NUM_CLIENTS, PROMPT_TOKENS = 4, 16, 60
PARAMS = SamplingParams(max_tokens=64, ignore_eos=True, seed=0, top_k=40, top_p=0.9, logprobs=0)
random = np.random.default_rng(0)


def save_adapter(folder, shapes, rank):
    tensors = {}
    for name, (num_outputs, num_inputs) in shapes.items():
        prefix = f"base_model.model.{name.removesuffix('.weight')}.lora_"
        for letter, shape in ("A", (rank, num_inputs)), ("B", (num_outputs, rank)):
            tensors[f"{prefix}{letter}.weight"] = random.normal(0, 0.02, shape).astype(np.float32)
    folder.mkdir()
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    header = make_header({name: ("F32", values.shape) for name, values in tensors.items()})
    data = b"".join(values.tobytes() for values in tensors.values())
    (folder / "adapter_model.safetensors").write_bytes(header + data)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    shapes = adaptable_shapes(Checkpoint.read(args.model, EngineOptions()).model)
    with tempfile.TemporaryDirectory() as folder:
        adapters = [LoRARequest(f"a{i}", i + 1, f"{folder}/{i}") for i in range(NUM_ADAPTERS)]
        for adapter in adapters:
            save_adapter(Path(adapter.lora_path), shapes, args.rank)
        llm = LLM(
            args.model,
            quantization=args.quantization,
            lora_modules=[f"{adapter.lora_name}={adapter.lora_path}" for adapter in adapters],
            speculation=False,
            enable_prefix_caching=False,
        )
    mixed = adapters * (NUM_CLIENTS // NUM_ADAPTERS)
    base_rates, mixed_rates = [], []
    for _ in range(args.rounds):
        prompts = random.integers(100, 10_000, (NUM_CLIENTS, PROMPT_TOKENS)).tolist()
        for rates, requests in (base_rates, None), (mixed_rates, mixed):
            start = time.perf_counter()
            outputs = llm.generate(prompts, PARAMS, lora_request=requests, use_tqdm=False)
            rates.append(NUM_CLIENTS * PARAMS.max_tokens / (time.perf_counter() - start))
    for prompt, adapter, output in zip(prompts, adapters, outputs, strict=False):
        [alone] = llm.generate(prompt, PARAMS, lora_request=adapter, use_tqdm=False)
        assert alone.outputs == output.outputs, "an answer depends on its batch"
    ratio = statistics.median(np.divide(mixed_rates, base_rates))
    base, adapted = map(statistics.median, (base_rates, mixed_rates))
    print(f"base {base:.1f} tokens/s, with adapters {adapted:.1f}, median ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
