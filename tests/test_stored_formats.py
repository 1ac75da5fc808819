"""Checks today's code against files and hand-over messages that release 0.1.0 wrote."""

import json
import shutil
import socket
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from serving import serve
from test_public_surface import MODEL, RELEASED, json_facts, parse, read_json

from treadle import LLM, LoadError, SamplingParams
from treadle.cli import app

PROMPT = "a foot works the lever"  # one KV block of 16 tokens, and six more
BODY = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}
SECRET = "0123456789abcdef" * 2
# The release had only float32 arithmetic, whose KV cache has a layout of its own.
OPTIONS = {"arithmetic": "float32", "threads": 1, "num_gpu_blocks_override": 16}
# Instruction sets differ by about 1e-5, which can tip a float16 in the cache by 2**-10 of its size.
TOLERANCE = 0.005


def logprobs(model):
    [output] = LLM(model, **OPTIONS).generate(PROMPT, SamplingParams(prompt_logprobs=0))
    rows = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return [row[token].logprob for token, row in rows]


def num_cached_tokens(reply):
    """Return how many tokens were cached, having checked that the answer is the released one."""
    [choice], expected = reply["choices"], read_json("answers.json")["completion"]
    assert choice["logprobs"]["tokens"] == [expected["token"]]
    [logprob] = choice["logprobs"]["token_logprobs"]
    assert logprob == pytest.approx(expected["logprob"], abs=TOLERANCE)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_same_keys_and_types(current, released):
    assert set(json_facts("", released)) - set(json_facts("", current)) == set()


@pytest.fixture(scope="module")
def server():
    with serve(MODEL, kv_options={"kv_role": "prefill"}, **OPTIONS) as server:
        yield server


@pytest.mark.parametrize("name", ["fp8-block", "fp8-static"])
def test_a_converted_checkpoint_gives_the_released_logprobs(name):
    expected = read_json("answers.json")[name]
    assert logprobs(RELEASED / name) == pytest.approx(expected, abs=TOLERANCE)


def tensor_layout(folder):
    layout = {}
    for path in folder.glob("*.safetensors"):
        data = path.read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        for name, entry in header.items():
            layout[path.name, name] = entry.get("dtype"), entry.get("shape")
    return layout


@pytest.mark.parametrize("name", ["fp8-block", "fp8-static"])
def test_convert_writes_the_released_layout(tmp_path, monkeypatch, name):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # pytest keeps its own handlers
    (text := tmp_path / "text").write_text(PROMPT)
    flags = ["--calibration", str(text)] if name == "fp8-static" else []
    app(["convert", str(MODEL), str(output := tmp_path / "output"), *flags], standalone_mode=False)
    assert tensor_layout(output) == tensor_layout(RELEASED / name)
    assert json.loads((output / "config.json").read_text()) == read_json(f"{name}/config.json")
    assert all((output / path.name).exists() for path in (RELEASED / name).iterdir())


def test_bench_writes_the_released_keys(server, tmp_path):
    line = f"bench {server.port} --concurrency 1 --input-len 2 --output-len 8 --rounds 1 --json"
    app([*line.split(), str(tmp_path / "bench.json")], standalone_mode=False)
    report = json.loads((tmp_path / "bench.json").read_text())
    for result in report["results"]:  # these are null if an answer arrives in one piece
        for key in "between_tokens_ms_median", "between_tokens_ms_p99":
            result[key] = result[key] or 0.0
    assert report["version"] == 1
    assert_same_keys_and_types(report, read_json("bench.json"))


def test_gsm8k_appends_to_released_results_and_writes_the_released_keys(server, tmp_path):
    results, answers = tmp_path / "results", tmp_path / "answers"
    shutil.copy(RELEASED / "gsm8k_result.jsonl", results)
    line = f"eval gsm8k --port {server.port} --num-shots 0 --max-tokens 4".split()
    line += ["--data-path", str(RELEASED / "gsm8k_questions.jsonl")]
    app([*line, f"--result-file={results}", f"--answers-file={answers}"], standalone_mode=False)
    old, new = map(json.loads, results.read_text().splitlines())
    assert_same_keys_and_types(new, old)
    assert (new["task"], new["backend"]) == (old["task"], old["backend"])
    assert_same_keys_and_types(json.loads(answers.read_text()), read_json("gsm8k_answers.jsonl"))


def test_ranktable_writes_the_released_table(tmp_path):
    line = "ranktable 127.0.0.1=127.0.0.1,127.0.0.1 --prefill-device-cnt 1 --decode-device-cnt 1"
    app([*line.split(), "--output", str(tmp_path / "table")], standalone_mode=False)
    assert json.loads((tmp_path / "table").read_text()) == read_json("ranktable.json")


