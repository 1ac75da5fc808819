"""Tests the hand-over of a prompt's KV blocks from a prefill instance to a decode instance."""

import json
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest
from helpers import PASSAGE, TORCH, assert_clean_error, children, run, wait_until
from safetensors.torch import load_file, save_file
from serving import Server, StepGate, launch, serve
from test_replicas import frozen
from test_vision import ask, data_url, folder, picture, saved  # noqa: F401 (a fixture)
from tiny_models import save_tiny

from treadle import LoadError
from treadle.kv_transfer.options import KVTransferOptions
from treadle.kv_transfer.peers import PeerConfig

BODY = {"prompt": PASSAGE, "max_tokens": 20, "seed": 1, "logprobs": 2, "min_tokens": 5, "n": 2}
NUM_TRANSFERABLE_TOKENS = (len(PASSAGE) - 1) // 16 * 16
HANG_SECONDS = 300  # no lease or transfer times out because the machine is slow
PREFILL, DECODE, BOTH = (
    {"kv_role": role, "kv_lease": HANG_SECONDS, "kv_timeout": HANG_SECONDS}
    for role in ("prefill", "decode", "both")
)
TIMEOUT_FLAGS = "--kv-lease", HANG_SECONDS, "--kv-timeout", HANG_SECONDS
FALLBACKS = "treadle:handover_fallbacks_total"


def run_prefill(server, body):
    """Prefill a request on a server, and return the body that a router would send to decode it."""
    params = {"do_remote_decode": True, "remote_host": None}
    reply = server.post(**body | {"max_tokens": 1, "kv_transfer_params": params})
    return body | {"kv_transfer_params": reply["kv_transfer_params"]}


def num_cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def with_transfer_params(body, **changes):
    """Return a copy of the body with these fields of its kv_transfer_params changed."""
    return body | {"kv_transfer_params": body["kv_transfer_params"] | changes}


@pytest.fixture(scope="module")
def expected(tiny):
    """Return the choices with which a single instance answers BODY."""
    with serve(tiny) as server:
        return server.choices(**BODY)


@pytest.fixture
def prefill(tiny):
    with serve(tiny, kv_options=PREFILL) as server:
        yield server


@pytest.fixture
def decode(tiny):
    """Yield a decode instance, and check afterwards that it has freed everything."""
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
def test_the_answer_equals_a_single_instances(tmp_path, family, options):
    model = save_tiny(tmp_path, family)
    # PyTorch's last bits depend on the batch, which a second choice joins at different steps.
    body = BODY | {"n": 1} if options is TORCH else BODY
    with (
        serve(model, kv_options=BOTH, **options) as first,
        serve(model, kv_options=DECODE, **options) as second,
    ):
        reply = second.post(**run_prefill(first, body))
        assert (
            len(PASSAGE) > num_cached_tokens(reply) >= len(PASSAGE) - options.get("block_size", 16)
        )
        assert reply["choices"] == first.choices(**body)
        wait_until(lambda: first.is_idle() and second.is_idle())


def test_an_image_is_handed_over_between_different_numbers_of_ranks(folder):  # noqa: F811
    def logprobs(reply):
        return [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]

    body = {"messages": ask(data_url(saved(picture(250, 200)))), "temperature": 0}
    body |= {"max_tokens": 8, "logprobs": True}
    with (
        serve(folder, kv_options=BOTH, tensor_parallel_size=6) as wide,
        serve(folder, kv_options=BOTH) as narrow,
    ):
        for salt, source, target in ("a", wide, narrow), ("b", narrow, wide):
            handed_over = target.post(**run_prefill(source, body | {"cache_salt": salt}))
            alone = narrow.post(**body)
            assert num_cached_tokens(handed_over) > 63
            assert logprobs(handed_over) == pytest.approx(logprobs(alone), abs=0.01)


