"""Respells the regexes of JSON schemas, which are JavaScript's or Python's, for llguidance."""

import re
from collections.abc import Iterable
from itertools import groupby

ANY_CHARACTER = r"[\s\S]"
MAX_EXCLUDED_LENGTH = 64  # characters, for each of which llguidance's regex nests deeper
_ESCAPE = r"\\[pPu]\{[\w=]*\}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\c[a-zA-Z]|\\."
_QUANTIFIER = r"(?:[*+?]|\{\d+(?:,\d*)?\})"
_TOKEN = re.compile(
    rf"""(?P<lookaround>\(\?<?[=!])
    | (?P<backreference>\\[1-9]\d*|\\k<\w+>|\(\?P=\w+\))
    | (?P<group>\((?:\?(?:P?<\w+>|[:>]))?)
    | (?P<boundary>\\[bB])
    | \[(?P<negation>\^?+)(?P<members>(?:\\.|[^]\\])*+)(?P<bracket>\]?)
    | (?P<quantifier>{_QUANTIFIER})[?+]?
    | {_ESCAPE} | .""",
    re.VERBOSE | re.DOTALL,
)
_MEMBER = re.compile(
    rf"(\\[dDwWsS]|\\[pP]\{{[\w=]*\}})|({_ESCAPE}|.)(?:-(?!\\[dDwWsSpP])({_ESCAPE}|.))?", re.DOTALL
)
_ESCAPES = {r"\0": r"\x00", r"\A": "^", r"\Z": "$", r"\z": "$", r"\b": r"\x08"}


def translate(pattern: str) -> tuple[list[str], list[str]]:
    """Return regexes that every match of a pattern matches too, and what they leave out of it.

    A lookahead that follows the opening `^` becomes a regex of its own, after the first.
    """
    groups: list[tuple[str, int]] = []  # each open one, and where it starts in `pieces`
    pieces: list[str] = []
    lookaheads: list[str] = []
    omitted: dict[str, None] = {}
    has_branches = False
    for token in _TOKEN.finditer(pattern):
        text = token[0]
        if token["lookaround"] or token["group"]:
            groups.append((text, len(pieces)))
            pieces.append("(" if text == "(" else "(?:")
        elif text == ")" and groups:
            opening, start = groups.pop()
            pieces.append(")")
            is_repeated = pattern.startswith(("*", "+", "?", "{"), token.end())
            is_leading = start == 1 and pieces[0] == "^" and not is_repeated
            if opening == "(?=" and is_leading:
                lookaheads.append("".join(pieces))
                del pieces[start:]
            elif opening.endswith(("=", "!")):
                omitted["a lookbehind" if "<" in opening else "a lookahead"] = None
                pieces[start:] = [] if is_leading else ["(?:)"]
            elif opening == "(?>":
                omitted["an atomic group"] = None
        elif token["backreference"]:
            omitted["a backreference"] = None
            pieces.append(f"(?:{ANY_CHARACTER}*)")
        elif token["boundary"]:
            omitted["a word boundary"] = None
        elif token["members"] is not None:
            pieces.append(_character_class(token))
        elif quantifier := token["quantifier"]:
            if text == quantifier + "+":
                omitted["a possessive quantifier"] = None
            pieces.append(quantifier)
        else:
            has_branches |= text == "|" and not groups
            pieces.append(text if text in "^$.|)" else _character(text))
    if has_branches and lookaheads:  # they belong to only the first branch
        omitted["a lookahead"], lookaheads = None, []
    return ["".join(pieces), *lookaheads], list(omitted)


def _character_class(token: re.Match[str]) -> str:
    """Return a class in which nothing reads as one of llguidance's operators on sets."""
    if not token["bracket"]:
        return "["  # for llguidance to refuse
    if not token["members"]:
        return ANY_CHARACTER if token["negation"] else r"[^\s\S]"
    members = (
        shorthand or "-".join(map(_character, filter(None, ends)))
        for shorthand, *ends in _MEMBER.findall(token["members"])
    )
    return f"[{token['negation']}{''.join(members)}]"


def _character(text: str) -> str:
    """Return a character or an escape as llguidance spells it."""
    if text in _ESCAPES:
        return _ESCAPES[text]
    if len(text) == 3 and text.startswith(r"\c"):
        return _escape(chr(ord(text[2]) % 32))
    is_special = len(text) > 1 and text[1].isascii() and text[1].isalnum()
    return text if is_special else _escape(text[-1])


def _escape(character: str) -> str:
    """Return the regex that matches a character, within a class or outside one."""
    is_plain = character.isalnum() or not character.isascii()
    return character if is_plain else f"\\x{ord(character):02x}"


def none_of(words: Iterable[str]) -> str:
    """Return the regex for every text but these words, of at most MAX_EXCLUDED_LENGTH each."""

    def after(words: list[str], length: int) -> str:
        """Return what may follow the first `length` characters, which the sorted words share."""
        longer = [word for word in words if len(word) > length]
        branches = {
            _escape(character): after(list(group), length + 1)
            for character, group in groupby(longer, lambda word: word[length])
        }
        other = f"[^{''.join(branches)}]" if branches else ANY_CHARACTER
        options = [f"{other}{ANY_CHARACTER}*", *map("".join, branches.items())]
        return f"(?:{'|'.join(options)}{'|' * (len(longer) == len(words))})"

    return f"^{after(sorted(set(words)), 0)}$"
