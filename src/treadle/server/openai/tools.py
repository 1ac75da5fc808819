"""Reads a chat request's tools, and decides which of them the answer may or must call."""

from dataclasses import replace
from typing import Annotated, Literal

from treadle.errors import RequestError
from treadle.server.field_limits import FREE_FORM, Tools
from treadle.server.openai.body import OpenAIBody
from treadle.server.responses import Json
from treadle.text.markup import PLAIN_JSON, OutputSpec, Tool, ToolCallFormat


class ToolsBody(OpenAIBody, kw_only=True):
    """Holds the fields of a chat request that concern tools."""

    tools: Tools | None = None
    tool_choice: Annotated[Literal["none", "auto", "required"] | Json | None, FREE_FORM] = None
    parallel_tool_calls: bool | None = None

    def tool_template_variables(self) -> Json:
        """Return the variables that show the tools to the chat template, if they may be called."""
        return {"tools": self.tools} if self.tools and self.tool_choice != "none" else {}

    def apply_tool_choice(
        self, output_spec: OutputSpec, call_format: ToolCallFormat | None
    ) -> OutputSpec:
        """Return the output spec with the tools that the answer may or must call.

        `call_format` is the model's. Without one, only a required call is parsed, as plain JSON.
        """
        tools = [_parse_tool(tool, f"tools[{i}]") for i, tool in enumerate(self.tools or ())]
        single_call = self.parallel_tool_calls is False
        match self.tool_choice:
            case None | "auto" | "none" | "required":
                mode = self.tool_choice or "auto"
            case {"type": "allowed_tools", "allowed_tools": {"mode": str(mode), "tools": [*named]}}:
                tools = _select_tools(named, tools)
            case _:  # it names one function
                mode = "required"
                tools = _select_tools([self.tool_choice], tools)
                single_call = True
        must_call = mode == "required"
        if must_call and not tools:
            raise RequestError(
                "tool_choice requires a call, but there are no tools.", "tool_choice"
            )
        if mode == "none" or not tools or not (call_format or must_call):
            return output_spec
        markup = replace(output_spec.markup, tool_call_format=call_format or PLAIN_JSON)
        return OutputSpec(markup, output_spec.thinking, tuple(tools), must_call, single_call)


def _parse_tool(tool: object, field: str) -> Tool:
    """Convert a request's tool object to a Tool, or raise a RequestError that names `field`."""
    match tool:
        case {"function": {"name": str(name), **rest}} if name.isprintable() and name.strip():
            if isinstance(parameters := rest.get("parameters"), dict | None):
                return Tool(name, parameters)
    problem = "must be a function with a name, and a JSON schema if it has parameters"
    raise RequestError(f"{field} {problem}.", field)


def _select_tools(named: list[object], tools: list[Tool]) -> list[Tool]:
    """Return the tools that `tool_choice` names, once each. An unknown name is a RequestError."""
    tools_by_name = {tool.name: tool for tool in tools}
    names = dict.fromkeys(_parse_tool(entry, "tool_choice").name for entry in named)
    if missing := [name for name in names if name not in tools_by_name]:
        raise RequestError(
            f"tool_choice names {missing[0]!r}, which is not in tools.", "tool_choice"
        )
    return [tools_by_name[name] for name in names]
