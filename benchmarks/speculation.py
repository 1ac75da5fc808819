"""Times answers with and without speculation, taking turns, and checks that they are the same.

python benchmarks/speculation.py MODEL [--quantization int8] [--speculative-model SMALLER]
"""

import argparse
import statistics
import time
from dataclasses import replace

from treadle import LLM, SamplingParams

PASSAGE = (
    "A treadle is a lever worked by the foot. Spinners, potters and printers used one to keep a "
    "wheel turning while both hands stayed free for the work, and by 1880 nearly every sewing "
    "machine had one. The flywheel stores the energy of three or four strokes, so the needle "
    "never stalls in thick cloth. A leather belt carries the motion up through the table, and a "
    "practised worker can place a single stitch or run at nine hundred a minute. Electric motors "
    "replaced most treadles after the war, but they are still built for places without power."
)
CODE = """def summarise(orders, minimum):
    totals = {}
    for order in orders:
        if order.cancelled or order.amount < minimum:
            continue
        totals[order.customer] = totals.get(order.customer, 0) + order.amount
    best = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for customer, amount in best[:10]:
        print(f"{customer}: {amount:.2f}")
    return best
"""
TOPICS = [
    *("the moon", "bread", "volcanoes", "chess", "inflation", "bees", "jazz", "sleep"),
    *("bridges", "Rome", "glass", "whales", "maps", "rain", "tea", "bicycles"),
]
CHATS = [f"Tell me something interesting about {topic}." for topic in TOPICS]
QUOTE = f"Repeat this text exactly, word for word:\n\n{PASSAGE}"
EDIT = f"Rename the variable totals to sums, and give the whole function.\n\n```python\n{CODE}```"
GREEDY = SamplingParams(temperature=0, max_tokens=128, logprobs=0)
SAMPLED = replace(GREEDY, temperature=0.8, top_p=0.9)
# Each has the calls of one round, and a call has the questions that are asked together.
WORKLOADS = {
    "quote": ([[QUOTE]], GREEDY),
    "edit": ([[EDIT]], GREEDY),
    "chat": ([[chat] for chat in CHATS[:2]], GREEDY),
    "sampled chat": ([[chat] for chat in CHATS[2:4]], SAMPLED),
    "16 chats": ([CHATS], replace(SAMPLED, max_tokens=64)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--speculative-model")
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    llm = LLM(args.model, quantization=args.quantization, speculative_model=args.speculative_model)
    speculators = None, llm._engine.speculator  # one engine: two differ by where their weights lie
    for name, (calls, params) in WORKLOADS.items():
        rates = [[], []]
        for round in range(args.rounds):
            for questions in calls:
                chats = [[{"role": "user", "content": question}] for question in questions]
                answers = []
                for side in (round % 2, 1 - round % 2):
                    llm._engine.speculator = speculators[side]
                    llm.chat(chats, replace(params, max_tokens=1))  # caches the prompts
                    start = time.perf_counter()
                    outputs = llm.chat(chats, replace(params, seed=round))
                    seconds = time.perf_counter() - start
                    answers.append([output.outputs[0] for output in outputs])
                    rates[side].append(
                        sum(len(answer.token_ids) for answer in answers[-1]) / seconds
                    )
                assert answers[0] == answers[1], "speculation changed an answer"
        ratio = statistics.median(on / off for off, on in zip(*rates, strict=True))
        off, on = map(statistics.median, rates)
        print(f"{name:13}{off:8.1f} to{on:8.1f} tokens/s: {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
