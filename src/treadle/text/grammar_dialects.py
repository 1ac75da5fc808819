"""Translates GBNF for llguidance, and refuses what llguidance would accept and not enforce.

It runs in a grammar's worker, because its cost is not linear.
"""

import json
import re
import sys

from llguidance.gbnf_to_lark import GbnfToLarkError, gbnf_to_lark

from treadle.errors import RequestError

GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
GBNF_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|[^\\]"
GBNF_TOKEN = re.compile(
    r"""(?P<before_bar>(?:\s|\#[^\r\n]*+)++)\|
    | (?P<unchanged>(?:\s|\#[^\r\n]*)+|\{[^}]*\})
    | "(?P<literal>(?:\\.|[^"\\])*)"
    | \[(?P<negation>\^?)(?P<ranges>(?:\\.|[^]\\])*)\]
    | (?P<name>[\w-]+)
    | \.""",
    re.VERBOSE | re.DOTALL,
)
GBNF_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
# The first alternatives skip comments, strings and regexes.
LARK_TEMPERATURE = re.compile(
    r'(?:#|//).*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/|(?P<option>[\[,]\s*temperature\s*=)'
)


def to_llguidance(grammar: str) -> str:
    """Return what `write_grammar` wrote, with any `gbnf_or_lark` part as Lark.

    Raises RequestError for a part that cannot be enforced.
    """
    parts = json.loads(grammar)["grammars"]
    for part in parts:
        if (source := part.pop("gbnf_or_lark", None)) is not None:
            part["lark_grammar"] = _to_lark(source)
    return json.dumps({"grammars": parts})


def _to_lark(source: str) -> str:
    """Return a user's grammar as Lark, whichever of the two dialects it is in."""
    if not GBNF_RULE.search(source):
        if any(match["option"] for match in LARK_TEMPERATURE.finditer(source)):
            raise RequestError("a rule's temperature is not supported")
        return source
    names = {"root": "r0-root"}
    rules = GBNF_TOKEN.sub(lambda token: _normalize_token(token, names), source)
    try:
        return _without_lexer(gbnf_to_lark(f"root ::= r0-root\n{rules}"))
    except RecursionError:
        raise
    except GbnfToLarkError as error:
        line = error.pos.text.count("\n", 0, error.pos.pos)
        problem = f"{str(error).removesuffix(str(error.pos))}line {line}"
    except Exception as error:  # for an unknown rule, the converter raises nothing narrower
        problem = re.sub(r"\br\d+-", "", str(error))
    raise RequestError(f"it is not valid GBNF: {problem}")


def _without_lexer(lark: str) -> str:
    """Return converted GBNF in a form that does not depend on where one terminal ends.

    The converter makes a terminal of each rule without recursion. But llguidance's lexer is greedy,
    so `[a-z]+ "s"` would never end. The whole grammar must be one terminal, or else each character.
    """
    if "\nstart: R0_ROOT\n" in lark:
        return lark

    def split_literal(literal: re.Match[str]) -> str:
        characters = re.findall(GBNF_CHARACTER, literal[1], re.DOTALL)
        sequence = '"' + '" "'.join(characters) + '"'
        return f"({sequence}){literal[2]}" if literal[2] else sequence

    lark = re.sub(r"(?m)^//.*", "", lark)
    lark = re.sub(r"\bR\d+_\w*", lambda name: name[0].lower(), lark)
    return re.sub(r'"([^"]*)"([*+?{]?)', split_literal, lark)


def _normalize_token(token: re.Match[str], names: dict[str, str]) -> str:
    """Respell a token of GBNF, so that llguidance's converter keeps its meaning.

    The converter merges names that differ in case, garbles `\\u` escapes, reads `&&` in a class as
    an operator, and leaves the newline out of `.`.
    """
    if space := token["before_bar"]:  # vLLM lets a line start with the next alternative
        return "|" + space
    if token["unchanged"]:
        return token[0]
    if name := token["name"]:
        return names.setdefault(name, f"r{len(names)}-{name}")
    if (literal := token["literal"]) is not None:
        return '"' + "".join(map(_respell, re.findall(GBNF_CHARACTER, literal, re.DOTALL))) + '"'
    if (ranges := token["ranges"]) or token[0] == "[]":
        pairs = re.findall(f"({GBNF_CHARACTER})(?:-({GBNF_CHARACTER}))?", ranges, re.DOTALL)
        items = ("-".join(map(_respell, filter(None, pair))) for pair in pairs)
        return f"[{token['negation']}{''.join(items)}]"
    return "[\\x00-\U0010ffff]"  # for `.` and `[^]`


def _respell(spelling: str) -> str:
    """Return a character of a GBNF literal or class as itself if that is safe, or else in hex."""
    character = spelling[-1]
    if len(spelling) > 2:
        character = chr(min(int(spelling[2:], 16), sys.maxunicode))
    elif len(spelling) == 2:
        if character.isalnum() and character not in GBNF_ESCAPES:
            raise RequestError(f"it is not valid GBNF: unknown escape {spelling}")
        character = GBNF_ESCAPES.get(character, character)
    return character if character.isalnum() or character > "\x7f" else f"\\x{ord(character):02x}"
