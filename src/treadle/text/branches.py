"""Predicts where later prompts will part from a chat's, by rendering conversations that might come.

A model with sliding windows or recurrent states can resume only where it has kept a snapshot.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from treadle.errors import RequestError
from treadle.text.chat_template import ChatTemplate
from treadle.text.messages import Message, normalize_messages

# No real message starts with a private-use character.
OTHER_QUESTION = {"role": "user", "content": "\ue000"}
OTHER_ANSWER = {"role": "assistant", "content": "\ue000"}


def branch_offsets(
    template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any], text: str
) -> set[int]:
    """Return how many characters of `text`, the messages' prompt, each likely successor keeps."""
    roles = [message["role"] for message in messages]
    num_system = len(list(takewhile({"system", "developer"}.__contains__, roles)))
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=0)
    successors = [
        [*messages[:num_system], OTHER_QUESTION],  # another chat with this system prompt and tools
        [*messages[:last_user], OTHER_QUESTION],  # this one with its last question changed
        messages,  # its next step, which may rewrite the generation prompt
        [*messages, OTHER_ANSWER, OTHER_QUESTION],  # its next turn, which may drop old reasoning
    ]
    offsets = set()
    for successor in successors:
        with suppress(RequestError):
            conversation = normalize_messages(successor)
            other = template.render(conversation, add_generation_prompt=False, variables=variables)
            offsets.add(_common_length(text, other))
    return offsets


def _common_length(first: str, second: str) -> int:
    """Return the length of the longest text that both start with."""
    lengths = range(1, len(second) + 1)
    return bisect_left(lengths, True, key=lambda length: not first.startswith(second[:length]))
