"""Drafts change how soon tokens come, and nothing else."""

import logging
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from helpers import PADDED, PASSAGE, always_draft, edit_json
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny_models import TINY_TOKENS, save_tiny

from treadle import LLM, SamplingParams, StructuredOutputsParams
from treadle.engine.engine import Engine
from treadle.engine.messages import Request
from treadle.engine.prefill_budget import PrefillBudget
from treadle.engine.runner import RunnerOutput
from treadle.engine.scheduler import Scheduler
from treadle.engine.speculation import drafter
from treadle.engine.speculation.ngram import LONGEST_SEARCH, NgramProposer
from treadle.engine.speculation.speculator import Speculator
from treadle.errors import LoadError

# With few likely tokens, even a random model's drafts are often right.
FEW = dict.fromkeys((64, 65, 66), 12)  # a, b and c
BASE = SamplingParams(max_tokens=60, logprobs=2, logit_bias=FEW, temperature=0, seed=1)
SCHEMA = {"type": "array", "items": {"enum": ["abab", "abc"]}, "minItems": 6, "maxItems": 8}
PARAMS = [
    BASE,
    replace(BASE, temperature=0.7, top_p=0.9, n=3, prompt_logprobs=1),
    replace(BASE, temperature=1.2, top_k=2, repetition_penalty=1.1, presence_penalty=0.3),
    replace(BASE, frequency_penalty=0.2, logit_bias=FEW | {TINY_TOKENS + 9: 1}),
    replace(BASE, temperature=1, stop=["cab", "bbbbb"], n=4),
    replace(BASE, temperature=1, stop_token_ids=[66], min_tokens=20, n=4),
    replace(BASE, temperature=1, structured_outputs=StructuredOutputsParams(json=SCHEMA)),
    replace(BASE, max_tokens=3),
]
PROMPTS = [PASSAGE[: 20 * i] + "abcabbacabab" for i in range(len(PARAMS))]


def answers(llm):
    return [(own.outputs, own.prompt_logprobs) for own in llm.generate(PROMPTS, PARAMS)]


def drafting(model, **options):
    llm = LLM(model, **options)
    always_draft(llm._engine.speculator)
    return llm


def acceptance(llm):
    counts = llm._engine.stats().counters
    return counts["accepted_tokens"] / counts["draft_tokens"]


@pytest.fixture(scope="module")
def expected(tiny):
    llm = LLM(tiny, speculation=False)
    assert not llm._engine.speculator
    return answers(llm)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_num_seqs": 1}, {"max_num_batched_tokens": 23}, {"num_gpu_blocks_override": 20}],
    ids=str,
)
def test_lookups_change_no_answer(tiny, expected, options):
    llm = drafting(tiny, **options)
    assert answers(llm) == expected
    assert 0 < acceptance(llm) < 1
    stats = llm._engine.stats()
    assert stats.num_free_blocks == stats.num_blocks
    assert not llm._engine.speculator._guesses
    assert answers(llm) == expected  # from the blocks that were published


def test_a_smaller_model_changes_no_answer(tiny, expected, tmp_path):
    smaller = save_tiny(tmp_path, "qwen3", num_hidden_layers=1, vocab_size=TINY_TOKENS)
    llm = drafting(tiny, speculative_model=str(smaller), num_speculative_tokens=3)
    assert answers(llm) == expected
    assert llm._engine.speculator.draft_proposer.pass_seconds
    assert 0 < acceptance(llm) < 1


@pytest.mark.parametrize("backend", [{}, PADDED], ids=["cpu", "torch"])
def test_a_model_that_drafts_for_itself_is_always_right(tiny, backend, monkeypatch):
    """So the drafter's cache, positions and random numbers are the model's."""
    monkeypatch.setattr(NgramProposer, "chances", lambda *_: [])
    llm = drafting(tiny, speculative_model=str(tiny), num_speculative_tokens=4, **backend)
    params = SamplingParams(max_tokens=30, seed=3, ignore_eos=True)
    llm.generate(["Hello", PASSAGE[:100]], params)
    assert acceptance(llm) == 1


