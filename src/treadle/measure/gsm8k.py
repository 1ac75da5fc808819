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

PUBLIC_FILE = (
    "https://raw.githubusercontent.com/openai/grade-school-math/master/"
    "grade_school_math/data/test.jsonl"
)
STOPS = ["Question:", "</s>", "<|im_end|>"]
# A minus is a sign unless it follows an operand, as in 5-3. Commas come before three digits.
NUMBER = re.compile(
    r"((?<![\w)])-)?\\?\$?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)"
)


@dataclass(frozen=True)
class Problem:
    line: int
    question: str
    answer: str  # worked, and ending in #### and the number


@dataclass(frozen=True)
class Attempt:
    problem: Problem
    text: str = ""
    cut_off: bool = False
    error: str | None = None

    @property
    def correct(self) -> bool:
        return final_number(self.text) == final_number(self.problem.answer)


def final_number(text: str) -> Decimal | None:
    """The number in the last box, or else after the first ####; failing that, the last of all."""
    text = re.sub(r"\\[!,]|\*\*", "", text).replace("\u2212", "-").replace("{,}", ",")
    boxes = list(re.finditer(r"\\boxed\{", text))
    # "#### 1. Add them" is a heading in Markdown.
    marked = boxes[-1] if boxes else re.search(r"#### *(?=[-$\d.])(?!\d+[.):] +\w)", text)
    numbers = NUMBER.findall(text[marked.end() :])[:1] if marked else []
    for sign, digits in numbers or NUMBER.findall(text)[-1:]:
        return Decimal(sign + digits.replace(",", ""))
    return None


def read_problems(path: Path) -> list[Problem]:
    problems = []
    for number, line in enumerate(re.split(r"[\r\n]", read_text(path)), 1):
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise TreadleError(f"{path}, line {number}: this is not JSON ({reason}).") from None
        match entry:
            case {"question": str(question), "answer": str(answer)}:
                if final_number(answer) is None:
                    raise TreadleError(f"{path}, line {number}: the answer has no number.")
                problems.append(Problem(number, question, answer))
            case _:
                raise TreadleError(f"{path}, line {number}: it needs a question and an answer.")
    return problems


def download() -> Path:
    """Once, into the user's cache."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "treadle"
    path, partial = folder / "gsm8k-test.jsonl", folder / f"gsm8k-{os.getpid()}.part"
    try:
        if not path.exists():
            with urllib.request.urlopen(PUBLIC_FILE, timeout=60) as reply:
                data = reply.read()
            folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            try:
                read_problems(partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except (OSError, HTTPException, TreadleError) as error:
        problem = f"Cannot download {PUBLIC_FILE} ({error})."
        raise TreadleError(f"{problem} Give a copy with --data-path.") from None
    return path


@dataclass(frozen=True)
class Examiner:
    client: Client
    shots: Sequence[Problem]
    chat: bool
    settings: dict[str, Any]  # of each request

    def ask(self, problem: Problem) -> Attempt:
        worked = (f"Question: {own.question}\nAnswer: {own.answer}\n\n" for own in self.shots)
        prompt = f"{''.join(worked)}Question: {problem.question}\nAnswer:"
        body = (
            {"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}
        )
        route = "/chat/completions" if self.chat else "/completions"
        try:
            text, reason = self.client.answer(route, {**body, "stop": STOPS, **self.settings})
        except ServerError as error:
            return Attempt(problem, error=str(error))
        # A server without a reasoning parser leaves the reasoning in the text.
        return Attempt(problem, text.rpartition("</think>")[2], reason == "length")


def confidence_interval(correct: int, count: int) -> tuple[float, float]:
    """Wilson's, at 95%, which holds near 0 and 1 too."""
    z2, share = 1.96**2, correct / count
    middle = (share + z2 / (2 * count)) / (1 + z2 / count)
    spread = math.sqrt(z2 * (share * (1 - share) + z2 / (4 * count)) / count) / (1 + z2 / count)
    return max(middle - spread, 0), min(middle + spread, 1)
