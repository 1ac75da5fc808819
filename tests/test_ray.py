"""A Ray cluster of two nodes, each in a network namespace of its own."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import PASSAGE, TREADLE, is_running, wait_until
from serving import serve

pytestmark = pytest.mark.slow

HEAD, WORKER = "192.0.2.1", "192.0.2.2"
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ADDRESS": f"{HEAD}:6379",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
BODY = {"prompt": PASSAGE, "seed": 1, "logprobs": 2, "ignore_eos": True}
POST = """
import sys, urllib.request as web
reply = web.build_opener(web.ProxyHandler({})).open(sys.argv[1], sys.argv[2].encode(), 60)
print(reply.read().decode())
"""


def ip(line):
    return subprocess.run(["ip", *line.split()], capture_output=True, text=True, check=True).stdout


def start(node, *command, **streams):
    command = ["ip", "netns", "exec", node, *map(str, command)]
    return subprocess.Popen(command, env=os.environ | SETTINGS, text=True, **streams)


@pytest.fixture
def nodes():
    if not (find_spec("ray") and shutil.which("ip")):
        pytest.skip("needs ray and iproute2")
    names = [f"treadle-{os.getpid()}-{own}" for own in "ab"]
    try:
        ip(f"netns add {names[0]}")
    except subprocess.CalledProcessError:
        pytest.skip("may not make network namespaces")
    folder = tempfile.mkdtemp()  # short, for Ray's sockets
    try:
        ip(f"netns add {names[1]}")
        ip(f"link add wire netns {names[0]} type veth peer wire netns {names[1]}")
        for name, address in zip(names, (HEAD, WORKER), strict=True):
            for line in f"address add {address}/24 dev wire", "link set wire up", "link set lo up":
                ip(f"-netns {name} {line}")
            role = f"--head --include-dashboard=false --temp-dir={folder}"
            flags = f"""{role if address == HEAD else f"--address={HEAD}:6379"} --num-cpus=1
                --node-ip-address={address} --object-store-memory=80000000 --disable-usage-stats"""
            assert not start(name, f"{sys.prefix}/bin/ray", "start", *flags.split()).wait(120)
        yield names
    finally:
        for name in names:
            with suppress(subprocess.CalledProcessError):
                for pid in ip(f"netns pids {name}").split():
                    with suppress(ProcessLookupError):
                        os.kill(int(pid), signal.SIGKILL)
                ip(f"netns delete {name}")
        shutil.rmtree(folder, ignore_errors=True)


def test_two_nodes_serve_one_model_as_one_machine_would(tiny, nodes):
    def post(**body):
        url = "http://127.0.0.1:8000/v1/completions"
        client = start(nodes[0], sys.executable, "-c", POST, url, json.dumps(body), stdout=-1)
        return client.communicate()[0]

    flags = "--tensor-parallel-size", 2, "--distributed-executor-backend", "ray"
    server, log = start(nodes[0], *TREADLE, "serve", tiny, *flags, stderr=subprocess.PIPE), ""
    while "Serving" not in log:
        log += (line := server.stderr.readline())
        assert line, log
    assert f"Ranks on {HEAD}, {WORKER}" in log
    with serve(tiny, tensor_parallel_size=2) as local:
        assert json.loads(post(**BODY))["choices"] == local.choices(**BODY)

    pids = ip(f"netns pids {nodes[1]}").split()
    [rank] = [pid for pid in pids if "_call_back" in Path(f"/proc/{pid}/cmdline").read_text()]
    ip(f"-netns {nodes[1]} link set wire down")  # as when a machine loses its power
    assert "Rank 1 has stopped" in post(**BODY, stream=True)
    wait_until(lambda: not is_running(rank))
    server.terminate()
    assert server.wait(60) == 0
