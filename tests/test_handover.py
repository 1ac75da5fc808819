"""Prompts that one instance reads, and another answers."""

import json
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest
from helpers import PASSAGE, TORCH, assert_clean_error, run, wait_until
from safetensors.torch import load_file, save_file
from serving import Server, StepGate, launch, serve
from test_vision import ask, data_url, folder, picture, saved  # noqa: F401 (a fixture)
from tiny_models import save_tiny

from treadle import LoadError
from treadle.kv_transfer.options import KVTransferOptions
from treadle.kv_transfer.peers import Peers

BODY = {"prompt": PASSAGE, "max_tokens": 20, "seed": 1, "logprobs": 2, "min_tokens": 5, "n": 2}
PORTABLE = (len(PASSAGE) - 1) // 16 * 16
PREFILL, DECODE = {"kv_role": "prefill"}, {"kv_role": "decode", "kv_timeout": 60}
FALLBACKS = "treadle:handover_fallbacks_total"


def prefilled(server, body):
    """The body that a proxy would send on."""
    asked = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True, "remote_host": None}}
    return body | {"kv_transfer_params": server.post(**body | asked)["kv_transfer_params"]}


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def with_ticket(body, **changes):
    return body | {"kv_transfer_params": body["kv_transfer_params"] | changes}


@pytest.fixture(scope="module")
def expected(tiny):
    with serve(tiny) as server:
        return server.choices(**BODY)


@pytest.fixture
def prefill(tiny):
    with serve(tiny, kv_options=PREFILL) as server:
        yield server


@pytest.fixture
def decode(tiny):
    with serve(tiny, kv_options=DECODE) as server:
        yield server
        wait_until(server.is_idle)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"block_size": 32, "kv_cache_dtype": "int8", "enable_prefix_caching": False}),
        ("deepseek_v3", {}),
        ("qwen3", TORCH),
        ("granitemoe", {"tensor_parallel_size": 2}),
    ],
)
def test_the_answer_is_a_single_instances(tmp_path, family, options):
    model = save_tiny(tmp_path, family)
    with (
        serve(model, kv_options={"kv_role": "both"}, **options) as first,
        serve(model, kv_options=DECODE, **options) as second,
    ):
        reply = second.post(**prefilled(first, BODY))
        assert len(PASSAGE) > cached(reply) >= len(PASSAGE) - options.get("block_size", 16)
        assert reply["choices"] == first.choices(**BODY)
        wait_until(lambda: first.is_idle() and second.is_idle())


def test_with_an_image_and_other_ranks_on_each_side(folder):  # noqa: F811
    body = {"messages": ask(data_url(saved(picture(250, 200)))), "temperature": 0}
    body |= {"max_tokens": 8, "logprobs": True}
    with (
        serve(folder, kv_options={"kv_role": "both"}, tensor_parallel_size=6) as wide,
        serve(folder, kv_options={"kv_role": "both"}) as narrow,
    ):
        for salt, source, target in ("a", wide, narrow), ("b", narrow, wide):
            replies = (
                target.post(**prefilled(source, body | {"cache_salt": salt})),
                narrow.post(**body),
            )
            assert cached(replies[0]) > 63
            pulled, alone = (own["choices"][0]["logprobs"]["content"] for own in replies)
            assert [own["logprob"] for own in pulled] == pytest.approx(
                [own["logprob"] for own in alone], abs=0.01
            )


def test_only_the_lacking_blocks_travel_and_a_ticket_serves_once(prefill, decode, expected):
    decode.post(prompt=PASSAGE[:100], max_tokens=1)
    body = prefilled(prefill, BODY)
    reply = decode.post(**body)
    assert (reply["choices"], cached(reply)) == (expected, PORTABLE)
    assert decode.metrics()["treadle:handover_blocks_pulled_total"] == PORTABLE // 16 - 6
    assert prefill.is_idle()
    assert decode.choices(**body) == expected
    assert decode.metrics()[FALLBACKS] == 1


@pytest.mark.parametrize(
    ("ticket", "body", "reason"),
    [
        ({"remote_engine_id": "0" * 32}, {}, "for another prompt"),
        ({}, {"cache_salt": "mine"}, "for another prompt"),
        ({"remote_host": "::1%a..b"}, {}, "not among --kv-peers"),
        ({"remote_host": "localhost"}, {}, "not among --kv-peers"),
    ],
)
def test_a_ticket_opens_only_its_own_prompt(
    prefill, decode, expected, caplog, ticket, body, reason
):
    reply = decode.post(**with_ticket(prefilled(prefill, BODY), **ticket) | body)
    assert (reply["choices"], cached(reply)) == (expected, 0)
    assert reason in caplog.text


