"""Checks what grammars enforce, and that none harms another request or leaves a process."""

import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import wait_until
from msgspec.structs import replace

from treadle import RequestError
from treadle import StructuredOutputsParams as Structure
from treadle.text import grammar_compiler, grammar_process, grammar_worker, lark
from treadle.text.constraint import compile_constraint
from treadle.text.grammar import write_grammar
from treadle.text.grammar_compiler import LIMITS, GrammarCompiler
from treadle.text.markup import HERMES, Markup, OutputSpec, Tool
from treadle.text.tokenizer import Tokenizer

PLAIN = OutputSpec()
EXPLOSIVE = "a?" * 40_000 + "b"  # llguidance asks for gigabytes to take one step into this
SUMS = r"""
# Sums, one to a line.
root   ::= (sum "\n"){1,3}
sum    ::= term (ws [-+] ws term)*   # left to right
term   ::= number
         | "(" ws sum ws ")"
number ::= [1-9] [0-9]{0,2} ("." [0-9]+)?
ws     ::= | " "
"""


@pytest.fixture
def compiler():
    """Return a compiler for which each byte is the token with that id."""
    return GrammarCompiler(Tokenizer.bytewise(), (), ())


def compile(compiler, spec=PLAIN, cancelled=None, **structure):
    """Return the matcher for a structure. Without one or a strict tool, it forces a call."""
    if not (structure or spec.needs_grammar):
        spec = dataclasses.replace(spec, must_call=True)
    params = Structure(**structure) if structure else None
    return compile_constraint(compiler, spec, params, "structure", True, cancelled)[0]


def accepts(matcher, text):
    """Return whether a new answer may consist of this text."""
    matcher = matcher.copy()
    for byte in text.encode():
        if not matcher.allowed_tokens()[0][byte]:
            return False
        matcher.accept_token(byte)
    return matcher.allowed_tokens()[1]


def completes(matcher, byte):
    """Add a byte to an answer, and return whether the answer is then complete."""
    matcher.accept_token(byte)
    return matcher.is_complete()


def live_processes():
    """Return the id, parent and group of each process that has not exited."""
    lines = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,pgid=,stat="], text=True)
    rows = map(str.split, lines.splitlines())
    return [tuple(map(int, ids)) for *ids, state in rows if not state.startswith("Z")]


def group_members(group):
    """Return the ids of the live processes in a process group."""
    return {pid for pid, _, pgid in live_processes() if pgid == group}


@pytest.fixture
def fork_server(compiler):
    """Start the compiler's fork server, and return its id, which is its workers' group too."""
    process, _ = compiler.start_process(write_grammar(PLAIN, Structure(regex="a")), trusted=False)
    server = os.getpgid(process._pid)
    del process
    wait_until(lambda: group_members(server) == {server})
    return server


@pytest.fixture
def low_memory_limit(monkeypatch):
    """Lower the limit on memory, so that an explosive grammar reaches it sooner."""
    monkeypatch.setattr(grammar_compiler, "LIMITS", replace(LIMITS, memory_bytes=128 << 20))