def test_only_missing_blocks_are_sent_and_a_lease_serves_once(prefill, decode, expected):
    decode.post(prompt=PASSAGE[:100], max_tokens=1)
    body = run_prefill(prefill, BODY)
    reply = decode.post(**body)
    assert (reply["choices"], num_cached_tokens(reply)) == (expected, NUM_TRANSFERABLE_TOKENS)
    assert (
        decode.metrics()["treadle:handover_blocks_pulled_total"]
        == NUM_TRANSFERABLE_TOKENS // 16 - 6
    )
    assert prefill.is_idle()
    assert decode.choices(**body) == expected
    assert decode.metrics()[FALLBACKS] == 1


@pytest.mark.parametrize(
    ("params", "body", "reason"),
    [
        ({"remote_engine_id": "0" * 32}, {}, "for another prompt"),
        ({}, {"cache_salt": "mine"}, "for another prompt"),
        ({"remote_host": "::1%a..b"}, {}, "not among --kv-peers"),
        ({"remote_host": "localhost"}, {}, "not among --kv-peers"),
    ],
)
def test_a_wrong_secret_prompt_or_host_gets_no_blocks(
    prefill, decode, expected, caplog, params, body, reason
):
    reply = decode.post(**with_transfer_params(run_prefill(prefill, BODY), **params) | body)
    assert (reply["choices"], num_cached_tokens(reply)) == (expected, 0)
    assert reason in caplog.text


def test_a_request_cannot_make_a_server_connect_outside_its_peers(tiny, prefill, expected):
    with (
        serve(tiny, kv_options=DECODE | {"kv_peers": ["127.0.0.9"]}) as decode,
        socket.create_server(("127.0.0.1", 0)) as outsider,
    ):
        body = with_transfer_params(
            run_prefill(prefill, BODY), remote_port=outsider.getsockname()[1]
        )
        assert decode.choices(**body) == expected
        outsider.setblocking(False)
        with pytest.raises(BlockingIOError):
            outsider.accept()
    default = PeerConfig.from_options(KVTransferOptions(kv_role="decode"), 0, range(1), None)
    assert default.allows("127.0.0.2")
    assert not default.allows("192.0.2.1")
    assert not default.allows("0.0.0.0")


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({}, "weights"),
        ({"quantization": "int8"}, "weight format"),
        ({"block_size": 32}, "block size"),
    ],
)
def test_blocks_of_another_model_or_format_are_refused(
    tiny_copy, prefill, caplog, options, difference
):
    if not options:
        tensors = load_file(path := tiny_copy / "model.safetensors")
        tensors["model.layers.1.mlp.up_proj.weight"] *= 1.1
        save_file(tensors, path)
    with serve(tiny_copy, kv_options=DECODE, **options) as decode:
        assert num_cached_tokens(decode.post(**run_prefill(prefill, BODY))) == 0
    assert f"differ in {difference}'" in caplog.text


@contextmanager
def interrupted_transfer(body, interrupt):
    """Yield a body whose transfer goes through a proxy, which passes on only its first part.

    The proxy then calls `interrupt` with the decode instance's socket, and hangs up.
    """

    def proxy_one_transfer():
        address = "127.0.0.1", body["kv_transfer_params"]["remote_port"]
        with (
            listener.accept()[0] as decode_socket,
            socket.create_connection(address) as prefill_socket,
        ):
            prefill_socket.sendall(decode_socket.recv(4096))
            first_part = prefill_socket.recv(9000, socket.MSG_WAITALL)
            with suppress(OSError):
                decode_socket.sendall(first_part)
                interrupt(decode_socket)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=proxy_one_transfer, daemon=True)
        thread.start()
        yield with_transfer_params(body, remote_port=listener.getsockname()[1])
        thread.join(HANG_SECONDS)


