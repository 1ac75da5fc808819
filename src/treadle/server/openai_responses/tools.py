"""Translates the tools of the Responses API, all of which the model sees as plain functions."""

from typing import NamedTuple

from treadle.errors import RequestError
from treadle.server.responses import Json
from treadle.server.translation import Translation, refuse

MAX_NAMESPACE_LENGTH = 256  # it is repeated in the name of each of its tools
# A custom tool takes free text, which a function has to carry in an argument.
CUSTOM_ARGUMENT = "input"
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}


class ToolName(NamedTuple):
    """Says what the client calls a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(named: Json) -> object:
    """Return the model's name for the tool of a call or a choice, which includes its namespace."""
    namespace, name = named.get("namespace"), named.get("name")
    return f"{namespace}__{name}" if namespace and isinstance(name, str) else name


def read_tools(chat: Translation, tools: list[object], field: str) -> dict[str, ToolName]:
    """Offer tools to the model, and return the client's name for each, by the model's."""
    names: dict[str, ToolName] = {}
    for index, tool in enumerate(tools):
        match tool:
            case {"type": "namespace", "name": str(namespace), "tools": [*members], **rest}:
                if len(namespace) > MAX_NAMESPACE_LENGTH:
                    problem = f"may have a name of at most {MAX_NAMESPACE_LENGTH} characters"
                    refuse(f"{field}[{index}]", problem)
                preface = rest.get("description")
                for position, member in enumerate(members):
                    member_field = f"{field}[{index}].tools[{position}]"
                    names |= _read_tool(chat, member, member_field, namespace, preface)
                    preface = None  # the first of them describes the namespace
            case _:
                names |= _read_tool(chat, tool, f"{field}[{index}]")
    return names


def _read_tool(
    chat: Translation,
    tool: object,
    field: str,
    namespace: str | None = None,
    preface: object = None,
) -> dict[str, ToolName]:
    match tool:
        case {"type": "function" | "custom" as kind, "name": str(name), **rest}:
            pass
        case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
            chat.left_out.append(kind)
            return {}
        case _:
            refuse(field, "must have a type and a name, and tools too if it is a namespace")
    full_name = str(function_name({"namespace": namespace, "name": name}))
    paragraphs = [text for text in (preface, rest.get("description")) if text is not None]
    if not all(isinstance(text, str) for text in paragraphs):
        refuse(field, "must have a string as its description")
    parameters = CUSTOM_PARAMETERS if kind == "custom" else rest.get("parameters")
    match rest.get("format"):
        case {"type": "grammar", "syntax": str(syntax), "definition": str(grammar)}:
            paragraphs.append(f"Its input must match this {syntax} grammar:\n{grammar}")
            chat.unenforced.append(f"tool {full_name}: the grammar of its input")
        case None | {"type": "text"}:
            pass
        case _:
            refuse(field, "must have a format of text, or a grammar with a syntax and a definition")
    description = "\n\n".join(map(str, paragraphs)) if paragraphs else None
    chat.add_tool(field, full_name, description, parameters, rest.get("strict"))
    return {full_name: ToolName(name, namespace, kind == "custom")}


def read_tool_choice(choice: str | Json | None) -> str | Json | None:
    """Return `tool_choice` in the form of chat completions."""
    match choice:
        case None | str():
            return choice
        case {"type": "function" | "custom"}:
            return _name_function(choice)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*tools]}:
            if all(isinstance(tool, dict) for tool in tools):
                ours = [tool for tool in tools if tool.get("type") in ("function", "custom")]
                allowed = {"mode": mode, "tools": list(map(_name_function, ours))}
                return {"type": "allowed_tools", "allowed_tools": allowed}
    problem = "must name function or custom tools, since built-in ones are left out"
    raise RequestError(f"tool_choice {problem}.", "tool_choice")


def _name_function(named: Json) -> Json:
    return {"type": "function", "function": {"name": function_name(named)}}