def test_an_explosive_regex_is_refused_under_a_memory_limit(tiny, tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(f"""
import resource, sys
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
from treadle import LLM, RequestError, SamplingParams, StructuredOutputsParams
llm = LLM({str(tiny)!r}, threads=1, max_model_len=64, num_gpu_blocks_override=16)
for regex in ({EXPLOSIVE!r}, "fine"):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex=regex))
    try:
        print(llm.generate("Hi", params)[0].outputs[0].text)
    except RequestError as error:
        print(error)""")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    refusal, answer = result.stdout.splitlines()
    assert "cannot be enforced: it is too complex" in refusal
    assert answer == "fine"
    assert "memory allocation" not in result.stderr


def test_a_regex_that_explodes_in_mid_answer_fails_only_its_request(compiler, low_memory_limit):
    other = compile(compiler, regex="[xy]{3}").copy()
    other.accept_token(ord("x"))
    matcher = compile(compiler, regex="[xy]{200}z" + EXPLOSIVE)
    choices = [matcher.copy(), matcher.copy()]
    for choice in choices:
        choice.accept_token(ord("x"))
    for choice in choices:
        with pytest.raises(RequestError, match=r"cannot be kept: .*too complex"):
            for byte in b"x" * 199 + b"za":
                completes(choice, byte)
                choice.allowed_tokens()
    assert [completes(other, byte) for byte in b"yx"] == [False, True]


def test_an_answer_that_meets_a_limit_of_llguidance_fails_instead_of_ending(compiler):
    matcher = compile(compiler, regex="[xy]{200}z" + "a?" * 2000 + "b")
    with pytest.raises(RequestError, match="cannot be kept: a regex in it is too complex"):
        for byte in b"x" * 200 + b"z":
            completes(matcher, byte)
            matcher.allowed_tokens()


def test_a_compile_is_timed_unless_it_is_trusted(compiler, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "LIMITS", replace(LIMITS, compile_seconds=0.001))
    grammar = write_grammar(PLAIN, Structure(choice=[f"label {n}" for n in range(30_000)]))
    with pytest.raises(RequestError, match=r"more than 0\.001 s"):
        compiler.compile(grammar, is_json=False)
    assert accepts(compiler.compile(grammar, is_json=False, trusted=True), "label 7")


def test_masks_share_a_budget_that_each_token_adds_to(compiler, monkeypatch):
    def follow_answers(token_seconds):
        limits = replace(LIMITS, token_seconds=token_seconds, burst_seconds=0.05)
        monkeypatch.setattr(grammar_compiler, "LIMITS", limits)
        matcher = compile(compiler, regex="[ab]{1,9000}")
        return accepts(matcher, "ab" * 4500)

    assert follow_answers(LIMITS.token_seconds)
    with pytest.raises(RequestError, match="ms a token"):
        follow_answers(1e-9)


def test_cancelling_kills_a_compile_that_would_never_end(compiler, fork_server, monkeypatch):
    cancelled = threading.Event()

    def stop_worker(text):
        """Stand in for the tokenizer, which the worker calls in the middle of its compile."""
        [worker] = group_members(fork_server) - {fork_server}
        os.kill(worker, signal.SIGSTOP)
        cancelled.set()
        return list(text.encode())

    monkeypatch.setattr(compiler, "_tokenize", stop_worker)
    with pytest.raises(RequestError, match="cancelled"):
        compile(compiler, cancelled=cancelled, choice=[f"label {n}" for n in range(30_000)])
    wait_until(lambda: group_members(fork_server) == {fork_server})


def test_a_token_is_accepted_without_waiting_for_the_next_mask(compiler, monkeypatch):
    """A forced text's mask needs the tokenizer, which only a caller that waits for it runs."""
    tokenize, texts = compiler._tokenize, []
    monkeypatch.setattr(compiler, "_tokenize", lambda text: texts.append(text) or tokenize(text))
    matcher = compile(compiler, regex="aforced|bother")
    first, second = matcher.copy(), matcher.copy()
    assert not completes(first, ord("a"))
    assert texts == []
    second.accept_token(ord("b"))
    assert [np.flatnonzero(m.allowed_tokens()[0]).tolist() for m in (second, first)] == [
        [ord("o")],
        [ord("f")],
    ]
    assert len(texts) == 2


def test_a_token_is_sent_without_waiting_for_the_worker(compiler, fork_server):
    matcher = compile(compiler, regex="a|bc")
    first, second = matcher.copy(), matcher.copy()
    [worker] = group_members(fork_server) - {fork_server}
    os.kill(worker, signal.SIGSTOP)
    first.accept_token(ord("a"))
    os.kill(worker, signal.SIGCONT)
    second.accept_token(ord("b"))
    assert (first.is_complete(), second.is_complete()) == (True, False)


def test_a_token_that_the_grammar_refuses_fails_only_its_answer(compiler):
    matcher = compile(compiler, regex="ab")
    wrong, right = matcher.copy(), matcher.copy()
    wrong.accept_token(ord("x"))
    assert [completes(right, byte) for byte in b"ab"] == [False, True]
    for ask in (wrong.is_complete, wrong.allowed_tokens):
        with pytest.raises(RequestError, match="cannot be kept"):
            ask()


def test_a_stopped_worker_fails_its_request(compiler, fork_server, monkeypatch):
    matcher = compile(compiler, regex="a+")
    [worker] = group_members(fork_server) - {fork_server}
    os.kill(worker, signal.SIGSTOP)
    monkeypatch.setattr(grammar_process, "MAX_WAIT_SECONDS", 0)
    with pytest.raises(RequestError, match="has not answered"):
        completes(matcher, ord("a"))
    wait_until(lambda: group_members(fork_server) == {fork_server})


def test_answers_and_compiles_outlive_the_fork_server(compiler, fork_server):
    matcher = compile(compiler, regex="ab")
    os.kill(fork_server, signal.SIGKILL)
    assert accepts(compile(compiler, regex="cd"), "cd")
    assert accepts(matcher, "ab")


def test_a_worker_lives_only_while_it_is_needed(compiler, fork_server, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "MAX_IDLE_PROCESSES", 3)
    monkeypatch.setattr(grammar_compiler, "QUICK_COMPILE_SECONDS", 60)
    waiting = [compile(compiler, regex=f"[ab]{n}") for n in range(20)]
    wait_until(lambda: len(group_members(fork_server)) == 1 + 3)
    assert all(accepts(matcher, f"a{n}") for n, matcher in enumerate(waiting))
    wait_until(lambda: group_members(fork_server) == {fork_server})


def test_a_slow_grammar_is_never_compiled_again(compiler, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "MAX_IDLE_PROCESSES", 0)
    monkeypatch.setattr(grammar_compiler, "QUICK_COMPILE_SECONDS", -1)
    matcher = compile(compiler, regex="a|b")
    monkeypatch.delattr(GrammarCompiler, "start_process")
    assert [accepts(matcher, text) for text in "abc"] == [True, True, False]


def test_threads_compile_at_once(compiler):
    with ThreadPoolExecutor(4) as pool:
        matchers = list(pool.map(lambda n: compile(compiler, regex=f"n{n}"), range(24)))
    assert all(accepts(matcher, f"n{n}") for n, matcher in enumerate(matchers))


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "pass"])
def test_no_process_outlives_the_parent(ending):
    script = f"""
import os, signal
from treadle.text.grammar_process import ForkServer
server = ForkServer([b"a", b"\\xff<[1]>"])
connection, worker = server.fork()
print(os.getpgid(worker), flush=True)
os.kill(worker, signal.SIGSTOP)  # so that it is as deaf as one that is busy
{ending}"""
    group = int(subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE).stdout)
    wait_until(lambda: not group_members(group))