def test_decode_computes_the_prompt_if_prefill_dies_during_or_before_a_transfer(
    tiny, decode, expected
):
    flags = "--port", 0, "--kv-role", "prefill", *TIMEOUT_FLAGS
    with launch("serve", tiny, *flags) as (process, prefill, _):
        first, second = run_prefill(prefill, BODY), run_prefill(prefill, BODY)
        with interrupted_transfer(first, lambda _: process.kill()) as body:
            assert decode.choices(**body) == expected
    assert decode.choices(**second) == expected
    assert decode.metrics()[FALLBACKS] == 2


def test_prefill_frees_the_blocks_if_decode_dies_during_a_transfer(tiny, prefill, expected):
    config = '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
    flags = "--port", 0, "--kv-transfer-config", config, *TIMEOUT_FLAGS
    with (
        launch("serve", tiny, *flags) as (process, decode, _),
        interrupted_transfer(run_prefill(prefill, BODY), lambda _: process.kill()) as body,
        pytest.raises(ConnectionError),
    ):
        decode.post(**body)
    wait_until(prefill.is_idle)
    assert prefill.choices(**BODY) == expected


@pytest.mark.parametrize("abandoned", [False, True])
def test_a_stalled_transfer_holds_up_no_other_request(prefill, decode, expected, abandoned):
    stalled, hang_up = threading.Event(), threading.Event()

    def stall(_):
        stalled.set()
        hang_up.wait(HANG_SECONDS)

    with interrupted_transfer(run_prefill(prefill, BODY), stall) as body:
        with decode.open_completion(**body) as connection:
            assert stalled.wait(HANG_SECONDS)
            assert decode.choices(**BODY) == expected
            assert not decode.metrics()[FALLBACKS]
            if not abandoned:
                hang_up.set()
                assert b"200 OK" in connection.recv(100)
        wait_until(lambda: not decode.metrics()["vllm:num_requests_waiting"])
        hang_up.set()
        wait_until(lambda: decode.metrics()[FALLBACKS] and decode.is_idle())


def test_a_stalled_transfer_times_out_and_the_prompt_is_computed(tiny, prefill, expected, caplog):
    """The proxy never goes on, so the transfer times out on a machine of any speed."""
    with (
        serve(tiny, kv_options=DECODE | {"kv_timeout": 2}) as decode,
        interrupted_transfer(
            run_prefill(prefill, BODY), lambda decode_socket: decode_socket.recv(1)
        ) as body,
    ):
        assert decode.choices(**body) == expected
        wait_until(lambda: decode.metrics()[FALLBACKS] and decode.is_idle())
    assert "timed out" in caplog.text


def test_a_request_that_is_abandoned_on_either_side_leaves_nothing(prefill, decode, expected):
    def abandon(server, body):
        """Disconnect from a request during its first step, and wait for the server to be idle."""
        with StepGate(server.engine.runner) as gate:
            with server.open_completion(**body):
                wait_until(lambda: gate.prompts)
            wait_until(server.num_unread_messages)
        wait_until(lambda: not server.engine.has_unfinished_requests and server.is_idle())

    abandon(prefill, BODY | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}})
    abandon(decode, run_prefill(prefill, BODY))
    assert decode.metrics()["treadle:handover_blocks_pulled_total"] == NUM_TRANSFERABLE_TOKENS // 16
    assert prefill.is_idle()
    assert decode.choices(**BODY) == expected


def test_a_lease_that_nobody_claims_expires(tiny):
    with serve(tiny, kv_options=PREFILL | {"kv_lease": 0.2}) as prefill:
        run_prefill(prefill, BODY)
        wait_until(prefill.is_idle)
        assert prefill.metrics()["treadle:handover_leases_expired_total"] == 1


def as_float32(content):
    """Return JSON content with its numbers rounded to float32, as logprobs are at first.

    The router reads them as doubles, and not always to the last digit.
    """
    return json.loads(json.dumps(content), parse_float=np.float32)


