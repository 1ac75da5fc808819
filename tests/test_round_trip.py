"""Checks that whatever is parsed from an answer, sent back as history, renders as it was written.

Each family's turns are spelt out here, so that they do not depend on Treadle's own descriptions.
"""

import json
from dataclasses import replace
from typing import NamedTuple

import pytest
from chat_templates import template_path
from test_parsers import parse

from treadle.frontend import Frontend
from treadle.text.chat_template import ChatTemplate
from treadle.text.markup import Tool
from treadle.text.tokenizer import Tokenizer

PROPERTIES = {
    "code": {"type": "string", "description": "A postal code."},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "Which days."},
    "place": {"type": "string", "description": "A name."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
FUNCTION = {"name": "sound", "description": "Finds a depth.", "parameters": PARAMETERS}
PLACE = 'Å <"bay">'
ARGUMENTS = {"code": "12", "days": [1, 2], "place": PLACE}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
OBJECT = f'{{"name": "sound", "arguments": {JSON}}}'


class Spelling(NamedTuple):
    """Says how a family writes a turn."""

    call: str
    separator: str = ""
    around_calls: str = "@"
    after_words: str = ""
    thought: str = ""  # what precedes the words, with the reasoning "Hm." if it has any
    around_words: str = "@"
    before_answer: str = ""

    def write(self, words, num_calls):
        """Return the text of a turn with these words and this many calls."""
        if not num_calls:
            return self.thought + self.before_answer + words
        words = words and self.around_words.replace("@", words) + self.after_words
        calls = self.separator.join([self.call] * num_calls)
        return self.thought + words + self.around_calls.replace("@", calls)


def each_argument(form):
    """Return the arguments, each in this form, with bare strings."""
    values = [("code", "12", "true"), ("days", "[1, 2]", "false"), ("place", PLACE, "true")]
    return "".join(form.format(*value) for value in values)


def deepseek(text):
    """Return a text with DeepSeek's tokens, for which it has words in parentheses."""
    for words in ("calls begin", "calls end", "call begin", "call end", "sep"):
        text = text.replace(f"({words})", f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581"))
    return text.replace("(DSML)", "\uff5cDSML\uff5c")


OPENED, UNOPENED = "Hm.\n</think>\n\n", "<think>\nHm.\n</think>\n\n"
HERMES = Spelling(f"<tool_call>\n{OBJECT}\n</tool_call>", "\n", after_words="\n")
XML_ARGUMENTS = each_argument("<parameter={}>\n{}\n</parameter>\n")
XML_CALL = f"<tool_call>\n<function=sound>\n{XML_ARGUMENTS}</function>\n</tool_call>"
XML = Spelling(XML_CALL, "\n", after_words="\n\n")
GLM_45_ARGUMENTS = each_argument("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
GLM_45 = Spelling(
    f"<tool_call>sound\n{GLM_45_ARGUMENTS}</tool_call>", "\n", "@", "\n", "\n<think>Hm.</think>\n"
)
GLM_47 = Spelling(GLM_45.call.replace("\n", ""), thought="Hm.</think>")
GEMMA = Spelling(
    f'<|tool_call>call:sound{{code:<|"|>12<|"|>,days:[1,2],place:<|"|>{PLACE}<|"|>}}<tool_call|>',
    thought="<|channel>thought\nHm.\n<channel|>",
)
NEXT = "<|end|><|start|>assistant"
HARMONY = Spelling(
    f" to=functions.sound<|channel|>commentary json<|message|>{JSON}",
    thought=f"<|channel|>analysis<|message|>Hm.{NEXT}",
    around_words=f"<|channel|>commentary<|message|>@{NEXT}",
    before_answer="<|channel|>final<|message|>",
)
LFM = Spelling(
    f"sound(code='12', days=[1, 2], place='{PLACE}')",
    ", ",
    "<|tool_call_start|>[@]<|tool_call_end|>",
)
GRANITE = Spelling(OBJECT, ", ", "<|tool_call|>[@]")
LLAMA = Spelling(OBJECT.replace("arguments", "parameters"), "; ")
MISTRAL = Spelling(OBJECT, ", ", "[TOOL_CALLS] [@]")
MISTRAL_ARGS = Spelling(f"[TOOL_CALLS]sound[ARGS]{JSON}")
DEEPSEEK_CALLS = deepseek("(calls begin)@(calls end)")
R1_CALL = deepseek(f"(call begin)function(sep)sound\n```json\n{JSON}\n```(call end)")
R1 = Spelling(R1_CALL, "\n", DEEPSEEK_CALLS, thought=OPENED)
V31 = Spelling(deepseek(f"(call begin)sound(sep){JSON}(call end)"), "", DEEPSEEK_CALLS)
V32_ARGUMENTS = each_argument('<(DSML)parameter name="{0}" string="{2}">{1}</(DSML)parameter>\n')
V32 = Spelling(
    deepseek(f'<(DSML)invoke name="sound">\n{V32_ARGUMENTS}</(DSML)invoke>\n'),
    around_calls=deepseek("\n\n<(DSML)function_calls>\n@</(DSML)function_calls>"),
    thought="Hm.</think>",
)

OWN = {
    "alternating": HERMES,
    "plain": HERMES,
    "granite": GRANITE,
    "arg_tags": GLM_47,
    "deepseek_bare": V31,
    "typed_tags": V32,
    "harmony": HARMONY,
    "pythonic": LFM._replace(thought="<think>Hm.</think>"),
    "mistral_args": MISTRAL_ARGS._replace(thought="[THINK]Hm.[/THINK]"),
}
PUBLISHED = {
    name: spelling
    for names, spelling in [
        ("Qwen2.5 Qwen3-Instruct-2507 Qwen3-VL granite-4.0 granite-4.1", HERMES),
        ("Hermes-2-Pro-Llama-3-8B-tool_use Hermes-3-Llama-3.1-8B-tool_use", HERMES),
        ("ERNIE-4.5 Llama-3 Phi-3 Phi-3.5-mini-instruct Qwen2.5-VL SmolLM2 gemma-3", HERMES),
        ("Qwen3", HERMES._replace(thought=UNOPENED)),
        ("SmolLM3-3B SmolLM3-3B-unsloth", HERMES._replace(thought="<think>\nHm.\n</think>\n")),
        ("QwQ-32B DeepSeek-R1-Distill-Llama-8B", HERMES._replace(thought=OPENED)),
        ("Qwen3-Coder", XML),
        ("Qwen3.5-4B Qwen3.5-nothink Qwen3.6 Qwen3.8", XML._replace(thought=OPENED)),
        ("GLM-4.5 GLM-4.6", GLM_45),
        ("GLM-4.7-Flash", GLM_47),
        ("gemma-4-31B-it gemma-4-E2B-it", GEMMA),
        ("gpt-oss", HARMONY),
        ("granite-3.1 granite-3.3-2B-Instruct", GRANITE),
        ("Llama-3.1 Llama-3.2-3B-Instruct Llama-3.3-70B-Instruct", LLAMA),
        ("Mistral-7B-Instruct-v0.3", MISTRAL._replace(before_answer=" ")),
        ("Mistral-Nemo-Instruct-2407", MISTRAL._replace(around_calls="[TOOL_CALLS][@]")),
        ("Devstral-Small-2507", MISTRAL_ARGS),
        (
            "Mistral-Small-3.2-24B-Instruct-2506",
            Spelling(f"[TOOL_CALLS]sound[CALL_ID]#[ARGS]{JSON}"),
        ),
        ("Ministral-3-14B-Reasoning-2512", OWN["mistral_args"]),
        ("DeepSeek-R1 DeepSeek-R1-Distill-Qwen-32B", R1),
        ("DeepSeek-V3.1", V31._replace(thought="Hm.</think>")),
        ("DeepSeek-V3.2", V32),
    ]
    for name in names.split()
}
# Each is the words and the number of calls of a step, which the model takes twice, then answers.
STEPS = {"call": ("", 1), "words": ("On it.", 1), "parallel": ("", 2)}
ALL = {*STEPS, "answer"}
# The turns that a template cannot render as they were written. docs/agents.md gives the reasons.
EXCEPTIONS = {
    name: kinds
    for names, kinds in [
        ("DeepSeek-R1 DeepSeek-R1-Distill-Llama-8B DeepSeek-R1-Distill-Qwen-32B", ALL),
        ("QwQ-32B", ALL),
        ("DeepSeek-V3.1", set(STEPS)),
        ("gpt-oss", {"answer"}),
        ("Hermes-2-Pro-Llama-3-8B-tool_use Hermes-3-Llama-3.1-8B-tool_use", ALL),
        ("Llama-3.1 Llama-3.2-3B-Instruct Llama-3.3-70B-Instruct", {"parallel"}),
        ("Mistral-7B-Instruct-v0.3 Mistral-Nemo-Instruct-2407", set(STEPS)),
        ("Mistral-Small-3.2-24B-Instruct-2506", {"words"}),
    ]
    for name in names.split()
}


def frontend_of(source):
    """Return a frontend with this chat template, and a token for each byte."""
    template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer = Tokenizer.bytewise()
    return Frontend(tokenizer, template, 256, 99999, frozenset(), {}, None, template.markup, {})


def take_turn(frontend, messages, spelling, words, num_calls):
    """Append a parsed turn and its results, and return whether it renders as it was written."""

    def render(**options):
        variables = {"tools": [{"type": "function", "function": FUNCTION}], "enable_thinking": True}
        return frontend.chat_prompt(messages, variables=variables, parse_reasoning=True, **options)

    prompt = render()
    assert "Be brief." in prompt.text and "Finds a depth." in prompt.text
    if spelling.thought.startswith("Hm.") and not prompt.output_spec.thinking:
        spelling = spelling._replace(thought="")  # DeepSeek-V3.1 does not reason after a result
    written = spelling.write(words, num_calls)
    if prompt.output_spec.thinking:  # Gemma 4's prompt opens the block only after a result
        written = written.removeprefix("<|channel>thought\n")
    ids = [f"call{len(messages):03}{index:02}" for index in range(num_calls)]
    for id in ids:
        written = written.replace("#", id, 1)
    spec = replace(prompt.output_spec, markup=frontend.markup, tools=(Tool("sound", PARAMETERS),))
    reasoning, content, calls = parse(spec, written)
    assert (reasoning, content.strip()) == ("Hm." * bool(spelling.thought), words)
    assert [(name, json.loads(text)) for name, text in calls] == [("sound", ARGUMENTS)] * num_calls

    entries = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id, (name, arguments) in zip(ids, calls, strict=True)
    ]
    fields = {"content": content or None, "reasoning_content": reasoning, "tool_calls": entries}
    messages.append({"role": "assistant", **fields})
    messages += [{"role": "tool", "tool_call_id": id, "content": f"Deep {id}"} for id in ids]
    text = render(add_generation_prompt=bool(calls)).text
    assert all(f"Deep {id}" in text for id in ids)
    assert text.count("bay") >= sum(message["role"] == "tool" for message in messages)
    if not calls:
        messages.append({"role": "user", "content": "Thanks"})
        assert words in render().text
    return text.startswith(prompt.text + written)


def changed_turns(source, spelling):
    """Return the kinds of turn that a template renders otherwise than they were written."""
    frontend, changed = frontend_of(source), set()
    for kind, (words, num_calls) in STEPS.items():
        # gpt-oss ends its turn at a call, and Llama 3 begins its turn with one.
        if (spelling, kind) in [(HARMONY, "parallel"), (LLAMA, "words")]:
            continue
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        steps = [take_turn(frontend, messages, spelling, words, num_calls) for _ in range(2)]
        if not all(steps):
            changed.add(kind)
        if not take_turn(frontend, messages, spelling, "It is deep.", 0) and kind == "call":
            changed.add("answer")
    return changed


@pytest.mark.parametrize("name", [*OWN, *PUBLISHED])
def test_a_tool_loop_sent_back_is_accepted_and_renders_as_it_was_written(name):
    changed = changed_turns(template_path(name).read_text(), (OWN | PUBLISHED)[name])
    assert changed == EXCEPTIONS.get(name, set())