def test_the_fork_server_imports_no_engine_and_has_one_thread():
    imports = grammar_process.FORK_SERVER_SCRIPT.rpartition("\n")[0]
    script = f"{imports}\nimport threading\nprint(threading.active_count(), *sys.modules)"
    num_threads, *modules = subprocess.check_output([sys.executable, "-c", script]).split()
    assert int(num_threads) == 1
    assert not {b"numpy", b"tokenizers", b"treadle.engine"} & set(modules)


@pytest.mark.parametrize("count", [2100, 30_000])
def test_thousands_of_labels_work_to_the_end(compiler, count):
    labels = [f"label {n}" for n in range(count)]
    matcher = compile(compiler, choice=labels)
    assert all(accepts(matcher, label) for label in labels[:: count // 20])
    assert not accepts(matcher, f"label {count}")


def test_thousands_of_tools_and_hundreds_of_optional_keys_work_to_the_end(compiler):
    tools = tuple(Tool(f"f{n}", None) for n in range(2100))
    spec = OutputSpec(Markup(tool_call_format=HERMES), tools=tools, must_call=True)
    assert accepts(compile(compiler, spec), HERMES.format_calls([("f2099", "{}"), ("f7", "{}")]))
    keys = {f"k{n}": {"type": "null"} for n in range(600)}
    matcher = compile(compiler, json={"properties": keys, "additionalProperties": False})
    assert accepts(matcher, '{"k3": null, "k599": null}')


def test_each_step_tokenizes_a_bounded_part_of_a_forced_text(compiler, monkeypatch):
    lengths, tokenize = [], compiler._tokenize
    monkeypatch.setattr(compiler, "_tokenize", lambda t: lengths.append(len(t)) or tokenize(t))
    matcher = compile(compiler, choice=["abc" * 10_000])
    for byte in b"abcabc":
        assert np.flatnonzero(matcher.allowed_tokens()[0]).tolist() == [byte]
        matcher.accept_token(byte)
    assert max(lengths) == grammar_worker.MAX_FORCED_LENGTH
    lengths.clear()
    compile(compiler, grammar="start: " + f'"{"abc" * 2000}" <[256]> ' * 20)
    assert len(lengths) >= 20
    assert sum(lengths) < 3 * grammar_worker.MAX_FORCED_LENGTH


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (SUMS, ["1\n", "12 + (3.5-( 400 ))\n7\n"], ["1", "01\n", "1000\n", "(1\n", "1\n" * 4]),
        (SUMS.replace("\n", "\r\n"), ["(1)\n"], ["()\n"]),
        ('root ::= "yes" | "no"', ["yes", "no"], ["", "yesno"]),
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
        (
            'root ::= w "s" | "(" root ")"\nw ::= [a-z]+ | "in"+ "!"',
            ["(cats)", "inin!s"],
            ["inn!s"],
        ),
        ('root ::= "1" ws "\\n" root? # "\nws ::= [ \\n]*', ["1\n", "1 \n\n1\n"], ["1 "]),
        ('root ::= "(" root ")" | ""', ["", "(())"], ["(()"]),
        (r'root ::= "\u00e9\x41\U0001F600\t\"#" [\u00e0-\u00e2ぁ-ん]', ['éA😀\t"#の'], ["é"]),
        (r"root ::= [a&&b~~\]\\/^-]+", ["a&b~]\\/^-"], ["c"]),
        (r'root ::= [^"\n]{2} .', ["ab\n", "é雪!"], ['a"b', "a\nb"]),
        ('root ::= start a-b aB\nstart ::= "1"\na-b ::= "2"\naB ::= "3"', ["123"], ["133"]),
        ('start: NAME ("," NAME)*\nNAME: /[a-z]+/', ["a,bc"], ["a,", "A"]),
        ('?start: "::=" answer\nanswer: %json {"type": "null"}', ["::=null"], ["::=1"]),
        ('start: "[temperature=1]" # [temperature=1]', ["[temperature=1]"], [""]),
    ],
)
def test_gbnf_and_lark_are_enforced(compiler, grammar, good, bad):
    matcher = compile(compiler, grammar=grammar)
    assert [text for text in good + bad if accepts(matcher, text)] == good


