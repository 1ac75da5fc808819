"""Times sixteen clients at once on the PyTorch backend, against transformers one by one.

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

NUM_CLIENTS = 16


def main() -> None:
    """Print each side's median tokens a second, and its ratio to that of transformers."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dummy", action="store_true")
    parser.add_argument("--tokens", type=int, default=64, help="in each prompt and each answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--asked", type=int, default=NUM_CLIENTS, help="clients timed one by one")
    args = parser.parse_args()

    options = {"backend": "torch", "device": args.device, "max_model_len": 2 * args.tokens}
    options |= {"load_format": "dummy" if args.dummy else "auto", "max_num_seqs": NUM_CLIENTS}
    options["num_gpu_blocks_override"] = NUM_CLIENTS * args.tokens
    engines = {"treadle": LLM(args.model, **options)}
    if args.device != "cpu":
        engines["treadle, eager"] = LLM(args.model, **options, enforce_eager=True)
    dtype = engines["treadle"]._engine.runner.backend.dtype
    model_class = transformers.AutoModelForCausalLM
    if args.dummy:
        with torch.device(args.device):
            hf_model = model_class.from_config(
                transformers.AutoConfig.from_pretrained(args.model), dtype=dtype
            )
    else:
        hf_model = model_class.from_pretrained(args.model, dtype=dtype).to(args.device)
    params = SamplingParams(temperature=0, max_tokens=args.tokens, ignore_eos=True)
    lengths = {"max_new_tokens": args.tokens, "min_new_tokens": args.tokens}

    def generate_one_by_one(prompts: list[list[int]]) -> None:
        """Generate with transformers, for one prompt after another."""
        for prompt in prompts:
            tokens = torch.tensor([prompt], device=args.device)
            mask = torch.ones_like(tokens)
            hf_model.eval().generate(
                tokens, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths
            ).cpu()

    runs = {"transformers, one by one": (generate_one_by_one, args.asked)}
    for name, llm in engines.items():
        for num_prompts in (1, NUM_CLIENTS):
            runs[f"{name}, {num_prompts} at once"] = (
                lambda prompts, llm=llm: llm.generate(prompts, params),
                num_prompts,
            )
    speeds: dict[str, list[float]] = {name: [] for name in runs}
    for round_index in range(-1, args.rounds):  # the first warms up
        for name, (serve, num_prompts) in runs.items():
            num_prompts = num_prompts if round_index >= 0 else 1
            prompts = [random.choices(range(10, 250), k=args.tokens) for _ in range(num_prompts)]
            start = time.perf_counter()
            serve(prompts)
            speeds[name].append(num_prompts * args.tokens / (time.perf_counter() - start))
    baseline = statistics.median(speeds["transformers, one by one"][1:])
    for name, samples in speeds.items():
        speed = statistics.median(samples[1:])
        print(f"{name:32}{speed:9.1f} tokens/s{speed / baseline:8.1f} times")


if __name__ == "__main__":
    main()