@pytest.mark.parametrize(
    "variable",
    [
        "ASCEND_RT_VISIBLE_DEVICES",
        "CUDA_VISIBLE_DEVICES",
        "HABANA_VISIBLE_MODULES",
        "ZE_AFFINITY_MASK",
    ],
)
def test_a_released_rank_table_is_searched_for_the_visible_device(monkeypatch, variable):
    monkeypatch.setattr("os.environ", {variable: "1"})
    cluster = {"rank_table": str(RELEASED / "ranktable.json")}
    with serve(MODEL, kv_options=cluster | {"kv_role": "decode"}, **OPTIONS) as server:
        assert num_cached_tokens(server.post(**BODY)) == 0
    with (
        pytest.raises(LoadError, match=r"Device 1 .* prefill"),
        serve(MODEL, kv_options=cluster | {"kv_role": "prefill"}, **OPTIONS),
    ):
        pass


def test_a_config_file_gives_the_released_settings():
    settings = parse(["--config", str(RELEASED / "serve.yaml")])
    assert settings == parse([]) | read_json("serve_settings.json")


def kv_file(name, block):
    return struct.pack("<8sII", b"TREADLKV", 1, zlib.crc32(name.encode() + block)) + block


def test_a_released_kv_file_is_never_misread_and_its_layout_still_parses(tmp_path):
    def answer():
        with serve(MODEL, kv_options={"prompt_cache_dir": str(tmp_path)}, **OPTIONS) as server:
            return num_cached_tokens(server.post(**BODY))

    [released] = RELEASED.glob("*.kv")
    block = released.read_bytes()[16:]
    assert released.read_bytes() == kv_file(released.name, block)

    assert answer() == 0
    [current] = tmp_path.iterdir()
    assert current.read_bytes() == kv_file(current.name, current.read_bytes()[16:])
    # A file's name depends on the build, so only the release itself may use its file as it is.
    current.unlink()
    for name in released.name, current.name:
        shutil.copy(released, tmp_path / name)
        assert answer() == (16 if current.name == released.name else 0)
    current.write_bytes(kv_file(current.name, block))
    assert answer() == 16


def frame(name):
    return (RELEASED / "handover" / f"{name}.bin").read_bytes()


def pull(model, reply, **options):
    """Play a prefill instance that sends `reply`. Return the claim it got, and the completion."""
    with (
        serve(
            model, kv_options={"kv_role": "decode", "kv_timeout": 60}, **OPTIONS | options
        ) as server,
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor(1) as executor,
    ):
        listener.settimeout(60)
        params = read_json("handover/kv_transfer_params.json")
        params["remote_port"] = listener.getsockname()[1]
        completion = executor.submit(server.post, **BODY, kv_transfer_params=params)
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            length = stream.read(8)
            claim = length + stream.read(int.from_bytes(length, "little"))
            connection.sendall(reply)
        return claim, completion.result()


def exchange(port, claim):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(claim)
        with connection.makefile("rb") as stream:
            return stream.read()


def test_a_decode_instance_pulls_from_a_released_prefill_instance():
    claim, completion = pull(MODEL, frame("granted") + frame("blocks"))
    assert claim == frame("claim")
    assert num_cached_tokens(completion) == 16


def test_an_int16_instance_computes_what_a_released_instance_offers(caplog):
    _, completion = pull(MODEL, frame("granted") + frame("blocks"), arithmetic="int16")
    assert num_cached_tokens(completion) == 0
    assert "Computing a prompt in place of" in caplog.text


def test_a_decode_instance_understands_a_released_refusal(caplog):
    _, completion = pull(MODEL, frame("failure"))
    assert num_cached_tokens(completion) == 0
    assert "the ticket is spent, expired, or for another prompt" in caplog.text


def test_a_prefill_instance_serves_a_released_decode_instance(server):
    params = server.post(**BODY, kv_transfer_params={"do_remote_decode": True})[
        "kv_transfer_params"
    ]
    released = read_json("handover/kv_transfer_params.json")
    assert_same_keys_and_types(params, released)
    port, secret = params["remote_port"], params["remote_engine_id"]
    assert params | released | {"remote_port": port, "remote_engine_id": secret} == params

    claim = frame("claim").replace(SECRET.encode(), secret.encode())
    reply, size = exchange(port, claim), len(frame("granted"))
    assert reply[:size] == frame("granted")
    blocks, expected = (np.frombuffer(data, "<f2") for data in (reply[size:], frame("blocks")))
    np.testing.assert_allclose(blocks, expected, atol=TOLERANCE, rtol=TOLERANCE)
    assert exchange(port, claim) == frame("failure")


FINGERPRINTS = read_json("handover/fingerprints.json")


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_the_fingerprint_is_the_released_one(tmp_path, name):
    """Instances whose fingerprints differ refuse each other's blocks. A fingerprint depends on the
    order in which a family declares its weights, and on the names of weight and cache formats.
    The families' dummy weights also depend on the numbers that NumPy draws from a seed."""
    case, model = FINGERPRINTS[name], shutil.copytree(MODEL, tmp_path / "model")
    if "config" in case:
        (model / "config.json").write_text(json.dumps(case["config"]))
    options = case["options"] | ({"arithmetic": "auto"} if name == "torch" else {})
    claim, _ = pull(model, frame("failure"), **options)
    assert msgspec.msgpack.decode(claim[8:])[3] == case["fingerprint"]