def test_vllm_router_gives_a_single_instances_answers(prefill, decode, expected):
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
        events = server.events(**BODY | {"prompt": PASSAGE[9:], "n": 1})
        return [event["choices"] for event in events]

    with subprocess.Popen([program, *flags.split()]) as process:
        try:
            wait_until(is_up)
            assert as_float32(router.choices(**BODY)) == as_float32(expected)
            assert as_float32(stream(router)) == as_float32(stream(prefill))
            chat = {"messages": [{"role": "user", "content": PASSAGE}], "seed": 1, "max_tokens": 9}
            assert router.choices(**chat) == prefill.choices(**chat)
        finally:
            process.kill()
    assert decode.metrics()["treadle:handover_blocks_pulled_total"] > 3 * (
        NUM_TRANSFERABLE_TOKENS // 16 - 1
    )
    assert not decode.metrics()[FALLBACKS]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Return the path of a rank table with four prefill and two decode devices on loopback."""
    path = tmp_path_factory.mktemp("table") / "ranktable.json"
    devices = ",".join(f"127.0.1.{10 + n}" for n in range(6))
    counts = "--prefill-device-cnt", 4, "--decode-device-cnt", 2
    assert not run("ranktable", f"127.0.0.1={devices}", *counts, "--output", path).returncode
    return path


def test_ranktable_writes_ascends_format_and_never_overwrites(table):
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
    ("visible", "role", "last_octets"),
    [("3,2", "prefill", [13, 12]), (" 2, 3", "both", [12, 13]), ("", "prefill", [10, 11])],
)
def test_a_replica_takes_its_physical_devices_entry(table, monkeypatch, visible, role, last_octets):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    kv_options = KVTransferOptions(kv_role=role, rank_table=str(table))
    hosts = [PeerConfig.from_options(kv_options, n, range(n, n + 1), "npu").host for n in (0, 1)]
    assert hosts == [f"127.0.1.{octet}" for octet in last_octets]


def test_a_device_that_the_table_lacks_is_refused(table, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,2")
    kv_options = KVTransferOptions(kv_role="decode", rank_table=str(table))
    with pytest.raises(LoadError, match=r"Device 2 of this machine is not in the .* has: 4, 5"):
        PeerConfig.from_options(kv_options, 0, range(2), None)
    with pytest.raises(LoadError, match="need 3 devices"):
        PeerConfig.from_options(kv_options, 1, range(2, 3), None)


def test_four_replicas_announce_their_own_addresses(tiny, table, monkeypatch, expected):
    launched = []
    with ExitStack() as stack:
        for role, visible in ("prefill", "2,3"), ("decode", "4,5"):
            monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
            flags = "--port", 0, "-dp", 2, "--kv-role", role, "--rank-table", table, *TIMEOUT_FLAGS
            launched.append(stack.enter_context(launch("serve", tiny, *flags)))
        (prefill_process, prefill, prefill_log), (_, decode, decode_log) = launched
        # While a request waits in the first replica, the next prompt goes to the second.
        with ThreadPoolExecutor(1) as executor:
            with frozen(children(prefill_process.pid)[0]):
                waiting = executor.submit(prefill.post, prompt="Hi", max_tokens=1)
                wait_until(lambda: prefill.metrics()["vllm:num_requests_waiting"])
                bodies = [run_prefill(prefill, BODY | {"cache_salt": "a"})]
            waiting.result()
        bodies.append(run_prefill(prefill, BODY))
        hosts = [body["kv_transfer_params"]["remote_host"] for body in bodies]
        assert hosts == ["127.0.1.13", "127.0.1.12"]
        for body in bodies:
            reply = decode.post(**body)
            assert (reply["choices"], num_cached_tokens(reply)) == (
                expected,
                NUM_TRANSFERABLE_TOKENS,
            )
        wait_until(lambda: prefill.is_idle() and decode.is_idle())
    assert all(f"Device {n} is 127.0.1.1{n}" in prefill_log + decode_log for n in (2, 3, 4, 5))
