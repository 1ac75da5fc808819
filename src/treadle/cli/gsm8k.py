"""Defines `treadle eval gsm8k`, which scores a server on arithmetic word problems."""

import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from enum import StrEnum
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Annotated, Literal, TextIO

from typer import Option

from treadle.errors import TreadleError
from treadle.measure.client import Client
from treadle.measure.gsm8k import (
    Attempt,
    FewShotPrompter,
    download_test_set,
    extract_final_number,
    read_problems,
    wilson_interval,
)
from treadle.progress import track


class Api(StrEnum):
    """Names the OpenAI endpoint that the questions are sent to."""

    chat = "chat"
    completions = "completions"


def gsm8k(
    host: Annotated[str, Option("--host", "--ip", help="The server's address.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The server's port.")] = 8000,
    base_url: Annotated[
        str | None, Option(help="Use this URL in place of --host and --port.")
    ] = None,
    api_key: Annotated[str | None, Option(help="The API key to send to the server.")] = None,
    model: Annotated[
        str | None, Option(help="The model to ask for. Default: the server's first.")
    ] = None,
    data_path: Annotated[
        Path | None,
        Option(help="Read problems from this JSONL file. Default: download the test set."),
    ] = None,
    num_shots: Annotated[
        int, Option(min=0, help="Use this many of the first problems as examples, unscored.")
    ] = 5,
    num_questions: Annotated[
        int | None, Option(min=1, help="The number of problems to score. Default: all the rest.")
    ] = None,
    parallel: Annotated[
        int, Option(min=1, max=4096, help="The number of requests to send at a time.")
    ] = 1,
    api: Annotated[Api, Option(help="The endpoint to send the questions to.")] = Api.chat,
    max_tokens: Annotated[
        int, Option(min=1, help="The most tokens in an answer. Raise it for a reasoning model.")
    ] = 512,
    temperature: Annotated[float, Option(min=0, help="The sampling temperature; 0 is greedy.")] = 0,
    result_file: Annotated[
        Path, Option(help="Append the score to this file, as a JSON line.")
    ] = Path("result.jsonl"),
    answers_file: Annotated[
        Path | None, Option(help="Write every answer to this file, as JSON lines.")
    ] = None,
) -> None:
    """Score any OpenAI-compatible server on GSM8K."""
    problems = read_problems(data_path.expanduser() if data_path else download_test_set())
    shots = problems[:num_shots]
    questions = problems[num_shots:][:num_questions]
    if not questions:
        raise TreadleError(
            f"The file has {len(problems)} problems, so none is left after the shots."
        )
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    client = Client(base_url or address, api_key)
    request_fields = {
        "model": model or client.fetch_default_model(),
        "temperature": temperature,
        "max_tokens": max_tokens,
    }
    prompter = FewShotPrompter(client, shots, api is Api.chat, request_fields)

    with ExitStack() as stack:
        # The files open first, so that a bad path does not waste a long run.
        result_output = stack.enter_context(_open_output(result_file, "a"))
        answers_output = answers_file and stack.enter_context(_open_output(answers_file, "w"))
        start = time.perf_counter()
        attempts = []
        pending = stack.enter_context(ThreadPool(parallel)).imap(prompter.ask, questions)
        for _ in track(questions, "Asking"):
            attempt = next(pending)
            attempts.append(attempt)
            if answers_output:
                entry = {
                    "line": attempt.problem.line_number,
                    "text": attempt.text,
                    "error": attempt.error,
                    "correct": None if attempt.error else attempt.is_correct,
                }
                print(json.dumps(entry), file=answers_output, flush=True)
        _report_score(attempts, time.perf_counter() - start, parallel, result_output)


def _report_score(
    attempts: Sequence[Attempt], seconds: float, parallel: int, result_output: TextIO
) -> None:
    """Print the accuracy of the answered questions, and write it to `result_output` as JSON.

    If any request failed, it then lists the commonest errors and raises TreadleError.
    """
    if answered := [attempt for attempt in attempts if not attempt.error]:
        num_answered = len(answered)
        num_correct = sum(attempt.is_correct for attempt in answered)
        num_without_number = sum(extract_final_number(attempt.text) is None for attempt in answered)
        accuracy = num_correct / num_answered
        low, high = wilson_interval(num_correct, num_answered)
        print(f"Accuracy   {accuracy:.3f} ({num_correct} of {num_answered})")
        print(f"95% range  {low:.3f} to {high:.3f}")
        print(f"No number  {num_without_number}")
        print(f"Cut off    {sum(attempt.is_truncated for attempt in answered)}")
        print(f"Seconds    {seconds:.1f}")
        result = {  # in the format of FastDeploy's GSM8K script
            "task": "gsm8k",
            "backend": "treadle",
            "num_gpus": 1,
            "latency": round(seconds, 3),
            "accuracy": round(accuracy, 3),
            "num_requests": num_answered,
            "other": {"num_questions": len(attempts), "parallel": parallel},
        }
        print(json.dumps(result), file=result_output)
    if errors := Counter(attempt.error for attempt in attempts if attempt.error):
        for error, num_failures in errors.most_common(5):
            print(f"{num_failures} failed: {error}", file=sys.stderr)
        raise TreadleError(
            f"{errors.total()} of {len(attempts)} requests failed, and were not scored."
        )


def _open_output(path: Path, mode: Literal["a", "w"]) -> TextIO:
    """Open a UTF-8 file for appending or writing, or raise TreadleError."""
    try:
        return path.expanduser().open(mode, encoding="utf-8")
    except OSError as error:
        raise TreadleError(f"Cannot write {path}: {error.strerror}.") from None
