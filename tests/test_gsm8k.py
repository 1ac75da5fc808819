"""Checks `treadle eval gsm8k` against a mock of another server, and against Treadle's."""

import json
import re
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import assert_clean_error, run, shared_file
from serving import serve

from treadle import TreadleError
from treadle.measure import gsm8k

LINES = [json.dumps({"question": f"Q{n}?", "answer": f"So.\n#### {n:,}"}) for n in range(998, 1004)]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("It is $1,234.50.", "1234.5"),
        ("So 18.00 in all", "18"),
        ("It fell to -10.", "-10"),
        ("He lost -$5", "-5"),
        ("It is \u22123", "-3"),
        ("9-3", "3"),
        ("Either 1,2,3", "3"),
        ("About .5", "0.5"),
        ("Done.5", "5"),
        ("05", "5"),
        ("#### 72\nNext, 3 more", "72"),
        ("#### Step 1\nSo 4", "4"),
        (r"\boxed{\$70{,}000} after 2 years", "70000"),
        ("#### 1. **Add them**\nSo 4", "4"),
        ("#### **72**\nNext, 3 more", "72"),
        (r"\boxed{3}, and in all \boxed{70,\!000}", "70000"),
        ("No idea", None),
    ],
)
def test_the_final_number_of_an_answer_is_extracted(text, number):
    assert gsm8k.extract_final_number(text) == (number and Decimal(number))


def read_and_check_labels(path):
    """Assert that each problem's final number is the label after its ####, and return them."""
    problems = gsm8k.read_problems(path)
    labels = [int(problem.answer.split("#### ")[1].replace(",", "")) for problem in problems]
    assert [gsm8k.extract_final_number(problem.answer) for problem in problems] == labels
    return labels


def test_labels_are_read_from_worked_answers(tmp_path):
    answers = [
        "Each shelf holds 7*6=<<7*6=42>>42 spools.\n#### 42",
        "The looms cost 3 * $41,500 = $<<3*41500=124500>>124,500.\nThat is all.\n#### 124,500",
        "It cools by 2.5*4=<<2.5*4=10>>10 degrees, to 4-10=<<4-10=-6>>-6.\n#### -6",
        "Half of the 8 bobbins are full, and she uses 8/2 = 4.\n#### 0",
        "1. Add the two orders.\n2. Count the thread\u2019s metres.\n#### 2,050,000",
    ]
    path = tmp_path / "test.jsonl"
    path.write_text("\n".join(json.dumps({"question": "Q?", "answer": text}) for text in answers))
    assert read_and_check_labels(path) == [42, 124_500, -6, 0, 2_050_000]


def test_every_label_of_the_public_test_set_is_read():
    labels = read_and_check_labels(shared_file("data/gsm8k/test.jsonl"))
    assert (len(labels), sum(label < 0 for label in labels)) == (1319, 2)


def test_the_wilson_interval_matches_known_values():
    assert gsm8k.wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert gsm8k.wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize("broken", ['{"question": "Q', "[]", '{"question": "Q", "answer": "?"}'])
def test_the_error_for_a_broken_line_gives_its_number(tmp_path, broken):
    path = tmp_path / "data"
    path.write_text(f"{LINES[0]}\n\n{broken}\n")
    with pytest.raises(TreadleError, match="line 3"):
        gsm8k.read_problems(path)


class MockHandler(BaseHTTPRequestHandler):
    """Serves the data file, a list of models, and chat answers to the questions in LINES.

    It answers 1,000 and 1,003 correctly, gives no content for 1,001, and fails on 1,002.
    """

    def do_GET(self):
        self.reply(200, "\n".join(LINES) if "data" in self.path else '{"data": [{"id": "m"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        n = int(re.findall(r"Q(\d+)", body["messages"][0]["content"])[-1])
        message = {"content": None if n == 1001 else f"<think>#### 1</think>It is {n:,}.00."}
        self.reply(503 if n == 1002 else 200, json.dumps({"choices": [{"message": message}]}))

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def mock():
    """Yield a running mock server, whose `bodies` lists the requests that were posted to it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def data_path(tmp_path):
    """Return a file of LINES, with a byte-order mark, CRLF line ends and blank lines."""
    path = tmp_path / "test.jsonl"
    path.write_bytes(("\ufeff" + "\r\n\r\n".join(LINES)).encode())
    return path


def test_a_failed_request_is_reported_and_not_scored(mock, data_path, tmp_path):
    results = tmp_path / "result.jsonl"
    results.write_text("earlier\n")
    flags = "--data-path", data_path, "--num-shots", 2, "--parallel", 3, "--result-file", results
    result = run("eval", "gsm8k", "--port", mock.server_port, *flags)
    assert_clean_error(result, "1 of 4 requests failed")
    assert "0.667 (2 of 3)" in result.stdout
    earlier, line = results.read_text().splitlines()
    assert earlier == "earlier"
    assert json.loads(line) | {"latency": 0} == {
        "task": "gsm8k",
        "backend": "treadle",
        "num_gpus": 1,
        "latency": 0,
        "accuracy": 0.667,
        "num_requests": 3,
        "other": {"num_questions": 4, "parallel": 3},
    }
    shots = "Question: Q998?\nAnswer: So.\n#### 998\n\nQuestion: Q999?\nAnswer: So.\n#### 999\n\n"
    prompts = sorted(body["messages"][0]["content"] for body in mock.bodies)
    assert prompts == [f"{shots}Question: Q{n}?\nAnswer:" for n in range(1000, 1004)]
    assert all(body["temperature"] == 0 and "Question:" in body["stop"] for body in mock.bodies)


def test_the_data_is_downloaded_once_and_only_if_whole(mock, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(gsm8k, "TEST_SET_URL", f"http://127.0.0.1:{mock.server_port}/other")
    with pytest.raises(TreadleError, match="--data-path"):
        gsm8k.download_test_set()
    assert not list((tmp_path / "treadle").iterdir())
    for path in ("data", "other"):
        monkeypatch.setattr(gsm8k, "TEST_SET_URL", f"http://127.0.0.1:{mock.server_port}/{path}")
        assert len(gsm8k.read_problems(gsm8k.download_test_set())) == len(LINES)


def test_treadles_answers_are_the_same_in_parallel(tiny, data_path, tmp_path):
    command = ["eval", "gsm8k", "--api", "completions", "--data-path", data_path]
    command += ["--num-shots", 1, "--max-tokens", 30, "--result-file", tmp_path / "result.jsonl"]
    with serve(tiny) as server:
        for parallel in (1, 16):
            flags = "--parallel", parallel, "--answers-file", tmp_path / str(parallel)
            result = run(*command, "--base-url", server.url, *flags)
            assert result.returncode == 0, result.stderr
    assert (tmp_path / "1").read_text() == (tmp_path / "16").read_text()
    assert len((tmp_path / "1").read_text().splitlines()) == 5