@pytest.mark.parametrize("grammar", ['root ::= "a" [0-9]+', 'start: "a" /[0-9]+/'])
def test_a_grammar_follows_reasoning_and_gives_way_to_tools(compiler, grammar):
    spec = OutputSpec(Markup(True, True, HERMES), None, (Tool("f", None),))
    matcher = compile(compiler, spec, grammar=grammar)
    call = HERMES.format_calls([("f", "{}")])
    for reasoning in ("", "<think>b?</think>\n\n"):
        for answer in ("a12", "<response>\na1\n</response>", call):
            assert accepts(matcher, reasoning + answer)
        assert not accepts(matcher, reasoning + "b")


def nested_schema(depth):
    """Return the schema of arrays within arrays."""
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("structure", "cause"),
    [
        ({"regex": "("}, "a regex is invalid: unclosed group"),
        ({"regex": "a" * 999 + "[z-a]"}, "invalid character class range"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "a" * lark.MAX_GRAMMAR_LENGTH}, "longer than 2,097,152"),
        ({"choice": []}, "nothing to choose from"),
        ({"json": {"pattern": "a{2,1}"}}, "invalid repetition count range"),
        ({"json": {"enum": [1, 2**53 + 1]}}, "enum, which has an integer with too many digits"),
        ({"json": {"items": {"const": 10**30 + 1}}}, "too many digits"),
        (
            {"json": {"prefixItems": [{}], "additionalItems": False}},
            "additionalItems in its schema",
        ),
        ({"json": {"contains": {}, "x-guidance": {"lenient": True}}}, "contains in its schema"),
        ({"json": nested_schema(200)}, "nested too deeply"),
        ({"json": nested_schema(100_000)}, "nested too deeply"),
        ({"grammar": "root ::= item"}, "Rule 'item' not found"),
        ({"grammar": 'item ::= "a"'}, "Rule 'root' not found"),
        ({"grammar": '# A\nroot ::= "a"\n  | "b"{x}'}, "Expected integer at line 3"),
        ({"grammar": r'root ::= "\q"'}, r"unknown escape \q"),
        ({"grammar": "root ::= root"}, "no text fits it"),
        ({"grammar": "root ::= " + "(" * 5000}, "nested too deeply"),
        ({"grammar": "start: item"}, 'unknown name: "item"'),
        ({"grammar": "start: a\na[temperature=0.5]: /a+/"}, "temperature"),
        ({"grammar": 'start: %json {"not": {}, "x-guidance": {"lenient": true}}'}, '"not"'),
    ],
)
def test_a_refusal_gives_the_cause(compiler, structure, cause):
    with pytest.raises(RequestError, match=re.escape(cause)):
        compile(compiler, **structure)


@pytest.mark.parametrize("value", [2**53, -(2**60), 10**30])
def test_a_large_constant_that_llguidance_keeps_exactly_is_enforced(compiler, value):
    schema = {"properties": {"const": {"const": value}, "enum": {"type": "null"}}}
    assert accepts(compile(compiler, json=schema), json.dumps({"const": value}))
