"""The scheduler and block pool, around a stand-in model that reads its context from the cache."""

from collections import Counter
from itertools import compress
from types import SimpleNamespace

from helpers import always_draft
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import SamplingParams
from treadle.backends.base import TokenLogprobs
from treadle.engine.engine import Engine
from treadle.engine.messages import Request
from treadle.engine.prefill_budget import LEAST_TOKENS, PrefillBudget
from treadle.engine.runner import RunnerOutput
from treadle.engine.scheduler import Scheduler
from treadle.engine.speculation.speculator import Speculator

BLOCK = 4


def next_token(context):
    return hash(tuple(context)) % 3


class CheckingRunner:
    """A slot holds the whole prefix that was computed into it, so any wrong reuse shows."""

    backend = SimpleNamespace(counts=dict)

    def __init__(self):
        self.slots, self.most_rows = {}, 0

    def run(self, plan):
        results = []
        for sequence, start, end, draft in plan:
            tokens = [*sequence.tokens[:end], *draft]
            slots = [(sequence.blocks[p // BLOCK], p % BLOCK) for p in range(len(tokens))]
            prefixes = [(sequence.request.cache_salt, *tokens[: p + 1]) for p in range(len(tokens))]
            self.slots.update(zip(slots[start:], prefixes[start:], strict=True))
            assert [self.slots[slot] for slot in slots] == prefixes
            result = RunnerOutput()
            for p in range(max(start, sequence.first_logits_position), len(tokens)):
                if p + 1 < len(sequence.request.prompt):
                    result.prompt_logprobs.append(TokenLogprobs(0, p, []))
                elif tokens[: p + 1] == sequence.tokens:
                    result.tokens.append(next_token(sequence.tokens))
                    sequence.append(result.tokens[-1])
            results.append(result)
        self.most_rows = max(self.most_rows, sum(w.end - w.start + len(w.draft) for w in plan))
        return results


def make_engine(blocks=64, seqs=8, budget=64, caching=True, speculator=None):
    scheduler = Scheduler(blocks, BLOCK, seqs, budget, caching)
    return Engine(scheduler, CheckingRunner(), PrefillBudget(60), speculator=speculator)


def request(id, prompt, max_tokens=1, salt="", scored=False):
    params = SamplingParams(prompt_logprobs=0 if scored else None)
    return Request(id, list(prompt), params, max_tokens, cache_salt=salt)


def drain(engine):
    outputs = []
    for _ in range(5000):
        if not engine.has_unfinished_requests:
            return outputs
        outputs += engine.step()
    raise AssertionError("the engine does not finish")


arrivals = st.tuples(
    st.builds(
        lambda shared, own: [0] * shared + own,
        st.integers(0, 16),
        st.lists(st.integers(0, 1), min_size=1, max_size=8),
    ),
    st.integers(1, 16),
    st.sampled_from(["", "", "salt"]),
    st.booleans(),
)
events = st.lists(
    st.one_of(arrivals, arrivals, st.integers(0, 20), st.none()), min_size=10, max_size=60
)


@settings(max_examples=300)
@given(
    events, st.integers(10, 24), st.integers(1, 8), st.integers(1, 40), st.booleans(), st.booleans()
)
def test_random_arrivals_and_aborts(events, blocks, seqs, budget, caching, drafts):
    engine = make_engine(
        blocks, seqs, budget, caching, always_draft(Speculator(6)) if drafts else None
    )
    scheduler = engine.scheduler
    requests, aborted, outputs = [], set(), []
    for event in events:
        if isinstance(event, tuple):
            requests.append(request(len(requests), *event))
            engine.add_request(requests[-1])
        elif event is not None and event < len(requests):
            engine.abort_request(event)
            aborted.add(event)
        else:
            fresh = engine.step()
            assert engine.runner.most_rows <= budget
            assert not aborted & {output.request_id for output in fresh}
            outputs += fresh
        held = Counter(b for sequence in scheduler.running.values() for b in sequence.blocks)
        assert len(held) + scheduler.pool.num_free == blocks
        assert len(scheduler.running) <= seqs
        assert not any(sequence.blocks for sequence in scheduler.waiting.values())
    outputs += drain(engine)

    assert sorted(scheduler.pool.allocate() for _ in range(blocks)) == list(range(blocks))
    for asked in requests:
        if asked.id in aborted:
            continue
        expected = list(asked.prompt)
        for _ in range(asked.max_tokens):
            expected.append(next_token(expected))
        own = [output for output in outputs if output.request_id == asked.id]
        assert asked.prompt + [token for output in own for token in output.tokens] == expected
        scored = [score.rank for output in own for score in output.prompt_logprobs]
        assert scored == list(
            range(len(asked.prompt) - 1) if asked.params.prompt_logprobs == 0 else []
        )


def test_requests_that_arrive_together_compute_their_prefix_once():
    engine = make_engine(budget=1000)
    for id in range(8):
        engine.add_request(request(id, range(41)))
    assert [output.num_cached_tokens for output in drain(engine)] == [0] + [40] * 7
    assert engine.stats().num_computed_tokens == 41 + 7


def test_a_long_prompt_does_not_stall_running_requests():
    engine = make_engine(budget=8)
    engine.add_request(request(0, [1], max_tokens=50))
    engine.add_request(request(1, range(100)))
    for _ in range(10):
        assert [output.request_id for output in engine.step()] == [0]


def test_chunks_are_sized_by_time_only_while_answers_stream(monkeypatch):
    """On a clock where a step costs 50 ms, and a token from 1 ms to 5 ms as its context grows."""
    steps = []

    class SlowRunner:
        def run(self, plan):
            steps.append(
                0.05 + sum(1 + p / 1000 for _, a, b, _ in plan for p in range(a, b)) / 1000
            )
            done = [work.end == len(work.sequence.tokens) for work in plan]
            for work in compress(plan, done):
                work.sequence.append(0)
            return [RunnerOutput([0] * own) for own in done]

    monkeypatch.setattr("time.perf_counter", lambda: sum(steps))
    engine = Engine(Scheduler(3000, BLOCK, 8, 512, False), SlowRunner(), PrefillBudget(0.4))
    engine.add_request(request(0, [1], max_tokens=10_000))
    engine.step()
    engine.add_request(request(1, range(4000)))
    while [output.request_id for output in engine.step()] == [0]:
        pass
    assert all(0.3 < seconds < 0.5 for seconds in steps[2:-1])

    engine.abort_request(0)
    steps.clear()
    engine.add_request(request(2, range(4000)))
    drain(engine)
    assert len(steps) == 8


def test_a_model_too_slow_for_the_target_still_reads_its_prompts():
    pacer = PrefillBudget(0.4)
    pacer.observe(64, 30)
    assert pacer.tokens == LEAST_TOKENS


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    engine = make_engine(blocks=8)

    def cached_tokens(first_token):
        engine.add_request(request(0, [first_token] * 13))
        return drain(engine)[0].num_cached_tokens

    assert [cached_tokens(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 12, 0, 12, 4]


def test_blocks_are_reused_before_new_memory_is_touched():
    engine = make_engine(caching=False)
    for id in range(5):
        engine.add_request(request(id, [id] * 10))
        drain(engine)
    assert {block for block, _ in engine.runner.slots} == {0, 1, 2}
