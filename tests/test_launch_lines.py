"""Checks that `treadle serve` accepts command lines that were written for other engines."""

import json
import re
import shlex

import pytest
import typer
from helpers import edit_json
from serving import Server, launch

from treadle import LLM, TreadleError
from treadle.cli import app, foreign

SERVE = typer.main.get_command(app).commands["serve"]
FASTDEPLOY_LINE = """
    --port 0 --engine-worker-queue-port 8302 --metrics-port 0 --cache-queue-port 8303
    --max-model-len 16384 --max-num-seqs 128 --tensor-parallel-size 1 --load-choices default_v1
    --num-gpu-blocks-override 5000 --block-size 64 --kv-cache-ratio 0.5 --no-enable-prefix-caching
    --graph-optimization-config '{"use_cudagraph":false}'
"""


def parse_settings(line):
    """Parse the arguments of `treadle serve`, and return those that differ from the defaults."""
    parsed = SERVE.make_context("serve", shlex.split(line)).params
    defaults = SERVE.make_context("serve", []).params
    return {name: value for name, value in parsed.items() if value != defaults[name]}


def test_fastdeploys_line_for_gaudi_starts_a_server(tiny_copy):
    edit_json(tiny_copy / "config.json", max_position_embeddings=131072)
    with launch("--model", tiny_copy, *shlex.split(FASTDEPLOY_LINE)) as (_, server, log):
        body = {"messages": [{"role": "user", "content": "Hi"}], "do_sample": True, "max_tokens": 3}
        assert server.fetch("/v1/chat/completions", body)[0] == 200
        metrics = Server(None, None, int(re.search(r":(\d+)/metrics", log)[1]))
        assert metrics.metrics()["vllm:prompt_tokens_total"] > 0
        assert metrics.fetch("/v1/chat/completions", body)[0] == 404
    assert "320,000 tokens" in log
    assert "--enforce-eager has no meaning for the CPU kernels" in log
    for flag in ("--engine-worker-queue-port", "--cache-queue-port", "--kv-cache-ratio"):
        assert log.count(f"{flag} has no meaning") == 1


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("M --served-model-name a b --port=1", {"served_model_name": ["a", "b"], "port": 1}),
        ("--served-model-name a M", {"served_model_name": ["a"]}),
        ("M --served-model-name a --served-model-name b", {"served_model_name": ["a", "b"]}),
        ("--trust-remote-code M --swap-space 4 -O3 --seed -1 -cc.mode=3", {}),
        ("M --cudagraph-capture-sizes 1 2 4 --no-enable-chunked-prefill --use-warmup 1", {}),
        (
            "M --max_model_len 32K --max-num-batched-tokens 2k",
            {"max_model_len": 32768, "max_num_batched_tokens": 2000},
        ),
        ("M --max-model-len -1 --block-size 8 -q fp8", {}),
        ("M -q wint4 --kv-cache-dtype fp8", {"quantization": "int4", "kv_cache_dtype": "int8"}),
        (
            """M -sc '{"model": "small", "num_speculative_tokens": 3}'""",
            {"speculation": True, "speculative_model": "small", "num_speculative_tokens": 3},
        ),
        ("M --speculative-config.method mtp --speculative-model [ngram]", {"speculation": True}),
        ("M --enable-prefix-caching False", {"enable_prefix_caching": False}),
        ('M --allowed-origins \'["a", "b"]\'', {"allowed_origins": ["a", "b"]}),
        ("--tokens-only M --lora-target-modules a b --tokenizer M", {}),
        (
            """M --hf-overrides '{"a": 1}' --hf-overrides.b_c.d x --rope-scaling '{"e": 2}'""",
            {"hf_overrides": {"a": 1, "b_c": {"d": "x"}, "rope_scaling": {"e": 2}}},
        ),
        (
            "M --default-chat-template-kwargs.enable_thinking=False",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("M --disable-log-requests", {"log_requests": False}),
        ("M --enable-log-requests --enable-log-outputs", {"log_request_text": True}),
        ("M --api-key -secret", {"api_key": ["-secret"]}),
        ("M --enable-auto-tool-choice --tool-call-parser hermes", {"tool_call_parser": "hermes"}),
    ],
)
def test_vllms_spellings_are_translated(line, expected):
    assert parse_settings(line) == {"name": "M", **expected}


def test_the_command_line_overrides_a_config_file(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_bytes(
        b"\xef\xbb\xbfmodel: M\r\nport: 1\r\nmax_num_seqs: 2\r\ntrust-remote-code: true\r\n"
        b"served-model-name: [a, b]\r\nenable-prefix-caching: false\r\nhf-overrides: {a: 1}\r\n"
        b"api-key: [0123]\r\nrevision: 3.10\r\n"
    )
    assert parse_settings(f"--config {path} --port 3") == {
        "model": "M",
        "port": 3,
        "max_num_seqs": 2,
        "served_model_name": ["a", "b"],
        "enable_prefix_caching": False,
        "hf_overrides": {"a": 1},
        "api_key": ["0123"],
        "revision": "3.10",
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("M --max-modl-len 1", "Did you mean --max-model-len?"),
        ("M --kv-cache-ration 1", "Did you mean --kv-cache-ratio?"),
        ("M --lora-modules a=b", "change the answers"),
        ("M --port", "needs a value"),
        ("M --enable-prefix-caching=yes", "true or false"),
        ("M --trust-remote-code N", "one model"),
        ("M --tokenizer N", "not supported"),
    ],
)
def test_a_bad_line_is_refused_with_its_reason(line, message):
    with pytest.raises(TreadleError, match=re.escape(message)):
        parse_settings(line)


def test_no_flag_of_treadles_is_listed_as_ignored_or_refused():
    treadle_flags = {name for option in SERVE.params for name in option.opts}
    assert not treadle_flags & (foreign.IGNORED | set(foreign.REFUSED))


def test_options_override_the_checkpoints_configs(tiny_copy):
    (tiny_copy / "generation_config.json").write_text(json.dumps({"temperature": 0.5, "top_k": 3}))
    for options, expected in [
        ({"override_generation_config": {"top_k": 9}}, {"temperature": 0.5, "top_k": 9}),
        ({"generation_config": "vllm"}, {}),
    ]:
        frontend = LLM(tiny_copy, hf_overrides={"max_position_embeddings": 99}, **options)._frontend
        assert (frontend.sampling_defaults, frontend.max_model_len) == (expected, 99)
