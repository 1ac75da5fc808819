"""Checks which template renders a conversation, and what it is given."""

import json
import logging
import shutil

import pytest
from chat_templates import template_path
from gguf_files import save_gguf
from helpers import edit_json
from serving import serve

from treadle import RequestError
from treadle.checkpoint.hub import METADATA_FILES
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.options import EngineOptions
from treadle.frontend import load_frontend
from treadle.text import markup
from treadle.text.chat_template import ChatTemplate
from treadle.text.markup import Markup
from treadle.text.messages import normalize_messages

TOOLS = [{"type": "function", "function": {"name": "sound", "description": "Finds a depth."}}]
ARGUMENTS = '{"spot": "bay"}'
CALL = {"id": "a", "type": "function", "function": {"name": "sound", "arguments": ARGUMENTS}}
QUESTION = {"role": "user", "content": "Hi"}
LOOP = [
    QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "17 metres"},
]
MESSAGES = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
ONLY_BEFORE_USER = "m.role != 'system' or messages[-1].role == 'user'"


def template_of(name):
    """Return the chat template of this name."""
    return ChatTemplate(template_path(name).read_text(), {"bos_token": "", "eos_token": ""})


def render(template, messages):
    """Return the prompt for these messages and TOOLS."""
    return template.render(normalize_messages(messages), variables={"tools": TOOLS})


def load(model, **options):
    """Return a model's frontend."""
    options = EngineOptions(**options)
    return load_frontend(Checkpoint.read(str(model), options), options, None)


def test_markup_comes_from_what_a_template_renders_and_not_from_its_source():
    comment = "{# [TOOL_CALLS] [ARGS] <|tool_call|> <function= <parameter= <think> #}"
    template = ChatTemplate(comment + template_path("hermes").read_text(), {})
    assert template.markup == Markup(tool_call_format=markup.HERMES)


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [
        ("Write <tool_call>.", markup.HERMES),
        ("Write <tool_call><function=f><parameter=k>.", markup.QWEN_XML),
        ("Write <|tool_call|>.", markup.GRANITE),
        ("List of tools: ", markup.LFM),
    ],
)
def test_a_template_that_renders_no_call_has_the_format_that_it_asks_for(instructions, expected):
    template = ChatTemplate(instructions + "{{ tools }}" + MESSAGES, {})
    assert template.markup.tool_call_format is expected
    text = render(template, LOOP)
    assert expected.format_calls([("sound", ARGUMENTS)]) in text
    assert "To call a tool" not in text


def test_a_template_that_only_lists_tools_gets_our_instructions():
    text = render(ChatTemplate("{{ tools }}" + MESSAGES, {}), [QUESTION])
    assert text.count("Finds a depth.") == text.count("<tool_call>") == 1


def test_calls_in_an_unknown_markup_are_left_to_the_template():
    source = template_path("hermes").read_text().replace("tool_call>", "use>")
    template = ChatTemplate(source, {})
    assert template.markup.tool_call_format is None
    assert f'<use>\n{{"name": "sound", "arguments": {ARGUMENTS}}}' in render(template, LOOP)


def test_reasoning_between_phrases_is_found_in_the_instructions():
    phrases = "{% if thinking %}Here is my thought process: Here is my response:{% endif %}"
    assert ChatTemplate(phrases + MESSAGES, {}).markup.reasoning_format is markup.THOUGHT_PHRASES


@pytest.mark.parametrize(
    "name",
    [
        *("deepseek_bare", "deepseek_reasoning", "hermes"),
        *("DeepSeek-V3.1", "DeepSeek-R1-Distill-Qwen-32B", "DeepSeek-R1-Distill-Llama-8B"),
    ],
)
def test_earlier_arguments_are_encoded_once(name):
    text = render(template_of(name), LOOP)
    assert text.count(ARGUMENTS) == 1
    assert '\\"' not in text


def test_no_parallel_call_is_lost_for_want_of_a_result():
    calls = [{"function": {"name": name, "arguments": "{}"}} for name in ("one", "two", "three")]
    text = render(template_of("harmony"), [QUESTION, {"role": "assistant", "tool_calls": calls}])
    assert text.count("to=functions.") == len(calls)


def test_a_tool_loop_keeps_a_system_prompt_that_its_template_would_lose():
    source = "{{ tools }}" + MESSAGES.replace("in messages", "in messages if " + ONLY_BEFORE_USER)
    text = render(ChatTemplate(source, {}), [{"role": "system", "content": "Be brief."}, *LOOP])
    assert "[user]Be brief." in text