def test_the_drafter_moves_on_when_its_window_is_full(tiny):
    params = replace(BASE, max_tokens=drafter.WINDOW, temperature=1, ignore_eos=True, n=2)
    llm = drafting(tiny, speculative_model=str(tiny), num_speculative_tokens=3)
    plain = LLM(tiny, speculation=False)
    assert llm.generate(PASSAGE, params)[0].outputs == plain.generate(PASSAGE, params)[0].outputs


def test_a_model_with_other_tokens_is_refused(tiny, tiny_copy):
    path = tiny_copy / "tokenizer.json"
    text = path.read_text()
    for one, other in ("ab", "cd", "ef"):
        text = text.replace(f'"{one}":', "@@").replace(f'"{other}":', f'"{one}":')
        text = text.replace("@@", f'"{other}":')
    path.write_text(text)
    with pytest.raises(LoadError, match="its tokenizer is another"):
        LLM(tiny, speculative_model=str(tiny_copy))


# For each family: the layer of a donor model to take, its new name, and the other four tensors.
PREDICTORS = {
    "deepseek_v3": (
        1,
        "model.layers.3",
        [f"model.layers.3.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")],
    ),
    "ernie4_5_moe": (
        0,
        "model.mtp_block.0",
        [
            "model.mtp_emb_norm.0",
            "model.mtp_hidden_norm.0",
            "model.mtp_linear_proj.0",
            "model.norm",
        ],
    ),
}


@pytest.fixture(scope="module", params=PREDICTORS)
def predicting(request, tmp_path_factory):
    """A checkpoint with a prediction layer, and that layer as transformers computes it."""
    index, block, names = PREDICTORS[request.param]
    folder = save_tiny(tmp_path_factory.mktemp("mtp"), request.param, torch.float32)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager"
    )
    tensors, width = load_file(folder / "model.safetensors"), model.config.hidden_size
    for name, tensor in list(tensors.items()):
        if name.startswith(own := f"model.layers.{index}."):
            tensors[f"{block}.{name.removeprefix(own)}"] = tensor.clone()
    for name in names:
        shape = (width, 2 * width) if "proj" in name else (width,)
        tensors.setdefault(f"{name}.weight", torch.randn(shape) / 8 + (len(shape) == 1))
    save_file(tensors, folder / "model.safetensors")
    for_token, for_state, projection, final = (tensors[f"{name}.weight"] for name in names)

    @torch.no_grad()
    def reference(tokens, first):
        """The logits after the last token, from a reading that starts at `first`."""
        inner, ids = model.model, torch.tensor([tokens])

        def norm(x, gains):
            return torch.rms_norm(x, (width,), gains, model.config.rms_norm_eps)

        states = inner(ids[:, :-1]).last_hidden_state[:, first - 1 :]
        both = norm(inner.embed_tokens(ids[:, first:]), for_token), norm(states, for_state)
        x = torch.cat(both, -1) @ projection.T
        count = x.shape[1]
        x = inner.layers[index](
            x,
            attention_mask=torch.full((1, 1, count, count), -torch.inf).triu(1),
            position_embeddings=inner.rotary_emb(x, torch.arange(count)[None]),
        )
        return model.lm_head(norm(x, final))[0, -1].numpy()

    return folder, reference


@pytest.mark.parametrize("backend", [{}, PADDED | {"speculation": True}], ids=["cpu", "torch"])
def test_prediction_layers_match_transformers(predicting, backend, monkeypatch):
    folder, reference = predicting
    monkeypatch.setattr(NgramProposer, "chances", lambda *_: [])
    llm = drafting(folder, num_speculative_tokens=2, **backend)
    own, gaps = llm._engine.speculator.draft_proposer, []
    run = own._pass

    def check(batch, sequences, ahead):
        drawn = run(batch, sequences, ahead)
        if not ahead:
            [sequence] = sequences
            expected = reference(sequence.tokens, len(sequence.request.prompt))
            logits = np.asarray(own.forward._head(own.forward.states))[0]
            gaps.append(np.abs(logits - expected).mean())
        return drawn

    monkeypatch.setattr(own, "_pass", check)
    llm.generate("Hello", replace(BASE, max_tokens=14, temperature=1))
    assert acceptance(llm) > 0
    assert len(gaps) > 3
    assert max(gaps) < 0.01


