"""Holds the constants and small functions that many tests share. It does not import PyTorch."""

import json
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from treadle import LLM, SamplingParams

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

PASSAGE = (
    "A treadle is a lever worked by the foot. Spinners, potters and printers used one to keep a "
    "wheel turning while both hands stayed free for the work, and by 1880 nearly every sewing "
    "machine had one. The flywheel stores 3 or 4 strokes' worth of energy, so the needle never "
    "stalls.\n\ndef speed(strokes, ratio):\n    return strokes * ratio  # stitches a minute\n"
)

TORCH = {"backend": "torch", "device": "cpu", "dtype": "float32", "num_gpu_blocks_override": 128}
PADDED = TORCH | {"graph_mode": "padded", "skip_warmup": True}
TREADLE = [sys.executable, "-m", "treadle"]


def run(*arguments, input=""):
    """Run the `treadle` command to its end, and return the finished process."""
    command = [*TREADLE, *map(str, arguments)]
    return subprocess.run(command, input=input, capture_output=True, text=True, timeout=600)


def run_python(code, *prefix, env=None):
    """Run code in a new interpreter, under any command in `prefix`, and return what it prints."""
    return subprocess.check_output([*prefix, sys.executable, "-c", code], text=True, env=env)


def assert_clean_error(result, pattern):
    """Assert that a command failed with one last line that matches, and with no traceback."""
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert re.match(f"Error: .*{pattern}", result.stderr.splitlines()[-1])


def shared_file(name):
    """Return the path of a file in the optional folder ../shared, or skip the test without it."""
    path = Path(__file__).parents[2] / "shared" / name
    if not path.exists():
        pytest.skip(f"a further check that needs ../shared/{name}")
    return path


def edit_json(path, *removed, **changes):
    """Rewrite a JSON file without the `removed` keys, and with the changes."""
    content = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in removed
    }
    path.write_text(json.dumps(content | changes))


def answer(model, **options):
    """Load a model, and return its greedy completion of "Hello", with logprobs."""
    params = SamplingParams(temperature=0, logprobs=0, ignore_eos=True)
    return LLM(model, **options).generate("Hello", params)[0].outputs


def score(model, **options):
    """Load a model, and return the logprob of each token of a passage."""
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    [output] = LLM(model, **options).generate(PASSAGE[:100], params)
    pairs = zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
    return np.array([entries[token].logprob for entries, token in pairs])


def add_token(result, sequence, token):
    """Do for a fake runner what ModelRunner does with a token that it has sampled."""
    sequence.sampling_state.accept_token(token)
    result.add_token(sequence, token)


def always_draft(speculator):
    """Make a speculator draft whatever it can, as if drafts took no time, and return it."""
    speculator._cost_model = SimpleNamespace(
        unit_seconds=1e9,
        step_cost=lambda num_seqs, _: num_seqs,
        min_token_cost=lambda _: 0,
        observe=lambda *_: 0,
    )
    return speculator


def children(pid):
    """Return the ids of a process's direct children."""
    listed = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in listed for child in path.read_text().split()]


def is_running(pid):
    """Return whether a process exists and is not a zombie."""
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def wait_until(condition, seconds=300):
    """Poll until the condition holds. The limit only ends a hang, so it suits any machine."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@contextmanager
def held_calls(monkeypatch, owner, name, should_hold):
    """Make some calls of a method wait until the block ends, and yield a list of those calls."""
    method, calls, released = getattr(owner, name), [], threading.Event()

    def hold(self, *arguments, **options):
        if should_hold(*arguments):
            calls.append(options)
            assert released.wait(300)
        return method(self, *arguments, **options)

    monkeypatch.setattr(owner, name, hold)
    try:
        yield calls
    finally:
        released.set()
