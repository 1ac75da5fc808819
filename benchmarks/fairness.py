"""Measures how short prompts fare while a long one is being read, and what they cost it.

    python benchmarks/fairness.py MODEL [flags of treadle serve]

In each round, a prompt of 8,000 tokens runs alone, and then beside a few prompts of "Hi". The time
of a step is the mean of those that read the long prompt alone.
"""

import math
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from soak import Soak, run_server

from treadle.engine.options import EngineOptions

COMPLETIONS = "/v1/completions"
NUM_TOKENS, NUM_ROUNDS, NUM_SHORT_PROMPTS = 8000, 5, 5
NUM_STEPS = math.ceil(NUM_TOKENS / EngineOptions.max_num_batched_tokens)


def time_first_token(client: Soak, prompt: str | list[int]) -> float:
    """Return the seconds that a prompt takes to get one token."""
    start = time.perf_counter()
    with client.send(COMPLETIONS, {"prompt": prompt, "max_tokens": 1}) as connection:
        assert connection.getresponse().status == 200
    return time.perf_counter() - start


def main() -> None:
    """Print one line for each round."""
    flags = "--no-enable-prefix-caching", "--no-speculation"
    prompt = random.Random(0).choices(range(100, 10_000), k=NUM_TOKENS)
    with run_server(*sys.argv[1:], *flags) as (_, port, _), ThreadPoolExecutor(1) as pool:
        client = Soak(port)
        time_first_token(client, prompt)
        for _ in range(NUM_ROUNDS):
            alone = time_first_token(client, prompt)
            beside, waits = pool.submit(time_first_token, client, prompt), []
            for _ in range(NUM_SHORT_PROMPTS):
                time.sleep(random.uniform(0.5, 1) * alone / (2 * NUM_SHORT_PROMPTS))
                waits.append(time_first_token(client, "Hi"))
            assert beside.running(), "the long prompt ended before the last short one"
            ratio = beside.result() / alone
            print(
                f"Long prompt: {alone:.2f} s alone, times {ratio:.3f} beside the short ones. "
                f"Short ones: median {statistics.median(waits):.2f} s, longest {max(waits):.2f} s. "
                f"Mean step: {alone / NUM_STEPS:.2f} s.",
                flush=True,
            )


if __name__ == "__main__":
    main()
