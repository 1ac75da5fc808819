"""Tests the Python API, and what each sampling parameter does to an answer."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from tiny_models import TINY_TOKENS

from treadle import LLM, RequestError, SamplingParams

EOS = 256


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, max_model_len=200)


def generate(llm, prompt="Hello", **params):
    return llm.generate(prompt, SamplingParams(**params))[0].outputs[0]


def test_the_forms_of_a_prompt(llm):
    params = SamplingParams(temperature=0)
    [text] = llm.generate("Hello", params)
    ids = text.prompt_token_ids
    forms = ["Hello", ids, np.array(ids), {"prompt_token_ids": ids}, {"prompt": "Hello"}]
    assert [output.outputs for output in llm.generate(forms, params)] == [text.outputs] * 5
    assert llm.generate(ids, params)[0].outputs == text.outputs
    assert llm.generate([], params) == []


def test_chat_takes_one_conversation_or_several_and_writes_one_bos(llm):
    conversation = [{"role": "user", "content": "Hi"}]
    [one] = llm.chat(conversation)
    assert one.prompt == "<s>[user]Hi</s>[assistant]"
    assert one.prompt_token_ids.count(257) == 1
    assert [output.prompt for output in llm.chat([conversation] * 2)] == [one.prompt] * 2


def test_repetition_penalty_matches_transformers(llm, tiny):
    [output] = llm.generate(
        "Hello",
        SamplingParams(temperature=0, repetition_penalty=1.5, max_tokens=40, ignore_eos=True),
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    expected = reference.generate(
        torch.tensor([output.prompt_token_ids]),
        max_new_tokens=40,
        repetition_penalty=1.5,
        eos_token_id=None,
        suppress_tokens=list(range(TINY_TOKENS, 301)),
    )
    assert output.prompt_token_ids + output.outputs[0].token_ids == expected[0].tolist()


def test_presence_and_frequency_penalties_follow_their_formula(llm):
    penalties = {"presence_penalty": -1.5, "frequency_penalty": 0.4}
    output = generate(llm, temperature=0, max_tokens=60, logprobs=100, ignore_eos=True, **penalties)
    counts = Counter()
    for token, entries in zip(output.token_ids, output.logprobs, strict=True):
        adjusted = {
            id: entry.logprob + 1.5 * (id in counts) - 0.4 * counts[id]
            for id, entry in entries.items()
            if id < TINY_TOKENS
        }
        assert token == max(adjusted, key=adjusted.get)
        counts[token] += 1
    assert max(counts.values()) > 1


def test_how_an_answer_ends(llm):
    def ending(**params):
        output = generate(llm, max_tokens=5, **params)
        return len(output.token_ids), output.finish_reason, output.stop_reason

    assert ending(logit_bias={EOS: 100}) == (1, "stop", None)
    assert ending(logit_bias={EOS: 100}, min_tokens=3) == (4, "stop", None)
    assert ending(logit_bias={EOS: 100}, ignore_eos=True) == (5, "length", None)
    assert ending(logit_bias={0: 100}, stop_token_ids=[0], ignore_eos=True) == (1, "stop", 0)
    assert ending(logit_bias={0: 100}, stop="!!") == (2, "stop", "!!")
    assert ending(logit_bias={0: 100}, stop="!!", min_tokens=4) == (4, "stop", "!!")
    assert (
        generate(llm, logit_bias={0: 100}, stop="!!", include_stop_str_in_output=True).text == "!!"
    )
    assert generate(llm, logit_bias={0: 100}, stop="!!!?", max_tokens=3).text == "!!!"


def test_no_cap_runs_to_the_end_of_the_context(llm):
    output = generate(llm, max_tokens=None, ignore_eos=True)
    assert (len(output.token_ids), output.finish_reason) == (195, "length")


def test_choices_differ_and_each_depends_only_on_its_seed_and_index(llm):
    def choices(n, seed):
        [output] = llm.generate("Hello", SamplingParams(n=n, seed=seed))
        return [tuple(choice.token_ids) for choice in output.outputs]

    assert len({*choices(4, 1), *choices(4, 2)}) == 8
    assert choices(4, 1)[:2] == choices(2, 1)


def test_padding_ids_are_never_sampled(llm):
    params = SamplingParams(temperature=5, n=8, max_tokens=150, ignore_eos=True)
    tokens = [id for choice in llm.generate("Hello", params)[0].outputs for id in choice.token_ids]
    assert 250 < max(tokens) < TINY_TOKENS


def test_one_bad_prompt_runs_nothing(llm):
    before = llm._engine.stats()
    with pytest.raises(RequestError, match="maximum context length is 200"):
        llm.generate(["Hello", "x" * 200])
    assert llm._engine.stats() == before


@pytest.mark.parametrize(
    "params",
    [{"temperature": float("nan")}, {"top_k": 1.5}, {"n": None}, {"top_p": "1"}, {"stop": [3]}],
    ids=str,
)
def test_params_of_the_wrong_type(params):
    with pytest.raises(RequestError, match=next(iter(params))):
        SamplingParams(**params)
