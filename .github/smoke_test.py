"""Checks an installed wheel on random weights, with only its own dependencies and no download."""

import json
import os
import re
import subprocess
import tempfile
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

from treadle import LLM, SamplingParams
from treadle.backends.cpu import _kernels

CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
PROMPT = "The wheel turns while both hands stay free."


def check_server(model: str) -> None:
    command = ["treadle", "serve", model, "--load-format", "dummy", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            for line in server.stderr:
                print(line, end="")
                if serving := re.search(r":(\d+)/v1", line):
                    break
            else:
                raise SystemExit("The server did not start.")
            connection = HTTPConnection("127.0.0.1", int(serving[1]), timeout=60)
            connection.request("GET", "/")
            assert b"<title>" in connection.getresponse().read()
            body = {"prompt": PROMPT, "guided_regex": "[0-9]{5}"}
            connection.request("POST", "/v1/completions", json.dumps(body))
            reply = json.load(connection.getresponse())
            assert re.fullmatch("[0-9]{5}", reply["choices"][0]["text"]), reply
        finally:
            server.terminate()
            print(server.stderr.read(), end="")
    assert server.returncode == 0


def logprobs(model: str, instruction_set: str, quantization: str | None) -> list[float]:
    os.environ["TREADLE_ISA"] = instruction_set
    llm = LLM(model, load_format="dummy", quantization=quantization)
    [output] = llm.generate(PROMPT, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return [token.logprob for row in output.prompt_logprobs or () if row for token in row.values()]


def check_kernels(model: str) -> None:
    for quantization in (None, "int8", "int4"):
        expected = logprobs(model, "portable", quantization)
        for name in _kernels.instruction_sets():
            print(f"Checking {name}, {quantization or 'unquantised'}")
            actual = logprobs(model, name, quantization)
            np.testing.assert_allclose(actual, expected, atol=0.02, equal_nan=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        check_server(folder)
        check_kernels(folder)
