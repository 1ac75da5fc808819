"""Turns a conversation and its tools into a prompt, for every dialect."""

import re
from dataclasses import dataclass, field, replace

from treadle.errors import RequestError
from treadle.frontend import Frontend, Prompt
from treadle.server.responses import Json
from treadle.text.markup import PLAIN_JSON, OutputSpec, Tool, ToolCallFormat

# Claude Code's. Some gateways join it to the next block without a line break.
BILLING_LINE = re.compile(
    r"x-anthropic-billing-header:(?:(?: *[\w.-]+=[^;\s]*+(?:;|$))++|.*)\s*", re.M
)


@dataclass(kw_only=True)
class Chat:
    """Holds a conversation, its tools and its `tool_choice` in the form of chat completions."""

    messages: list[Json] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    variables: Json = field(default_factory=dict)  # for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def render(self, frontend: Frontend) -> Prompt:
        """Return the prompt of the messages, with the tools that its answer may call."""
        shows_tools = self.tools and self.tool_choice != "none"
        prompt = frontend.chat_prompt(
            without_billing_line(self.messages),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            variables=self.variables | ({"tools": self.tools} if shows_tools else {}),
            add_special_tokens=self.add_special_tokens,
            parse_reasoning=True,
        )
        output_spec = self._apply_tool_choice(prompt.output_spec, frontend.markup.tool_call_format)
        return replace(prompt, output_spec=output_spec)

    def _apply_tool_choice(
        self, output_spec: OutputSpec, call_format: ToolCallFormat | None
    ) -> OutputSpec:
        """Return the output spec with the tools that the answer may or must call.

        `call_format` is the model's. Without one, only a required call is parsed, as plain JSON.
        """
        tools = [parse_tool(tool, f"tools[{i}]") for i, tool in enumerate(self.tools)]
        single_call = not self.parallel_tool_calls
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


def parse_tool(tool: object, field: str) -> Tool:
    """Convert a request's tool object to a Tool, or raise a RequestError that names `field`."""
    match tool:
        case {"function": {"name": str(name), **rest}} if name.isprintable() and name.strip():
            if not isinstance(strict := rest.get("strict"), bool | None):
                raise RequestError(f"In {field}, strict must be true or false.", field)
            if isinstance(parameters := rest.get("parameters"), dict | None):
                return Tool(name, parameters, bool(strict))
    problem = "must be a function with a name, and a JSON schema if it has parameters"
    raise RequestError(f"{field} {problem}.", field)


def _select_tools(named: list[object], tools: list[Tool]) -> list[Tool]:
    """Return the tools that `tool_choice` names, once each. An unknown name is a RequestError."""
    tools_by_name = {tool.name: tool for tool in tools}
    names = dict.fromkeys(parse_tool(entry, "tool_choice").name for entry in named)
    if missing := [name for name in names if name not in tools_by_name]:
        raise RequestError(
            f"tool_choice names {missing[0]!r}, which is not a function in tools.", "tool_choice"
        )
    return [tools_by_name[name] for name in names]


def without_billing_line(messages: list[Json]) -> list[Json]:
    """Return the messages without the billing line that may open a system prompt.

    That line changes at every request, so nothing after it would be found in the prefix cache.
    """
    for index, message in enumerate(messages):
        if message.get("role") not in ("system", "developer"):
            break
        match message.get("content"):
            case str(text):
                others: list[object] = []
            case [str(text) | {"type": "text", "text": str(text)}, *others]:
                pass
            case _:
                continue
        if line := BILLING_LINE.match(text):
            parts = [rest, *others] if (rest := text[line.end() :]) else others
            kept = [message | {"content": parts}] if parts else []
            return [*messages[:index], *kept, *messages[index + 1 :]]
    return messages