@pytest.mark.parametrize("place", ["config", "folder", "gguf"])
def test_a_request_with_tools_gets_the_template_named_tool_use(tiny, tmp_path, place):
    model = shutil.copytree(tiny, tmp_path / "model")
    source = "For tools" + template_path("mistral_args").read_text()
    if place == "config":
        sources = {"tool_use": source, "default": MESSAGES}
        entries = [{"name": name, "template": text} for name, text in sources.items()]
        edit_json(model / "tokenizer_config.json", chat_template=entries)
    elif place == "folder":
        name = "additional_chat_templates/tool_use.jinja"
        assert name in METADATA_FILES
        (model / name).parent.mkdir()
        (model / name).write_text(source)
    else:
        key = "tokenizer.chat_template.tool_use"
        model = save_gguf(tiny, tmp_path / "a.gguf", extra=lambda w: w.add_string(key, source))
    frontend = load(model)
    assert frontend.markup.tool_call_format is markup.MISTRAL_ARGS
    assert frontend.chat_prompt(LOOP, variables={"tools": TOOLS}).text.startswith("For tools")
    without_tools = frontend.chat_prompt(LOOP).text
    assert "For tools" not in without_tools
    assert f"[TOOL_CALLS]sound[ARGS]{ARGUMENTS}" in without_tools


def test_a_template_with_no_tools_gets_them_in_a_plain_form():
    system = {"role": "system", "content": "Be brief."}
    assert render(template_of("alternating"), [system, *LOOP, QUESTION]) == (
        "[user]Be brief.\n\nYou can call these tools:\n"
        '{"name": "sound", "description": "Finds a depth."}\n\n'
        "To call a tool, answer in this form:\n"
        '<tool_call>\n{"name": "<tool name>", "arguments": <JSON object>}\n</tool_call>\n\n'
        "Its result will then be sent to you. If no tool is needed, answer as usual.\n\nHi"
        f'[assistant]<tool_call>\n{{"name": "sound", "arguments": {ARGUMENTS}}}\n</tool_call>'
        "[user]<tool_response>\n17 metres\n</tool_response>\nHi[assistant]"
    )


def test_the_plain_form_keeps_an_image_in_a_result():
    image = {"type": "image_url", "image_url": "data:,"}
    text = render(template_of("plain"), [*LOOP[:2], LOOP[2] | {"content": ["Map", image]}])
    assert text.index("<tool_response>") < text.index("'image'") < text.index("</tool_response>")


def test_the_plain_form_asks_for_the_calls_of_a_named_parser(tiny):
    frontend = load(tiny, tool_call_parser="qwen3_coder")
    text = frontend.chat_prompt(LOOP, variables={"tools": TOOLS}).text
    assert "<function=<tool name>>" in text and "<function=sound>" in text


def test_start_up_announces_the_plain_form_and_its_calls_are_served(tiny, caplog):
    written = f'<tool_call>\n{{"name": "sound", "arguments": {ARGUMENTS}}}\n</tool_call>'
    with caplog.at_level(logging.INFO, "treadle"), serve(tiny, max_model_len=512) as server:
        tokens = json.loads(server.fetch("/tokenize", {"prompt": written})[1])["tokens"]
        with server.scripted_output(tokens):
            [whole] = server.chat("Hi", tools=TOOLS, max_tokens=99).choices
        with server.scripted_output(tokens):
            [cut] = server.chat("Hi", tools=TOOLS, max_tokens=25).choices
    assert "describes them in a plain form" in caplog.text
    assert whole.message.tool_calls[0].function.arguments == ARGUMENTS
    assert (cut.finish_reason, cut.message.content or "") == ("length", "")


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "x", "index": 0},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "reasoning": "Hm."},
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
    ],
)
@pytest.mark.parametrize("fields", [{}, {"tool_calls": [CALL]}])
def test_reasoning_and_calls_may_be_parts_of_the_content(part, fields):
    use = {"type": "tool_use", "id": "a", "name": "sound", "input": json.loads(ARGUMENTS)}
    parts = [part, {"type": "redacted_thinking", "data": "x"}, "On it.", use]
    usual = {"content": "On it.", "reasoning_content": "Hm.", "tool_calls": [CALL]}
    assert normalize_messages([{"role": "assistant", "content": parts, **fields}]) == (
        normalize_messages([{"role": "assistant", **usual}])
    )


@pytest.mark.parametrize(("role", "thinking"), [("user", "Hm."), ("assistant", 7)])
def test_a_thinking_part_is_text_from_the_assistant(role, thinking):
    with pytest.raises(RequestError, match=r"messages\[0\].content\[0\]"):
        normalize_messages(
            [{"role": role, "content": [{"type": "thinking", "thinking": thinking}]}]
        )
