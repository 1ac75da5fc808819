"""Scores a server on GSM8K's arithmetic word problems."""

import json
import math
import os
import re
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from http.client import HTTPException
from pathlib import Path
from typing import Any

from treadle.checkpoint.files import read_text
from treadle.errors import TreadleError
from treadle.measure.client import Client, ServerError

TEST_SET_URL = (
    "https://raw.githubusercontent.com/openai/grade-school-math/master/"
    "grade_school_math/data/test.jsonl"
)
STOP_STRINGS = ["Question:", "</s>", "<|im_end|>"]
# A minus is a sign unless it follows an operand, as in 5-3. Commas come before three digits.
NUMBER = re.compile(
    r"((?<![\w)])-)?\\?\$?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)"
)


@dataclass(frozen=True)
class Problem:
    """Holds one word problem and its reference answer."""

    line_number: int  # in the data file, from 1
    question: str
    answer: str  # the worked solution, which ends in #### and the number


@dataclass(frozen=True)
class Attempt:
    """Holds a model's answer to a problem, or the error if the request failed."""

    problem: Problem
    text: str = ""
    is_truncated: bool = False  # by max_tokens
    error: str | None = None

    @property
    def is_correct(self) -> bool:
        """Return whether the answer's final number equals that of the reference answer."""
        return extract_final_number(self.text) == extract_final_number(self.problem.answer)


def extract_final_number(text: str) -> Decimal | None:
    r"""Return the number that an answer gives as its result, or None if it has no number.

    That is the number in its last \boxed{}, or else the one after its first ####, or else its last.
    """
    text = re.sub(r"\\[!,]|\*\*", "", text).replace("\u2212", "-").replace("{,}", ",")
    boxes = list(re.finditer(r"\\boxed\{", text))
    # "#### 1. Add them" is a heading in Markdown.
    marker = boxes[-1] if boxes else re.search(r"#### *(?=[-$\d.])(?!\d+[.):] +\w)", text)
    if marker and (marked_numbers := NUMBER.findall(text[marker.end() :])):
        sign, digits = marked_numbers[0]
    elif numbers := NUMBER.findall(text):
        sign, digits = numbers[-1]
    else:
        return None
    return Decimal(sign + digits.replace(",", ""))


def read_problems(path: Path) -> list[Problem]:
    """Read a file of JSON lines with a question and an answer. A bad line raises TreadleError."""
    problems = []
    for line_number, line in enumerate(re.split(r"[\r\n]", read_text(path)), 1):
        record = line.strip().lstrip("\ufeff")
        if not record:
            continue
        try:
            entry = json.loads(record)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise TreadleError(
                f"{path}, line {line_number}: this is not JSON ({reason})."
            ) from None
        match entry:
            case {"question": str(question), "answer": str(answer)}:
                if extract_final_number(answer) is None:
                    raise TreadleError(f"{path}, line {line_number}: the answer has no number.")
                problems.append(Problem(line_number, question, answer))
            case _:
                raise TreadleError(
                    f"{path}, line {line_number}: it needs a question and an answer."
                )
    return problems


def download_test_set() -> Path:
    """Return the path of the public test set in the user's cache, downloading it if need be."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "treadle"
    path = folder / "gsm8k-test.jsonl"
    partial = folder / f"gsm8k-{os.getpid()}.part"
    try:
        if not path.exists():
            with urllib.request.urlopen(TEST_SET_URL, timeout=60) as reply:
                data = reply.read()
            folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            try:
                read_problems(partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except (OSError, HTTPException, TreadleError) as error:
        problem = f"Cannot download {TEST_SET_URL} ({error})."
        raise TreadleError(f"{problem} Give a copy with --data-path.") from None
    return path


@dataclass(frozen=True)
class FewShotPrompter:
    """Asks a server to solve problems, each after the same worked examples."""

    client: Client
    shots: Sequence[Problem]
    use_chat: bool
    request_fields: dict[str, Any]  # added to every request's body

    def ask(self, problem: Problem) -> Attempt:
        """Send one problem and return the model's attempt, which holds the error if it failed."""
        examples = "".join(
            f"Question: {shot.question}\nAnswer: {shot.answer}\n\n" for shot in self.shots
        )
        prompt = f"{examples}Question: {problem.question}\nAnswer:"
        body: dict[str, Any]
        if self.use_chat:
            route = "/chat/completions"
            body = {"messages": [{"role": "user", "content": prompt}]}
        else:
            route = "/completions"
            body = {"prompt": prompt}
        body |= {"stop": STOP_STRINGS, **self.request_fields}
        try:
            text, finish_reason = self.client.complete(route, body)
        except ServerError as error:
            return Attempt(problem, error=str(error))
        # A server without a reasoning parser leaves the reasoning in the text.
        answer = text.rpartition("</think>")[2]
        return Attempt(problem, answer, is_truncated=finish_reason == "length")


def wilson_interval(num_correct: int, num_answers: int) -> tuple[float, float]:
    """Return Wilson's 95% confidence interval for an accuracy. It is valid near 0 and 1 too."""
    z_squared = 1.96**2
    accuracy = num_correct / num_answers
    denominator = 1 + z_squared / num_answers
    center = (accuracy + z_squared / (2 * num_answers)) / denominator
    variance = accuracy * (1 - accuracy) + z_squared / (4 * num_answers)
    half_width = math.sqrt(z_squared * variance / num_answers) / denominator
    return max(center - half_width, 0), min(center + half_width, 1)
