"""A chat request's tools, and which of them the answer may or must call."""

from dataclasses import replace
from typing import Literal

from treadle.errors import RequestError
from treadle.server.body import Body
from treadle.server.wire import Json
from treadle.text.markup import PLAIN_JSON, CallMarkup, OutputSpec, Tool

MAX_TOOLS = 1024


class ToolsBody(Body, kw_only=True):
    tools: list[Json] | None = None  # not typed further, so that a template sees them as given
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None

    @property
    def is_constrained(self) -> bool:
        return super().is_constrained or self.tool_choice not in (None, "none", "auto")

    def template_tools(self) -> Json:
        return {"tools": self.tools} if self.tools and self.tool_choice != "none" else {}

    def with_tools(self, turn: OutputSpec, markup: CallMarkup | None) -> OutputSpec:
        if len(self.tools or ()) > MAX_TOOLS:
            raise RequestError(f"tools may hold at most {MAX_TOOLS} tools.", "tools")
        tools = [_tool(own, f"tools[{index}]") for index, own in enumerate(self.tools or ())]
        single = self.parallel_tool_calls is False
        match self.tool_choice:
            case None | "auto" | "none" | "required":
                mode = self.tool_choice or "auto"
            case {"type": "allowed_tools", "allowed_tools": {"mode": str(mode), "tools": [*named]}}:
                tools = _among(named, tools)
            case _:
                mode, tools, single = "required", _among([self.tool_choice], tools), True
        must_call = mode == "required"
        if must_call and not tools:
            raise RequestError(
                "tool_choice requires a call, but there are no tools.", "tool_choice"
            )
        if mode == "none" or not tools or not (markup or must_call):
            return turn
        own = replace(turn.markup, calls=markup or PLAIN_JSON)
        return OutputSpec(own, turn.thinking, tuple(tools), must_call, single)


def _tool(tool: object, field: str) -> Tool:
    match tool:
        case {"function": {"name": str(name), **rest}} if name.isprintable() and name.strip():
            if isinstance(parameters := rest.get("parameters"), dict | None):
                return Tool(name, parameters)
    problem = "must be a function with a name, and a JSON schema if it has parameters"
    raise RequestError(f"{field} {problem}.", field)


def _among(named: list[object], tools: list[Tool]) -> list[Tool]:
    known = {tool.name: tool for tool in tools}
    names = dict.fromkeys(_tool(own, "tool_choice").name for own in named)
    if missing := [name for name in names if name not in known]:
        raise RequestError(
            f"tool_choice names {missing[0]!r}, which is not in tools.", "tool_choice"
        )
    return [known[name] for name in names]