def test_a_body_cannot_make_a_server_call_a_stranger(tiny, prefill, expected):
    with (
        serve(tiny, kv_options=DECODE | {"kv_peers": ["127.0.0.9"]}) as decode,
        socket.create_server(("127.0.0.1", 0)) as stranger,
    ):
        body = with_ticket(prefilled(prefill, BODY), remote_port=stranger.getsockname()[1])
        assert decode.choices(**body) == expected
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()
    default = Peers.of(KVTransferOptions(kv_role="decode"), 0, range(1), None)
    assert [default.allows(own) for own in ("127.0.0.2", "192.0.2.1", "0.0.0.0")] == [1, 0, 0]


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({}, "weights"),
        ({"quantization": "int8"}, "weight format"),
        ({"block_size": 32}, "block size"),
    ],
)
def test_another_model_is_noticed(tiny_copy, prefill, caplog, options, difference):
    if not options:
        tensors = load_file(path := tiny_copy / "model.safetensors")
        tensors["model.layers.1.mlp.up_proj.weight"] *= 1.1
        save_file(tensors, path)
    with serve(tiny_copy, kv_options=DECODE, **options) as decode:
        assert cached(decode.post(**prefilled(prefill, BODY))) == 0
    assert f"differ in {difference}'" in caplog.text


@contextmanager
def relay(body, then):
    """Passes on the first part of a transfer, and calls `then` with its two sockets."""

    def serve_one():
        address = "127.0.0.1", body["kv_transfer_params"]["remote_port"]
        with listener.accept()[0] as down, socket.create_connection(address) as up:
            up.sendall(down.recv(4096))
            down.sendall(up.recv(9000, socket.MSG_WAITALL))
            with suppress(OSError):
                then(up, down)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve_one, daemon=True)).start()
        yield with_ticket(body, remote_port=listener.getsockname()[1])
        thread.join(60)


def test_a_prefill_side_that_is_killed_in_mid_transfer_and_then_is_gone(tiny, decode, expected):
    with launch("serve", tiny, "--port", 0, "--kv-role", "prefill") as (process, prefill, _):
        first, second = prefilled(prefill, BODY), prefilled(prefill, BODY)
        with relay(first, lambda *_: process.kill()) as body:
            assert decode.choices(**body) == expected
    assert decode.choices(**second) == expected
    assert decode.metrics()[FALLBACKS] == 2


def test_a_decode_side_that_is_killed_in_mid_transfer(tiny, prefill, expected):
    config = '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
    with (
        launch("serve", tiny, "--port", 0, "--kv-transfer-config", config) as (process, decode, _),
        relay(prefilled(prefill, BODY), lambda *_: process.kill()) as body,
        pytest.raises(ConnectionError),
    ):
        decode.post(**body)
    wait_until(prefill.is_idle)
    assert prefill.choices(**BODY) == expected


@pytest.mark.parametrize("abandoned", [False, True])
def test_a_slow_prefill_side_holds_up_no_other_request(tiny, prefill, expected, abandoned):
    stalled = threading.Event()
    with (
        serve(tiny, kv_options=DECODE | {"kv_timeout": 2}) as decode,
        relay(prefilled(prefill, BODY), lambda _, down: (stalled.set(), down.recv(1))) as body,
    ):
        with decode.open_completion(**body) as connection:
            assert stalled.wait(60)
            assert decode.choices(**BODY) == expected
            if not abandoned:
                assert b"200 OK" in connection.recv(100)
        wait_until(lambda: decode.metrics()[FALLBACKS] and decode.is_idle())


def test_a_request_that_is_abandoned_on_either_side_leaves_nothing(prefill, decode, expected):
    def abandon(server, body):
        with StepGate(server.engine.runner) as gate:
            with server.open_completion(**body):
                wait_until(lambda: gate.prompts)
            wait_until(server.num_unread_messages)
        wait_until(lambda: not server.engine.has_unfinished_requests and server.is_idle())

    abandon(prefill, BODY | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}})
    abandon(decode, prefilled(prefill, BODY))
    assert decode.metrics()["treadle:handover_blocks_pulled_total"] == PORTABLE // 16
    assert prefill.is_idle()
    assert decode.choices(**BODY) == expected


def test_blocks_that_nobody_fetches_are_dropped(tiny):
    with serve(tiny, kv_options=PREFILL | {"kv_lease": 0.2}) as prefill:
        prefilled(prefill, BODY)
        wait_until(prefill.is_idle)
        assert prefill.metrics()["treadle:handover_leases_expired_total"] == 1


