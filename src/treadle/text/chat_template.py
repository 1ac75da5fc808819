"""Renders a conversation with the model's Jinja template, as transformers does."""

import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.checkpoint.files import read_json, read_text
from treadle.checkpoint.hub import TOOL_USE_TEMPLATE_FILE
from treadle.errors import ContextLengthError, RequestError
from treadle.text.jinja import MAX_PROMPT_LENGTH as MAX_PROMPT_LENGTH
from treadle.text.jinja import compile_template
from treadle.text.markup import CHANNELS, Markup, ToolCallFormat
from treadle.text.template_probe import TemplateProbe
from treadle.text.tokenizer import Tokenizer

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")  # values of reasoning_effort


class ChatTemplate:
    """A model's chat template, with the markup that it is found to write.

    A request with tools gets `tool_use_source`, if there is one. Where a template renders no calls,
    they are written in `call_format`, if that is given.
    """

    def __init__(
        self,
        source: str,
        named_tokens: Mapping[str, str],
        tool_use_source: str | None = None,
        call_format: ToolCallFormat | None = None,
    ) -> None:
        self._tool_use = None
        if tool_use_source is not None:
            self._tool_use = ChatTemplate(tool_use_source, named_tokens, None, call_format)
            call_format = self._tool_use.markup.tool_call_format
        self._render = compile_template(source, named_tokens)
        probe = TemplateProbe(self._render)
        self._history = probe.find_history(call_format)
        self.markup: Markup = self._history.markup
        self.renders_documents = "documents" in source
        self.renders_tools: bool = self._history.tools_place != "prompt"
        # Whether the model opens its own reasoning block, and the template has no switch for that.
        self.always_reasons = (
            self._history.reasoning_place in ("thinking", "part") and not probe.has_switch()
        )
        if other := self._tool_use:
            markup = self.markup if self.markup.has_reasoning else other.markup
            self.markup = replace(markup, tool_call_format=call_format)
            self.renders_tools = other.renders_tools

    @classmethod
    def load(
        cls,
        folder: Path | None,
        tokenizer: Tokenizer,
        override: str | None,
        call_format: ToolCallFormat | None = None,
    ) -> "ChatTemplate | None":
        """Load a checkpoint's chat template, or return None if it has none.

        `override` is the path or the text of a template to use instead. GGUF has no `folder`.
        """
        if override is None:
            sources = _named_sources(folder, tokenizer)
        # Path.is_file raises on a text that is too long for a file name.
        elif "{" in override and not os.path.isfile(override):  # noqa: PTH113
            sources = {"default": override}
        else:
            sources = {"default": read_text(Path(override).expanduser())}
        source = sources.pop("default" if "default" in sources else "tool_use", None)
        if source is None:
            return None
        return cls(source, tokenizer.named_tokens, sources.get("tool_use"), call_format)

    def render(
        self,
        conversation: list[dict[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the prompt text for a conversation, or raise RequestError if the template fails.

        The conversation must come from `normalize_messages`, and may be changed in place.
        """
        variables = dict(variables or {})
        if self._tool_use and variables.get("tools"):
            return self._tool_use.render(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=variables,
            )
        if variables.get("reasoning_effort") in EFFORTS:
            variables["reasoning_effort"] = self._nearest_effort(variables["reasoning_effort"])
        try:
            conversation, tools = self._history.adapt(conversation, variables.get("tools"))
        except RecursionError:
            problem = "The tools or a call's arguments are nested too deeply."
            raise RequestError(problem, "messages") from None
        # A continued message ends at this sentinel, whatever the template writes after it.
        sentinel = secrets.token_hex(16)
        if continue_final_message:
            content = conversation[-1]["content"]
            content += (
                sentinel if isinstance(content, str) else [{"type": "text", "text": sentinel}]
            )
            conversation[-1]["content"] = content
        context = {
            **variables,
            "tools": tools,
            "messages": conversation,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        try:
            text = self._render(context)
        except ContextLengthError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            problem = f"The chat template cannot render these messages: {error}"
            raise RequestError(problem, "messages") from None
        if not continue_final_message:
            return text
        if sentinel not in text:
            problem = "continue_final_message is set, but the template drops the final message."
            raise RequestError(problem, "continue_final_message")
        return text[: text.rindex(sentinel)]

    def _nearest_effort(self, effort: str) -> str:
        """Return the nearest of EFFORTS that the model knows, and of two such the greater."""
        return min(
            reversed(self._known_efforts or [effort]),
            key=lambda known: abs(EFFORTS.index(known) - EFFORTS.index(effort)),
        )

    @cached_property
    def _known_efforts(self) -> list[str]:
        """Return those of EFFORTS that the template does not refuse."""
        if self.markup.reasoning_format is CHANNELS:  # gpt-oss's would pass on any word
            return ["low", "medium", "high"]
        known = []
        for effort in EFFORTS:
            with suppress(Exception):
                messages = [{"role": "user", "content": "Hi"}]
                context = {"messages": messages, "tools": None, "reasoning_effort": effort}
                self._render(context)
                known.append(effort)
        return known


def _named_sources(folder: Path | None, tokenizer: Tokenizer) -> dict[str, str]:
    """Return the text of each of a checkpoint's templates by name. A lone one is `default`."""
    found = tokenizer.settings.get("chat_template")
    if folder and (folder / "chat_template.jinja").exists():
        found = read_text(folder / "chat_template.jinja")
    elif folder and (folder / "chat_template.json").exists():
        found = read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list):
        entries = (entry for entry in found if isinstance(entry, dict))
        found = {str(entry.get("name")): entry.get("template") for entry in entries}
    sources = dict(found) if isinstance(found, dict) else {"default": found}
    if folder and (folder / TOOL_USE_TEMPLATE_FILE).exists():
        sources["tool_use"] = read_text(folder / TOOL_USE_TEMPLATE_FILE)
    return {name: source for name, source in sources.items() if isinstance(source, str)}


def template_variables(
    reasoning_effort: str | None, documents: object, kwargs: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the variables that these request fields give a template, of which `kwargs` win."""
    variables: dict[str, Any] = {"documents": documents} if documents else {}
    if reasoning_effort == "none":
        variables["enable_thinking"] = False
    elif reasoning_effort:
        variables["reasoning_effort"] = reasoning_effort
    return variables | dict(kwargs or {})
