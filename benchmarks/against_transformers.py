"""Sixteen clients at once on the PyTorch backend, against transformers' generate one by one.

    python benchmarks/against_transformers.py MODEL --device cuda [--dummy]

With --dummy both sides make random weights from MODEL's config.json.
"""

import argparse
import random
import statistics
import time

import torch
import transformers

from treadle import LLM, SamplingParams

CLIENTS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dummy", action="store_true")
    parser.add_argument("--tokens", type=int, default=64, help="in each prompt and each answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--asked", type=int, default=CLIENTS, help="clients timed one by one")
    own = parser.parse_args()

    options = {"backend": "torch", "device": own.device, "max_model_len": 2 * own.tokens}
    options |= {"load_format": "dummy" if own.dummy else "auto", "max_num_seqs": CLIENTS}
    options["num_gpu_blocks_override"] = CLIENTS * own.tokens
    engines = {"treadle": LLM(own.model, **options)}
    if own.device != "cpu":
        engines["treadle, eager"] = LLM(own.model, **options, enforce_eager=True)
    dtype, kind = engines["treadle"]._engine.runner.backend.dtype, transformers.AutoModelForCausalLM
    if own.dummy:
        with torch.device(own.device):
            rival = kind.from_config(
                transformers.AutoConfig.from_pretrained(own.model), dtype=dtype
            )
    else:
        rival = kind.from_pretrained(own.model, dtype=dtype).to(own.device)
    params = SamplingParams(temperature=0, max_tokens=own.tokens, ignore_eos=True)
    lengths = {"max_new_tokens": own.tokens, "min_new_tokens": own.tokens}

    def one_by_one(prompts: list[list[int]]) -> None:
        for prompt in prompts:
            tokens = torch.tensor([prompt], device=own.device)
            mask = torch.ones_like(tokens)
            rival.eval().generate(
                tokens, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths
            ).cpu()

    runs = {"transformers, one by one": (one_by_one, own.asked)}
    for name, llm in engines.items():
        for count in (1, CLIENTS):
            runs[f"{name}, {count} at once"] = (
                lambda prompts, llm=llm: llm.generate(prompts, params),
                count,
            )
    speeds: dict[str, list[float]] = {name: [] for name in runs}
    for round in range(-1, own.rounds):  # the first warms up
        for name, (serve, count) in runs.items():
            count = count if round >= 0 else 1
            prompts = [random.choices(range(10, 250), k=own.tokens) for _ in range(count)]
            start = time.perf_counter()
            serve(prompts)
            speeds[name].append(count * own.tokens / (time.perf_counter() - start))
    base = statistics.median(speeds["transformers, one by one"][1:])
    for name, figures in speeds.items():
        speed = statistics.median(figures[1:])
        print(f"{name:32}{speed:9.1f} tokens/s{speed / base:8.1f} times")


if __name__ == "__main__":
    main()