def as_float32(content):
    """Logprobs are float32. The router reads them as doubles, and not always to the last digit."""
    return json.loads(json.dumps(content), parse_float=np.float32)


def test_through_vllm_router(prefill, decode, expected):
    program = shutil.which("vllm-router", path=f"{sys.prefix}/bin")
    if not program:
        pytest.skip("vllm-router is not installed")
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, metrics_port = a.getsockname()[1], b.getsockname()[1]
    flags = f"""--vllm-pd-disaggregation --prefill {prefill.url} --decode {decode.url}
        --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}
        --worker-startup-check-interval 1 --log-level error"""
    router = Server(None, None, port)

    def is_up():
        with suppress(OSError):
            return router.fetch("/health")[0] == 200

    def stream(server):
        return [own["choices"] for own in server.events(**BODY | {"prompt": PASSAGE[9:], "n": 1})]

    with subprocess.Popen([program, *flags.split()]) as process:
        try:
            wait_until(is_up)
            assert as_float32(router.choices(**BODY)) == as_float32(expected)
            assert as_float32(stream(router)) == as_float32(stream(prefill))
            chat = {"messages": [{"role": "user", "content": PASSAGE}], "seed": 1, "max_tokens": 9}
            assert router.choices(**chat) == prefill.choices(**chat)
        finally:
            process.kill()
    assert decode.metrics()["treadle:handover_blocks_pulled_total"] > 3 * (PORTABLE // 16 - 1)
    assert not decode.metrics()[FALLBACKS]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "ranktable.json"
    devices = ",".join(f"127.0.1.{10 + n}" for n in range(6))
    counts = "--prefill-device-cnt", 4, "--decode-device-cnt", 2
    assert not run("ranktable", f"127.0.0.1={devices}", *counts, "--output", path).returncode
    return path


def test_the_table_is_in_ascends_form(table):
    written = json.loads(table.read_text())
    last = {
        "server_id": "127.0.0.1",
        "device_id": "5",
        "device_ip": "127.0.1.15",
        "cluster_id": "6",
    }
    assert (written["decode_device_list"][1], written["server_count"]) == (last, "1")
    counts = "--prefill-device-cnt", 1, "--decode-device-cnt", 0
    assert_clean_error(run("ranktable", "::1=::1", *counts, "--output", table), "File exists")


@pytest.mark.parametrize(
    ("visible", "role", "ends"),
    [("3,2", "prefill", [13, 12]), (" 2, 3", "both", [12, 13]), ("", "prefill", [10, 11])],
)
def test_a_worker_takes_its_physical_devices_entry(table, monkeypatch, visible, role, ends):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    kv_options = KVTransferOptions(kv_role=role, rank_table=str(table))
    assert [Peers.of(kv_options, n, range(n, n + 1), "npu").host for n in (0, 1)] == [
        f"127.0.1.{n}" for n in ends
    ]


def test_a_device_that_the_table_lacks(table, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,2")
    kv_options = KVTransferOptions(kv_role="decode", rank_table=str(table))
    with pytest.raises(LoadError, match=r"Device 2 of this machine is not in the .* has: 4, 5"):
        Peers.of(kv_options, 0, range(2), None)
    with pytest.raises(LoadError, match="need 3 devices"):
        Peers.of(kv_options, 1, range(2, 3), None)


def test_four_replicas_announce_their_own_addresses(tiny, table, monkeypatch, expected):
    servers, logs = [], ""
    with ExitStack() as stack:
        for role, visible in ("prefill", "2,3"), ("decode", "4,5"):
            monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
            flags = "--port", 0, "-dp", 2, "--kv-role", role, "--rank-table", table
            _, server, log = stack.enter_context(launch("serve", tiny, *flags))
            servers, logs = [*servers, server], logs + log
        prefill, decode = servers
        with prefill.open_completion(prompt="Hi", max_tokens=2000, ignore_eos=True, n=8):
            wait_until(lambda: prefill.metrics()["vllm:num_requests_running"])
            bodies = [prefilled(prefill, BODY | {"cache_salt": "a"})]
        wait_until(lambda: not prefill.metrics()["vllm:num_requests_running"])
        bodies.append(prefilled(prefill, BODY))
        hosts = [body["kv_transfer_params"]["remote_host"] for body in bodies]
        assert hosts == ["127.0.1.13", "127.0.1.12"]
        replies = [decode.post(**body) for body in bodies]
        assert [(own["choices"], cached(own)) for own in replies] == [(expected, PORTABLE)] * 2
        wait_until(lambda: prefill.is_idle() and decode.is_idle())
    assert all(f"Device {n} is 127.0.1.1{n}" in logs for n in (2, 3, 4, 5))
