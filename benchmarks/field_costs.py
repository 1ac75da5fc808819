"""Measures the time and memory of each request field, at a usual size and at ten times that.

    python benchmarks/field_costs.py MODEL [flags of treadle serve]

Each field gets a fresh server. It prints a Markdown table of the seconds that the request took, and
of how far it raised the peak of the server's resident memory. That is read from /proc on Linux.
"""

import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

from soak import Json, Soak, run_server

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BASES = {
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 16, "ignore_eos": True, "temperature": 0},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16, "temperature": 0},
}


def words(count: int) -> list[str]:
    return [f"word{number}" for number in range(count)]


def messages(count: int) -> list[Json]:
    roles = ("user", "assistant")
    return [{"role": roles[number % 2], "content": "Some words."} for number in range(count)]


def tools(count: int) -> list[Json]:
    return [{"function": {"name": name, "parameters": schema(3)}} for name in words(count)]


def schema(count: int) -> Json:
    properties = {name: {"type": "integer"} for name in words(count)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def ids(count: int) -> list[int]:
    return list(range(100, 100 + count))


# Each is a name, a path, the usual size, and a function from a size to the body's fields.
CASES: list[tuple[str, str, int, Callable[[int], Json]]] = [
    ("`prompt`, tokens", COMPLETIONS, 200, lambda n: {"prompt": ids(n)}),
    ("`prompt`, a list", COMPLETIONS, 8, lambda n: {"prompt": words(n)}),
    ("`n`", COMPLETIONS, 8, lambda n: {"n": n}),
    ("`max_tokens`", COMPLETIONS, 400, lambda n: {"max_tokens": n}),
    (
        "`max_tokens`, with three penalties",
        COMPLETIONS,
        400,
        lambda n: {
            "max_tokens": n,
            "frequency_penalty": 2,
            "presence_penalty": 1,
            "repetition_penalty": 1.5,
        },
    ),
    ("`logprobs`", COMPLETIONS, 10, lambda n: {"logprobs": n}),
    (
        "`logprobs`, echoing 200 tokens",
        COMPLETIONS,
        10,
        lambda n: {"prompt": ids(200), "echo": True, "logprobs": n},
    ),
    (
        "`prompt_logprobs`, of 200 tokens",
        COMPLETIONS,
        10,
        lambda n: {"prompt": ids(200), "prompt_logprobs": n},
    ),
    ("`stop`", COMPLETIONS, 20, lambda n: {"stop": words(n)}),
    ("`stop_token_ids`", COMPLETIONS, 4000, lambda n: {"stop_token_ids": ids(n), "min_tokens": 16}),
    ("`logit_bias`", COMPLETIONS, 4000, lambda n: {"logit_bias": dict.fromkeys(ids(n), 1)}),
    ("`allowed_token_ids`", COMPLETIONS, 4000, lambda n: {"allowed_token_ids": ids(n)}),
    ("`bad_words`", COMPLETIONS, 200, lambda n: {"bad_words": words(n)}),
    ("`guided_choice`", COMPLETIONS, 3000, lambda n: {"guided_choice": words(n)}),
    ("`guided_json`, properties", COMPLETIONS, 50, lambda n: {"guided_json": schema(n)}),
    ("`guided_regex`, words", COMPLETIONS, 200, lambda n: {"guided_regex": "|".join(words(n))}),
    (
        "`grammar`, words",
        COMPLETIONS,
        200,
        lambda n: {"grammar": "root ::= " + " | ".join(f'"{word}"' for word in words(n))},
    ),
    (
        "A prompt that is truncated, words",
        COMPLETIONS,
        10_000,
        lambda n: {"prompt": " ".join(words(n)), "truncate_prompt_tokens": 8},
    ),
    ("`messages`", CHAT, 20, lambda n: {"messages": messages(n)}),
    ("`tools`, required", CHAT, 20, lambda n: {"tools": tools(n), "tool_choice": "required"}),
    ("`chat_template_kwargs`", CHAT, 10_000, lambda n: {"chat_template_kwargs": {"x": words(n)}}),
    ("`/tokenize`, words", "/tokenize", 10_000, lambda n: {"prompt": " ".join(words(n))}),
    ("`/tokenize`, messages", "/tokenize", 1000, lambda n: {"messages": messages(n)}),
    ("`/detokenize`", "/detokenize", 100_000, lambda n: {"tokens": [100] * n}),
]


def resident_mib(pid: int, key: str) -> float:
    """Return VmRSS, a process's resident memory, or VmHWM, its peak."""
    return int(re.findall(rf"{key}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def measure(pid: int, port: int, path: str, body: Json) -> tuple[float, float]:
    """Send one request, and return its seconds and the MiB by which it raised the peak."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    mib_before, start = resident_mib(pid, "VmRSS"), time.perf_counter()
    with Soak(port).send(path, body) as connection:
        reply = connection.getresponse()
        content = reply.read()
    assert reply.status == 200, content
    return time.perf_counter() - start, resident_mib(pid, "VmHWM") - mib_before


def main() -> None:
    """Print one row for each case."""
    print("| Field | Size | Seconds | At ten times | MiB | At ten times |\n" + "|---" * 6 + "|")
    for name, path, size, make_fields in CASES:
        flags = "--no-enable-prefix-caching", "--no-speculation"
        with run_server(*sys.argv[1:], *flags) as (pid, port, _):
            bodies = [BASES.get(path, {}) | make_fields(n) for n in (1, size, 10 * size)]
            _, usual, large = (measure(pid, port, path, body) for body in bodies)
        figures = f"{usual[0]:.2f} | {large[0]:.2f} | {usual[1]:.0f} | {large[1]:.0f}"
        print(f"| {name} | {size:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
