"""Tests the scheduling of windows and recurrent states, with a fake model that checks them."""

from collections import Counter
from dataclasses import replace

import pytest
from helpers import always_draft
from hypothesis import given, settings
from hypothesis import strategies as st
from test_scheduler import BLOCK_SIZE, CheckingRunner, drain, events, make_request, next_token

from treadle.engine.engine import Engine
from treadle.engine.messages import KVExport
from treadle.engine.prefill_budget import PrefillBudget
from treadle.engine.scheduler import Scheduler
from treadle.engine.snapshots import SnapshotManager
from treadle.engine.speculation.speculator import Speculator


@pytest.fixture(autouse=True, scope="module")
def small_snapshots():
    """Scale the least that a snapshot must save to these tests' small blocks."""
    with pytest.MonkeyPatch.context() as patch:
        for module in "scheduler", "snapshots":
            patch.setattr(f"treadle.engine.{module}.MIN_SAVED_TOKENS", 2 * BLOCK_SIZE)
        yield


class StateCheckingRunner(CheckingRunner):
    """A fake runner whose window slots and states hold the whole prefix behind them too."""

    def __init__(self, window, has_states):
        super().__init__()
        self.window, self.has_states = window, has_states
        self.window_slots, self.states, self.logs = {}, {}, {}
        self.num_state_copies = 0

    def run(self, scheduled):
        reads, written = [], Counter()
        for sequence, start, end, draft in scheduled:
            tokens, plan = (
                (sequence.request.cache_salt, *sequence.tokens[:end], *draft),
                sequence.state,
            )
            if self.window:
                for p in range(max(start - self.window + 1, 0), end + len(draft)):
                    slot = sequence.window_blocks[p // BLOCK_SIZE], p % BLOCK_SIZE
                    reads.append((slot, tokens[: p + 2]))
                    if p >= start:
                        self.window_slots[slot] = tokens[: p + 2]
            if self.has_states:
                state = self.states[plan.source] if plan.start else tokens[:1]
                replayed = self.logs.get(plan.slot, ())[: start - plan.start]
                assert (state + replayed, plan.end) == (tokens[: start + 1], end)
                for position, slot in (*plan.snapshots, (end, plan.slot)):
                    self.states[slot] = tokens[: position + 1]
                    written[slot] += 1
                self.logs[plan.slot] = draft
                self.num_state_copies += len(plan.snapshots)
        assert all(self.window_slots[slot] == prefix for slot, prefix in reads)
        assert set(written.values()) <= {1}
        return super().run(scheduled)


def make_engine(
    window=0,
    has_states=True,
    *,
    blocks=400,
    seqs=8,
    spare=30,
    budget=64,
    caching=True,
    drafts=False,
):
    """Return an engine with room for the windows and states of `seqs` and `spare` sequences."""
    num_window_blocks = (seqs + spare) * (-(-window // BLOCK_SIZE) + 2) + -(-budget // BLOCK_SIZE)
    snapshots = SnapshotManager(
        BLOCK_SIZE, window, num_window_blocks if window else 0, seqs + spare if has_states else 0
    )
    return Engine(
        Scheduler(blocks, BLOCK_SIZE, seqs, budget, caching, snapshots),
        StateCheckingRunner(window, has_states),
        PrefillBudget(60),
        speculator=always_draft(Speculator(12)) if drafts else None,
    )


def cached_tokens(engine, prompt, *branch_positions, max_tokens=1):
    """Run one request by itself, and return how many of its tokens came from the cache."""
    request = replace(make_request(0, prompt, max_tokens), branch_positions=branch_positions)
    engine.add_request(request)
    return drain(engine)[0].num_cached_tokens


each_kind = pytest.mark.parametrize("kind", [(0, True), (6, False)], ids=["states", "windows"])


@settings(max_examples=300)
@given(
    events,
    st.sampled_from([(0, True), (1, False), (6, False), (9, False), (8, True)]),
    st.fixed_dictionaries(
        {
            "blocks": st.integers(10, 24),
            "seqs": st.integers(1, 8),
            "spare": st.integers(1, 6),
            "budget": st.integers(1, 40),
            "caching": st.sampled_from([True, True, False]),
            "drafts": st.booleans(),
        }
    ),
)
def test_random_arrivals_and_aborts(events, kind, options):
    engine, requests, aborted, outputs = make_engine(*kind, **options), [], set(), []
    for event in events:
        if isinstance(event, tuple):
            requests.append(
                replace(make_request(len(requests), *event), branch_positions=(8, event[1]))
            )
            engine.add_request(requests[-1])
        elif event is not None and event < len(requests):
            engine.abort_request(event)
            aborted.add(event)
        else:
            outputs += engine.step()
    outputs += drain(engine)

    scheduler = engine.scheduler
    for pool in scheduler.pool, scheduler.snapshots.windows, scheduler.snapshots.states:
        assert sorted(pool.allocate() for _ in range(pool.num_blocks)) == list(
            range(pool.num_blocks)
        )
    for request in (request for request in requests if request.id not in aborted):
        tokens = list(request.prompt)
        for token in (
            t for output in outputs if output.request_id == request.id for t in output.tokens
        ):
            assert token == next_token(tokens)
            tokens.append(token)
        assert len(tokens) == len(request.prompt) + request.max_tokens


@each_kind
def test_a_prompt_resumes_at_a_branch_at_the_prompts_end_and_at_the_answers(kind):
    engine, prompt = make_engine(*kind), list(range(100, 150))
    engine.add_request(replace(make_request(0, prompt, 40), branch_positions=(21,)))
    answer = [token for output in drain(engine) for token in output.tokens]
    assert cached_tokens(engine, [*prompt[:35], 7]) == 20
    assert cached_tokens(engine, [*prompt, *answer[:20], 7]) == 48
    assert cached_tokens(engine, [*prompt, *answer, 7]) == 88


@each_kind
def test_a_snapshot_is_kept_where_two_prompts_were_seen_to_part(kind):
    engine, shared = make_engine(*kind), list(range(100, 200))
    assert [cached_tokens(engine, shared + [last] * 30) for last in range(3)] == [0, 0, 100]


@each_kind
@pytest.mark.parametrize("budget", [32, 1000])
def test_requests_that_arrive_together_compute_their_prefix_once(kind, budget):
    engine = make_engine(*kind, budget=budget)
    for id in range(16):
        engine.add_request(make_request(id, [*range(100, 200), *[id] * 20]))
    drain(engine)
    assert engine.stats().num_computed_tokens == 100 + 16 * 20


@each_kind
def test_a_long_conversation_and_its_system_prompt_outlast_many_short_requests(kind):
    engine, system = make_engine(*kind, blocks=2000, seqs=2, spare=6), list(range(1000, 1200))
    for turn in range(1, 12):
        assert cached_tokens(engine, system + [5] * (20 * turn + 1), 200) == (turn > 1) * (
            180 + 20 * turn
        )
        for short in range(10):  # more snapshots than there is room for
            cached_tokens(engine, [100 + 10 * turn + short] * 13)
    assert cached_tokens(engine, [*system, 6], 200) == 200


@each_kind
@pytest.mark.parametrize(("spare", "max_tokens"), [(32, 68), (24, 140)])
def test_interleaved_chats_keep_what_their_next_turns_need(kind, spare, max_tokens):
    """Each turn adds 64 tokens. The template drops the answers, as it would their reasoning."""
    engine = make_engine(*kind, blocks=4000, seqs=8, spare=spare)
    chats = [list(range(1000, 1200)) for _ in range(8)]
    for turn in range(10):
        before = engine.stats().num_computed_tokens
        for id, chat in enumerate(chats):
            chat += [10 + id] * 24
            branches = 200, len(chat) - 24, len(chat)
            request = make_request(id, [*chat, *[7] * 5], 30)
            engine.add_request(replace(request, branch_positions=branches))
            chat += [8] * 40
        drain(engine)
        assert not turn or (engine.stats().num_computed_tokens - before) / 8 - 30 <= max_tokens


def test_an_export_gets_its_snapshot_though_earlier_branches_want_the_last_slot():
    engine = make_engine(seqs=1, spare=1)
    request = replace(make_request(0, range(100, 150)), branch_positions=(40,))
    engine.add_request(replace(request, kv_export=KVExport(0, None, None)))
    [scheduled] = engine.scheduler.schedule()
    engine.scheduler.plan_states(scheduled)
    assert [position for position, _ in scheduled.sequence.state.snapshots] == [48]


def test_a_state_that_saves_little_is_copied_only_if_a_request_waits_for_it():
    engine = make_engine()
    assert [cached_tokens(engine, range(6)) for _ in range(2)] == [0, 0]
    for id in range(2):
        engine.add_request(make_request(id, range(6)))
    assert [output.num_cached_tokens for output in drain(engine)] == [0, 4]


def test_a_window_holds_no_more_blocks_as_its_sequence_grows():
    engine = make_engine(6, False, budget=8)
    cached_tokens(engine, range(500), max_tokens=500)
    assert len({block for block, _ in engine.runner.window_slots}) <= 8


def test_drafts_cost_no_copy_of_the_state():
    copies = []
    for drafts in False, True:
        engine = make_engine(drafts=drafts)
        cached_tokens(engine, [0, 1, 2] * 10, max_tokens=200)
        copies.append(engine.runner.num_state_copies)
        assert len(engine.runner.states) <= 3
    counters = engine.stats().counters
    assert counters["draft_tokens"] > 2 * counters["accepted_tokens"] > 0
    assert copies[1] <= copies[0]
