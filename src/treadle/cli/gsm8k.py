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
from treadle.measure import gsm8k as task
from treadle.measure.client import Client
from treadle.progress import track


class Api(StrEnum):
    chat = "chat"
    completions = "completions"


def gsm8k(
    host: Annotated[str, Option("--host", "--ip", help="The server's address.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="Its port.")] = 8000,
    base_url: Annotated[str | None, Option(help="In place of --host and --port.")] = None,
    api_key: Annotated[str | None, Option(help="Sent to the server.")] = None,
    model: Annotated[str | None, Option(help="Default: the server's first.")] = None,
    data_path: Annotated[
        Path | None, Option(help="JSON lines. Default: the public test set, downloaded.")
    ] = None,
    num_shots: Annotated[int, Option(min=0, help="The file's first lines, never scored.")] = 5,
    num_questions: Annotated[int | None, Option(min=1, help="Default: all the rest.")] = None,
    parallel: Annotated[int, Option(min=1, max=4096, help="Requests at a time.")] = 1,
    api: Annotated[Api, Option(help="The route to ask through.")] = Api.chat,
    max_tokens: Annotated[int, Option(min=1, help="Raise it for a model that reasons.")] = 512,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0,
    result_file: Annotated[Path, Option(help="Gets one more line.")] = Path("result.jsonl"),
    answers_file: Annotated[Path | None, Option(help="Gets every answer, as JSON lines.")] = None,
) -> None:
    """Score any OpenAI-compatible server on GSM8K."""
    problems = task.read_problems(data_path.expanduser() if data_path else task.download())
    shots, questions = problems[:num_shots], problems[num_shots:][:num_questions]
    if not questions:
        raise TreadleError(
            f"The file has {len(problems)} problems, so none is left after the shots."
        )
    client = Client(base_url or (f"[{host}]:{port}" if ":" in host else f"{host}:{port}"), api_key)
    settings = {"model": model or client.first_model(), "temperature": temperature}
    examiner = task.Examiner(client, shots, api is Api.chat, settings | {"max_tokens": max_tokens})

    with ExitStack() as stack:  # the files open before the run, which can be long
        results = stack.enter_context(_open(result_file, "a"))
        answers = answers_file and stack.enter_context(_open(answers_file, "w"))
        start, attempts = time.perf_counter(), []
        coming = stack.enter_context(ThreadPool(parallel)).imap(examiner.ask, questions)
        for _ in track(questions, "Asking"):
            attempts.append(own := next(coming))
            if answers:
                entry = {"line": own.problem.line, "text": own.text, "error": own.error}
                entry["correct"] = None if own.error else own.correct
                print(json.dumps(entry), file=answers, flush=True)
        _report(attempts, time.perf_counter() - start, parallel, results)


def _report(
    attempts: Sequence[task.Attempt], seconds: float, parallel: int, results: TextIO
) -> None:
    if answered := [own for own in attempts if not own.error]:
        count, correct = len(answered), sum(own.correct for own in answered)
        low, high = task.confidence_interval(correct, count)
        print(f"Accuracy   {correct / count:.3f} ({correct} of {count})")
        print(f"95% range  {low:.3f} to {high:.3f}")
        print(f"No number  {sum(task.final_number(own.text) is None for own in answered)}")
        print(f"Cut off    {sum(own.cut_off for own in answered)}")
        print(f"Seconds    {seconds:.1f}")
        line = {  # FastDeploy's
            "task": "gsm8k",
            "backend": "treadle",
            "num_gpus": 1,
            "latency": round(seconds, 3),
            "accuracy": round(correct / count, 3),
            "num_requests": count,
            "other": {"num_questions": len(attempts), "parallel": parallel},
        }
        print(json.dumps(line), file=results)
    if errors := Counter(own.error for own in attempts if own.error):
        for error, times in errors.most_common(5):
            print(f"{times} failed: {error}", file=sys.stderr)
        raise TreadleError(
            f"{errors.total()} of {len(attempts)} requests failed, and were not scored."
        )


def _open(path: Path, mode: Literal["a", "w"]) -> TextIO:
    try:
        return path.expanduser().open(mode, encoding="utf-8")
    except OSError as error:
        raise TreadleError(f"Cannot write {path}: {error.strerror}.") from None