@pytest.mark.parametrize("ranks", [1, 2])
def test_prediction_layers_change_no_answer(predicting, ranks):
    llm = drafting(predicting[0], num_speculative_tokens=2, tensor_parallel_size=ranks)
    drafted = answers(llm)
    assert llm._engine.speculator.draft_proposer.pass_seconds
    llm._engine.speculator = None
    assert drafted == answers(llm)


def test_a_checkpoint_without_its_prediction_layer_still_serves(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    llm = LLM(save_tiny(tmp_path, "deepseek_v3"))
    assert not llm._engine.speculator.draft_proposer
    assert "has no tensor model.layers.3.enorm" in caplog.text


def test_a_model_whose_prediction_layer_cannot_even_be_built_still_serves(tmp_path):
    save_tiny(tmp_path, "deepseek_v3", first_k_dense_replace=3)
    edit_json(tmp_path / "config.json", "n_routed_experts")
    assert not LLM(tmp_path)._engine.speculator.draft_proposer


@given(st.lists(st.sampled_from([0, 1, 0xD800]), min_size=2, max_size=14), st.integers(1, 13))
def test_a_lookup_continues_a_longest_match(tokens, known):
    lookup = NgramProposer(tokens[:known])
    lookup.extend(tokens[known:])
    matches = {
        (length, tokens[end])
        for end in range(1, len(tokens))
        for length in range(1, min(end, LONGEST_SEARCH) + 1)
        if tokens[end - length : end] == tokens[-length:]
    }
    assert bool(lookup.chances(1, 0)) == bool(matches)
    if matches:
        assert (max(matches)[0], *lookup.draft(1)) in matches


class Simulation:
    """A runner and a drafter on a noisy clock. A step costs 1, and `price` for each further row."""

    def __init__(self, price, repeats, drafter_chance):
        self.now, self.pass_seconds = 0.0, 0.0
        self._price, self._chance, self._random = price, drafter_chance, random.Random(0)
        self.text = self._random.choices(range(50), k=200)
        while len(self.text) < 1500:
            quotes = self._random.random() < repeats
            self.text += self.text[:200] if quotes else self._random.choices(range(50), k=200)

    def run(self, plan):
        rows = sum(work.end - work.start + len(work.draft) for work in plan)
        self.now += (1 + self._price * (rows - 1)) * self._random.uniform(0.9, 1.1)
        results = [RunnerOutput() for _ in plan]
        for (sequence, _, _, draft), result in zip(plan, results, strict=True):
            for guess in [*draft, None]:
                result.tokens.append(self.text[len(sequence.tokens)])
                sequence.append(result.tokens[-1])
                if guess != result.tokens[-1]:
                    break
        return results

    def draft(self, readings, count):
        self.now, self.pass_seconds = self.now + 0.1 * count, 0.1
        return {
            own.sequence.request.id: [
                token if self._random.random() < self._chance else 99
                for token in self.text[len(own.sequence.tokens) :][:count]
            ]
            for own in readings
        }

    def release(self, reading):
        pass


@pytest.mark.parametrize(
    ("clients", "price", "repeats", "drafter_chance", "least"),
    [
        (1, 0.05, 1, None, 3.8),  # 4.3 would be perfect
        (1, 0.05, 0, None, 0.98),
        (1, 0.9, 0, None, 0.98),
        (1, 0.9, 0.5, None, 0.98),
        (8, 1, 0.5, None, 0.98),
        (1, 0.05, 0, 0.8, 1.8),
        (1, 0.3, 0, 0.0, 0.97),
        (8, 1, 0, 0.8, 0.98),
    ],
)
def test_drafts_follow_what_pays(clients, price, repeats, drafter_chance, least, monkeypatch):
    def seconds(speculates):
        world = Simulation(price, repeats, drafter_chance)
        monkeypatch.setattr("time.perf_counter", lambda: world.now)
        speculator = Speculator(15, None if drafter_chance is None else world)
        scheduler = Scheduler(1000, 16, 8, 512, False)
        engine = Engine(
            scheduler, world, PrefillBudget(1e9), speculator=speculator if speculates else None
        )
        for id in range(clients):
            engine.add_request(Request(id, world.text[:5], SamplingParams(), 1400))
        while engine.has_unfinished_requests:
            engine.step()
        return world.now

    assert seconds(False) / seconds(True) > least
