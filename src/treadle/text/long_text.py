"""Tokenizes a long text in pieces, since the libraries take a hundred bytes for each character.

A text is cut only at the end of a word, and only where the text around the cut shows that no token
crosses it. So the tokens are those of the whole.
"""

import re
from collections.abc import Iterator
from itertools import islice

from treadle.errors import ContextLengthError
from treadle.text.tokenizer import Tokenizer

PIECE_LENGTH = 1 << 18  # characters
MAX_PIECE_LENGTH = 1 << 21  # where there is no place to cut
CONTEXT_LENGTH = 1024  # characters on each side of a cut that are taken to affect it
MAX_ATTEMPTS = 16  # to find a cut, in each PIECE_LENGTH characters
WORD_END = re.compile(r"(?<=\w)\W")


def encode_in_pieces(
    tokenizer: Tokenizer, text: str, field: str, *, add_special_tokens: bool
) -> list[int]:
    """Return a text's token ids. Raises ContextLengthError if too much of it cannot be cut."""
    if len(text) <= PIECE_LENGTH:
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)
    tokens, suffix = _special_tokens(tokenizer) if add_special_tokens else ([], [])
    start = 0
    for end in (*_find_cuts(tokenizer, text), len(text)):
        if end - start > MAX_PIECE_LENGTH:
            problem = f"{field} runs for over {MAX_PIECE_LENGTH:,} characters"
            raise ContextLengthError(f"{problem} without the end of a word.", field)
        # Some tokenizers treat the start of a text specially, so a piece follows its context.
        context = text[max(start - CONTEXT_LENGTH, 0) : start]
        num_skipped = len(tokenizer.encode(context, add_special_tokens=False))
        piece = tokenizer.encode(context + text[start:end], add_special_tokens=False)
        tokens += piece[num_skipped:]
        start = end
    return tokens + suffix


def _find_cuts(tokenizer: Tokenizer, text: str) -> Iterator[int]:
    """Yield positions that no token crosses, about PIECE_LENGTH apart where there are any."""
    for start in range(PIECE_LENGTH, len(text), PIECE_LENGTH):
        word_ends = WORD_END.finditer(text, start, start + PIECE_LENGTH - CONTEXT_LENGTH)
        for match in islice(word_ends, MAX_ATTEMPTS):
            cut = match.start()
            before, after = text[cut - CONTEXT_LENGTH : cut], text[cut : cut + CONTEXT_LENGTH]
            alone = tokenizer.encode(before, add_special_tokens=False)
            if tokenizer.encode(before + after, add_special_tokens=False)[: len(alone)] == alone:
                yield cut
                break


def _special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Return the tokens that `add_special_tokens` puts before a text, and those after it."""
    bare = tokenizer.encode("a", add_special_tokens=False)
    whole = tokenizer.encode("a", add_special_tokens=True)
    start = whole.index(bare[0])
    return whole[:start], whole[start + len(bare) :]
