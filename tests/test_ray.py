"""Tests ranks on a Ray cluster of two nodes, each in a network namespace of its own."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import PASSAGE, TREADLE, is_running, wait_until
from serving import serve

pytestmark = pytest.mark.slow

HANG_SECONDS = 600
HEAD, WORKER = "192.0.2.1", "192.0.2.2"
RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ADDRESS": f"{HEAD}:6379",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
BODY = {"prompt": PASSAGE, "seed": 1, "logprobs": 2, "ignore_eos": True}
POST_SCRIPT = """
import sys, urllib.request as web
reply = web.build_opener(web.ProxyHandler({})).open(sys.argv[1], sys.argv[2].encode(), 600)
print(reply.read().decode())
"""


def ip(line):
    """Run iproute2's `ip` with these arguments, and return its output."""
    return subprocess.run(["ip", *line.split()], capture_output=True, text=True, check=True).stdout


def start_on(node, *command, **streams):
    """Start a command inside a node's network namespace, and return its process."""
    command = ["ip", "netns", "exec", node, *map(str, command)]
    return subprocess.Popen(command, env=os.environ | RAY_ENVIRONMENT, text=True, **streams)


def delete_namespace(name):
    """Kill the processes that the test has started in a namespace, and delete it."""
    for pid in ip(f"netns pids {name}").split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    ip(f"netns delete {name}")


def command_line(pid):
    """Return a process's command line, or an empty string if it has ended."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text()
    return ""


@pytest.fixture
def nodes():
    """Yield the names of two network namespaces joined by a link, with a Ray node in each."""
    if not (find_spec("ray") and shutil.which("ip")):
        pytest.skip("needs ray and iproute2")
    names = [f"treadle-{os.getpid()}-{role}" for role in ("head", "worker")]
    with ExitStack() as cleanup:
        folder = tempfile.mkdtemp()  # a short path, for Ray's sockets
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            for name in names:
                ip(f"netns add {name}")
                cleanup.callback(delete_namespace, name)
            ip(f"link add wire netns {names[0]} type veth peer wire netns {names[1]}")
            for name, address in zip(names, (HEAD, WORKER), strict=True):
                ip(f"-netns {name} address add {address}/24 dev wire")
                ip(f"-netns {name} link set wire up")
                ip(f"-netns {name} link set lo up")
                ip(f"netns exec {name} true")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot set up network namespaces: {error.stderr.strip()}")
        role_flags = (
            f"--head --include-dashboard=false --temp-dir={folder}",
            f"--address={HEAD}:6379",
        )
        for name, address, role in zip(names, (HEAD, WORKER), role_flags, strict=True):
            flags = f"""{role} --num-cpus=1 --node-ip-address={address}
                --object-store-memory=80000000 --disable-usage-stats"""
            ray_start = start_on(name, f"{sys.prefix}/bin/ray", "start", *flags.split())
            assert ray_start.wait(HANG_SECONDS) == 0
        yield names


def test_two_nodes_serve_one_model_as_one_machine_would(tiny, nodes):
    head, worker = nodes

    def post(**body):
        """Request a completion from inside the head's namespace, and return the raw reply."""
        url = "http://127.0.0.1:8000/v1/completions"
        command = sys.executable, "-c", POST_SCRIPT, url, json.dumps(body)
        return start_on(head, *command, stdout=subprocess.PIPE).communicate()[0]

    flags = "--host 127.0.0.1 --tensor-parallel-size 2 --distributed-executor-backend ray"
    server = start_on(head, *TREADLE, "serve", tiny, *flags.split(), stderr=subprocess.PIPE)
    log = ""
    while "Serving" not in log:
        line = server.stderr.readline()
        assert line, log
        log += line
    assert f"Ranks on {HEAD}, {WORKER}" in log
    with serve(tiny, tensor_parallel_size=2) as local:
        assert json.loads(post(**BODY))["choices"] == local.choices(**BODY)

    pids = ip(f"netns pids {worker}").split()
    [rank_pid] = [pid for pid in pids if "_connect_and_run_worker" in command_line(pid)]
    ip(f"-netns {worker} link set wire down")  # as when a machine loses its power
    assert "Rank 1 has stopped" in post(**BODY, stream=True)
    wait_until(lambda: not is_running(rank_pid))
    server.terminate()
    assert server.wait(HANG_SECONDS) == 0
