"""Checks the OpenAI API through the official client, with a real model."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from helpers import PASSAGE, SMOLLM
from serving import serve

EMOJI = "🦊𠮷 " * 6 + "🦊"


@pytest.fixture(scope="module")
def server():
    with serve(SMOLLM, max_model_len=512) as server:
        yield server


def streamed_texts(chunks):
    """Return the text in each chunk of a chat or completions stream."""
    return [
        choice.delta.content if hasattr(choice, "delta") else choice.text
        for chunk in chunks
        for choice in chunk.choices
    ]


def test_the_model_is_listed_and_healthy_and_no_other_is_served(server):
    assert [model.id for model in server.client.models.list()] == ["test"]
    assert server.client.models.retrieve("test").max_model_len == 512
    assert server.fetch("/health")[0] == 200
    with pytest.raises(openai.NotFoundError, match="model is 'test', not 'other'"):
        server.client.completions.create(model="other", prompt="Hi")


def test_chat_gives_the_same_answer_whole_and_streamed(server):
    reply = server.chat("What is the capital of France?")
    [choice] = reply.choices
    assert "Paris" in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")

    *chunks, last = server.chat(
        "What is the capital of France?", stream=True, stream_options={"include_usage": True}
    )
    assert "".join(streamed_texts(chunks)) == choice.message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]
    assert last.choices == []
    assert last.usage.total_tokens == reply.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens // 16 * 16


def test_model_is_optional_and_unknown_fields_and_nulls_are_tolerated(server):
    body = {"prompt": "Hi", "stream": True, "frobnicate": [1], "stop": None, "top_p": None}
    status, raw = server.fetch("/v1/completions", body)
    assert status == 200
    assert raw.endswith(b"}\n\ndata: [DONE]\n\n")


@pytest.mark.parametrize("max_tokens", [20, 21])  # at least one ends inside a character
def test_characters_are_never_split(server, max_tokens):
    text = server.complete(EMOJI, max_tokens=max_tokens).choices[0].text
    pieces = streamed_texts(server.complete(EMOJI, max_tokens=max_tokens, stream=True))
    assert "".join(pieces) == text
    assert "🦊" in text
    assert "\ufffd" not in text


def test_logprob_bytes_join_to_the_content(server):
    messages = [{"role": "user", "content": EMOJI}, {"role": "assistant", "content": EMOJI}]
    options = {"logprobs": True, "top_logprobs": 2, "extra_body": {"continue_final_message": True}}
    [choice] = server.chat(messages, **options).choices
    entries = choice.logprobs.content
    joined = bytes(byte for entry in entries for byte in entry.bytes)
    assert "🦊" in choice.message.content
    assert joined.decode(errors="ignore") == choice.message.content
    assert all(entry.top_logprobs[0].bytes == entry.bytes for entry in entries)
    chunks = server.chat(messages, stream=True, **options)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries

    [ended] = server.chat("What is the capital of France?", logprobs=True).choices
    assert "".join(entry.token for entry in ended.logprobs.content) == ended.message.content


def test_no_piece_of_a_stop_string_is_sent(server):
    chunks = list(server.complete("A B C D E F", stop="I J K L M N O", stream=True))
    assert "".join(streamed_texts(chunks)) == " G H "
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_stop_string_inside_a_token_keeps_what_precedes_it(server):
    [choice] = server.choices(prompt='?"', echo=True, logprobs=0, max_tokens=0)
    assert choice["logprobs"]["tokens"] == ['?"']
    chunks = server.complete('"Who?" "Why?" "How?" "When', stop='"', stream=True)
    assert "".join(streamed_texts(chunks)) == "?"


def test_echo_gives_the_logprobs_and_offsets_of_the_prompt(server):
    reply = server.complete(PASSAGE, echo=True, logprobs=2, max_tokens=1)
    [choice] = reply.choices
    logprobs = choice.logprobs
    assert choice.text.startswith(PASSAGE)
    assert len(logprobs.token_logprobs) == reply.usage.prompt_tokens + 1
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
        assert choice.text.startswith(token, offset)
    assert [
        top[token]
        for top, token in zip(logprobs.top_logprobs[1:], logprobs.tokens[1:], strict=True)
    ] == logprobs.token_logprobs[1:]
    [chunk] = server.complete(PASSAGE, echo=True, logprobs=2, max_tokens=1, stream=True)
    assert chunk.choices == reply.choices


def test_a_batch_of_token_prompts_is_scored_without_generating(server):
    reply = server.complete([[504, 3575, 282], [19], [7, 8]], echo=True, logprobs=10, max_tokens=0)
    assert [(c.index, len(c.logprobs.tokens)) for c in reply.choices] == [(0, 3), (1, 1), (2, 2)]
    assert len(reply.choices[0].logprobs.top_logprobs[1]) >= 10
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 0)


def test_batched_prompts_are_numbered_prompt_by_prompt(server):
    choices = server.complete(["1, 2,", "a b c d"], n=2, max_tokens=2).choices
    assert [(c.index, c.text) for c in choices] == [(0, " 3"), (1, " 3"), (2, " e f"), (3, " e f")]


def test_choices_may_end_at_different_steps_and_their_prompt_counts_once(server):
    options = {"temperature": 1, "seed": 1, "stop": ["e"]}
    reply = server.chat("Tell me a story.", n=8, **options)
    assert [choice.index for choice in reply.choices] == list(range(8))
    assert len({len(choice.message.content) for choice in reply.choices}) > 1
    assert reply.usage.prompt_tokens == server.chat("Tell me a story.").usage.prompt_tokens


def test_continue_final_message_extends_the_assistants_text(server):
    def reply(content):
        messages = [
            {"role": "user", "content": "Count."},
            {"role": "assistant", "content": content},
        ]
        extra = {"continue_final_message": True, "echo": True}
        return server.chat(messages, extra_body=extra).choices[0].message.content

    assert reply("1, 2, 3,").startswith("1, 2, 3, 4")
    assert reply("1, 2, 3,") == reply([{"type": "text", "text": "1, 2, 3,"}])


def test_equivalent_forms_of_a_message_give_the_same_answer(server):
    def reply(content, **assistant):
        turns = [{"role": role, "content": content} for role in ("system", "user", "tool")]
        turns.insert(2, {"role": "assistant", "content": "Hm."} | assistant)
        return server.chat(turns, max_tokens=2, logprobs=True).choices

    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    plain = reply("One\nTwo")
    assert reply(parts) == plain != reply(parts[::-1])
    assert reply(parts, tool_calls=[]) == plain
    assert reply(parts, reasoning_content="So.") == plain
    assert reply(parts, tool_calls=[call]) == reply("One\nTwo", tool_calls=[call]) != plain


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": "Hi"},
        {"role": "user", "content": ""},
        {"role": "user", "content": []},
    ],
)
def test_odd_conversations_get_an_answer(server, message):
    assert server.chat([message], max_tokens=2).usage.completion_tokens > 0


def test_max_tokens_and_the_context_limit_an_answer(server):
    reply = server.chat("Tell me a story.", max_tokens=None, max_completion_tokens=5)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (5, "length")
    uncapped = server.complete([19] * 500, max_tokens=None, extra_body={"ignore_eos": True})
    assert uncapped.usage.total_tokens == 512
    with pytest.raises(openai.BadRequestError, match="max_tokens can be at most 511, not 512"):
        server.complete("Hi", max_tokens=512)


def test_a_seed_repeats_an_answer_unless_it_is_absent_or_minus_one(server):
    def text(seed):
        reply = server.complete("Once", temperature=1, seed=seed, extra_body={"min_tokens": 16})
        return reply.choices[0].text

    assert text(7) == text(7)
    assert text(2**63 - 1) != text(-(2**63))
    assert text(None) != text(None)
    assert text(-1) != text(-1)


def test_extreme_top_k_top_p_and_min_p_are_either_off_or_greedy(server):
    def text(**extra):
        return server.complete("Once", temperature=1, seed=3, extra_body=extra).choices[0].text

    greedy = server.complete("Once").choices[0].text
    assert text(top_k=0) == text(top_k=-1) == text(top_p=1) == text() != greedy
    assert text(top_p=0) == text(top_p=1e-9) == text(top_k=1) == text(min_p=1) == greedy


def test_an_answer_is_the_same_alone_and_among_eight(server):
    def answer(_):
        return server.chat("Why is the sky blue?", logprobs=True, max_tokens=12).choices

    alone = answer(0)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(8))) == [alone] * 8


def test_a_cache_salt_keeps_prefixes_apart(server):
    def num_cached_tokens(salt):
        reply = server.complete([23] * 40, max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [num_cached_tokens(salt) for salt in ("a", "b", "a")] == [0, 0, 32]
