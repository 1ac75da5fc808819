"""Checks what a download from a hub on loopback writes to the log."""

import json
import os
import re
import subprocess
import sys
import threading
from itertools import islice
from types import SimpleNamespace

from mock_hub import MockHub, MockHubHandler
from test_loading import read_files

from treadle import progress

SERVE = (
    "from treadle.checkpoint import download; download.REPORT_SECONDS = 0.01; "
    "import huggingface_hub.constants as hub; hub.DOWNLOAD_CHUNK_SIZE = 1000; "
    "from treadle.cli import main; main()"
)


def test_the_time_left_follows_from_the_bytes_that_have_arrived(monkeypatch, caplog):
    caplog.set_level("INFO", "treadle")
    monkeypatch.setattr(progress, "time", clock := SimpleNamespace(monotonic=lambda: 0))
    transfer = progress.TransferLog("Fetching", 10**10)
    clock.monotonic = lambda: 20
    transfer.report(0)
    transfer.report(10**9, num_resumed_bytes=3 * 10**9)
    assert caplog.messages == [
        "Fetching: 0 bytes of 10.0 GB",
        "Fetching: 4.0 GB of 10.0 GB, 0:02:00 left",
    ]


def test_a_download_logs_its_progress_and_sigterm_does_not_wait_for_it(tiny, tmp_path):
    files, test_is_over = read_files(tiny), threading.Event()
    weights = files["model.safetensors"]

    class StallingHandler(MockHubHandler):
        def end_headers(self):
            super().end_headers()
            if self.command == "GET" and self.path.endswith("model.safetensors"):
                self.wfile.write(weights[:5000])
                test_is_over.wait()
                self.command = "HEAD"  # so that no more is sent

    with MockHub(tmp_path) as hub:
        hub.RequestHandlerClass = StallingHandler
        hub.push(files)
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DOWNLOAD_TIMEOUT": "300",
            "no_proxy": "127.0.0.1",
        }
        line = "serve test/model --port 0 --log-format json"
        command = [sys.executable, "-c", SERVE, *line.split()]
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
            try:
                messages = (json.loads(line)["message"] for line in process.stderr)
                pattern = rf"Downloading test/model: 5.0 kB of {len(weights) / 1e3:.1f} kB, .* left"
                assert any(re.fullmatch(pattern, message) for message in islice(messages, 5000))
                process.terminate()
                process.communicate(timeout=60)
                assert process.returncode == 0
            finally:
                process.kill()
                test_is_over.set()
                hub.shutdown()
