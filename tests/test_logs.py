"""Checks the log's two formats, in this process and in its children."""

import json
import logging
import re
import socket
import subprocess
import sys
from datetime import datetime

import pytest
from helpers import run

from treadle import LLM, logs
from treadle.distributed import driver
from treadle.distributed.messages import RegisterWorker
from treadle.distributed.placement import Placement, RankPlacement
from treadle.errors import LoadError
from treadle.ipc.channel import Channel
from treadle.ipc.child import ChildProcess
from treadle.ipc.messages import Failure
from treadle.logs import Formatter, LogFormat

FORGERY = 'a" status=200\n2031-01-01T00:00:00.000+00:00 INFO forged\r\x1b[2K\u2028\ud800'
FIELDS = {"id": "req-1", "status": 400, "seconds": 0.5, "key": None, "text": FORGERY}


def format_record(log_format, message="Request", **attributes):
    record = logging.makeLogRecord({"msg": message, "levelname": "INFO", **attributes})
    return Formatter(log_format).format(record)


def test_a_line_of_text_has_the_full_date_and_its_fields():
    time, rest = format_record(LogFormat.text, fields=FIELDS, created=1e9).split(" ", 1)
    assert datetime.fromisoformat(time).timestamp() == 1e9
    plain = "id=req-1 status=400 seconds=0.5 key=null"
    assert rest == f"INFO Request {plain} text={json.dumps(FORGERY)}"


def test_a_json_line_has_its_fields_as_keys_which_cannot_replace_its_own():
    [line] = format_record(LogFormat.json, fields=FIELDS | {"level": "x"}, name="a").splitlines()
    entry = json.loads(line)
    assert datetime.fromisoformat(entry.pop("time")).tzinfo
    assert entry == {"level": "INFO", "logger": "a", "message": "Request", **FIELDS}


def test_no_message_or_traceback_can_forge_a_line():
    try:
        raise ValueError(FORGERY)
    except ValueError:
        text = format_record(LogFormat.text, FORGERY, exc_info=sys.exc_info())
    assert "Traceback" in text
    assert "\x1b" not in text
    assert all(line.startswith("    ") for line in text.splitlines()[1:])


def fail_by_accident(channel):
    raise KeyError("lost")


def fail_on_purpose(channel):
    raise LoadError("No room.")


@pytest.mark.parametrize(("main", "num_records"), [(fail_by_accident, 1), (fail_on_purpose, 0)])
def test_a_child_logs_an_unexpected_traceback_in_its_parents_format(
    main, num_records, monkeypatch, capfd
):
    monkeypatch.setattr(logs._formatter, "log_format", LogFormat.json)
    child = ChildProcess(main, "Rank 1", logging.ERROR)
    child.channel.receive(Failure)
    child.kill()
    records = list(map(json.loads, capfd.readouterr().err.splitlines()))
    assert len(records) == num_records
    for record in records:
        assert (record["level"], record["process"]) == ("ERROR", "Rank 1")
        assert re.search("fail_by_accident.*KeyError", record["traceback"], re.S)


def test_a_rank_on_another_machine_sends_its_traceback_to_the_drivers_log(
    tiny, monkeypatch, caplog
):
    """The rank is what a Ray task runs, but here in a child that connects over loopback."""

    def start_worker(options, cleanup):
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        script = (
            "from treadle.distributed import ray_executor, worker; worker.Checkpoint = None; "
            f"ray_executor._connect_and_run_worker({listener.getsockname()}, b'secret', 1)"
        )
        process = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", script]))
        cleanup.callback(process.kill)
        channel = Channel(cleanup.enter_context(listener.accept()[0]))
        channel.receive(RegisterWorker)
        ranks = RankPlacement(None, "127.0.0.1", 0, 1), RankPlacement(channel, "127.0.0.1", 0, 1)
        return Placement(list(ranks))

    monkeypatch.setattr(driver, "start_ray_workers", start_worker)
    with pytest.raises(LoadError, match="Rank 1 has stopped: AttributeError"):
        LLM(tiny, tensor_parallel_size=2, distributed_executor_backend="ray")
    assert re.search("Rank 1: .*Traceback.*in run_worker.*AttributeError", caplog.text, re.S)


def test_a_json_log_is_json_from_the_first_warning_to_the_last_error(tmp_path):
    result = run("serve", tmp_path, "--port", 0, "--swap-space", 4, "--log-format", "json")
    first, last = map(json.loads, result.stderr.splitlines())
    assert (first["level"], last["level"], result.returncode) == ("WARNING", "ERROR", 1)
    assert "config.json" in last["message"]
