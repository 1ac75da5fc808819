"""Tests how the scheduler shares tokens, slots and blocks among calls, by seeded simulation."""

import itertools
import random
import sys
from collections import Counter, defaultdict

import pytest
from helpers import add_token
from test_scheduler import BLOCK_SIZE, drain, make_engine, next_token

from treadle.engine import scheduler as scheduler_module
from treadle.engine.messages import EngineSamplingParams, Request
from treadle.engine.runner import RunnerOutput


class Simulation:
    """Steps an engine with a fake model, and records the steps in which each call got tokens."""

    def __init__(self, checked=True, **options):
        self.engine = make_engine(**options)
        if not checked:
            self.engine.runner.run = self._run_unchecked
        self.now = 0
        self.requests = {}
        self.steps = defaultdict(list)  # by the call's name
        self.tokens = defaultdict(list)  # by request id

    @staticmethod
    def _run_unchecked(scheduled):
        results = [RunnerOutput() for _ in scheduled]
        for (sequence, _, end, _), result in zip(scheduled, results, strict=True):
            if end == len(sequence.tokens):
                add_token(result, sequence, 0)
        return results

    def call(self, name, *prompts, n=1, max_tokens=1, priority=0):
        """Add a call. A number stands for a prompt of that length, which shares no prefix."""
        group_id = len(self.requests)
        for prompt in prompts:
            tokens = [10 + len(self.requests)] * prompt if isinstance(prompt, int) else prompt
            for _ in range(n):
                id, params = len(self.requests), EngineSamplingParams()
                request = Request(
                    id, tokens, params, max_tokens, priority=priority, group_id=group_id
                )
                self.requests[id] = name, request
                self.engine.add_request(request)

    def step(self, count=1):
        for _ in range(count):
            self.now += 1
            for output in self.engine.step():
                self.steps[self.requests[output.request_id][0]].append(self.now)
                self.tokens[output.request_id] += output.tokens

    def wait_for(self, name, each_step=lambda: None):
        """Step until a call has a token, and return how many steps that took."""
        start = self.now
        while not self.steps[name]:
            assert self.now - start < 2000, f"{name} starves"
            each_step()
            self.step()
        return self.steps[name][0] - start

    def running(self):
        return Counter(self.requests[id][0] for id in self.engine.scheduler.running)


def large(**options):
    return Simulation(checked=False, **{"blocks": 50_000, "seqs": 128, "budget": 512} | options)


@pytest.mark.parametrize("num_long", [1, 5])
@pytest.mark.parametrize("delay", [0, 1, 9])
def test_a_short_prompt_passes_long_ones_and_hardly_delays_them(num_long, delay):
    sim = large()
    for index in range(num_long):
        sim.call(index, 8000)
    sim.step(delay)
    sim.call("hi", 30)
    assert sim.wait_for("hi") == 1
    sim.wait_for(num_long - 1)
    expected = [-(-(8000 * (index + 1) + 30) // 512) for index in range(num_long)]
    assert [sim.steps[index][0] for index in range(num_long)] == expected


def test_a_prompt_is_as_short_as_its_uncached_part():
    sim, chat = large(), list(range(9000))
    sim.call("first turn", chat)
    sim.wait_for("first turn")
    sim.call("long", 8000)
    sim.call("second turn", [*chat, 1, 2, 3])
    assert sim.wait_for("second turn") == 1


def test_endless_short_prompts_at_most_double_a_long_ones_time():
    sim = large()
    sim.call("long", 8000)
    assert sim.wait_for("long", lambda: [sim.call("short", 100) for _ in range(6)]) == 32


def test_a_call_with_many_prompts_takes_turns_with_others():
    sim = large()
    sim.call("batch", *[500] * 100)
    sim.call("longer", 600)
    assert sim.wait_for("longer") <= 4
    sim.call("long", 8000)
    sim.call("tiny prompts", *[8] * 1000)
    sim.step(2)
    sim.call("hi", 30)
    assert sim.wait_for("hi") == 1


@pytest.mark.parametrize(
    "options", [{}, {"budget": 64}, {"blocks": 300}, {"blocks": 300, "caching": False}], ids=str
)
def test_a_call_does_not_wait_for_anothers_choices(options):
    """The other call has every slot, every token of the budget, or every block."""
    sim = large(**options)
    sim.engine.runner.run = lambda scheduled: [
        diverging(sequence, end) for sequence, _, end, _ in scheduled
    ]

    def diverging(sequence, end):
        result = RunnerOutput()
        if end == len(sequence.tokens):
            add_token(result, sequence, sequence.request.id)
        return result

    sim.call("many", 10, n=128, max_tokens=500)
    sim.step(40)
    sim.call("hi", 1 if "budget" in options else 30, max_tokens=20)
    assert sim.wait_for("hi") == 1
    sim.step(19)
    assert sim.steps["hi"] == list(range(41, 61))


def test_slots_even_out_and_then_nobody_is_preempted():
    sim = large(seqs=12)
    for name, n in ("a", 50), ("b", 50), ("c", 2):
        sim.call(name, 3, n=n, max_tokens=100)
        sim.step(3)
    assert sim.running() == {"a": 5, "b": 5, "c": 2}
    num_preemptions = sim.engine.stats().num_preemptions
    drain(sim.engine)
    assert sim.engine.stats().num_preemptions == num_preemptions == 8


def test_calls_take_turns_at_a_single_slot():
    sim = large(seqs=1)
    sim.call("many", 3, n=128, max_tokens=5)
    sim.step(2)
    sim.call("hi", 3)
    assert sim.wait_for("hi") == 4


def test_short_prompts_pass_one_that_waits_for_room_but_not_for_ever():
    sim = large(blocks=100)
    sim.call("running", 200, max_tokens=10)
    sim.call("large", 380)
    sim.step()
    sim.call("hi", 4)
    assert sim.wait_for("hi") == 1
    assert sim.wait_for("large", lambda: sim.call("short", 8, max_tokens=10)) < 70


def test_nobody_is_preempted_for_a_prompt_that_would_still_not_fit():
    sim = large(blocks=100)
    sim.call("one", 200, max_tokens=10)
    sim.call("many", *[5] * 8, max_tokens=10)
    sim.step()
    sim.call("large", 300)
    sim.wait_for("large")
    assert sim.engine.stats().num_preemptions == 0


@pytest.mark.parametrize("options", [{"seqs": 1}, {"budget": 40}], ids=str)
def test_a_lower_priority_number_goes_first(options):
    sim = large(**options)
    for name, length, priority in ("last", 40, 3), ("b", 80, 0), ("c", 80, 0), ("a", 400, -1):
        sim.call(name, length, priority=priority)
    sim.wait_for("last")
    assert sorted(sim.steps, key=sim.steps.get) == ["a", "b", "c", "last"]


def test_the_worst_priority_is_preempted_first_and_takes_nothing_from_a_better():
    sim = large(blocks=30, seqs=4, caching=False)
    sim.call("background", 20, max_tokens=80, priority=1)
    sim.step()
    sim.call("urgent", 20, n=3, max_tokens=19)
    sim.step()
    sim.call("later", 1, priority=1)
    while not sim.engine.stats().num_preemptions:
        assert not sim.steps["later"]
        sim.step()
    assert sim.running() == {"urgent": 3}


@pytest.mark.parametrize("seed", range(40))
def test_random_calls_get_the_right_answers_soon_and_leave_nothing(seed):
    rng = random.Random(seed)
    blocks, seqs, budget = rng.randint(16, 60), rng.randint(1, 12), rng.randint(1, 40)
    sim = Simulation(blocks=blocks, seqs=seqs, budget=budget, caching=seed % 4 > 0)
    scheduler, aborted = sim.engine.scheduler, set()
    for now in itertools.count():
        if now < 60 and rng.random() < 0.3:
            prompts = [
                [0] * rng.randint(0, 30) + rng.choices(range(3), k=rng.randint(1, 12))
                for _ in range(rng.choice([1, 1, 3]))
            ]
            n, priority = rng.choice([1, 1, 2, 9]), rng.choice([0, 0, 0, -1, 1])
            sim.call(now, *prompts, n=n, max_tokens=rng.randint(1, 20), priority=priority)
        if sim.requests and now < 100 and rng.random() < 0.1:
            aborted.add(id := rng.choice(list(sim.requests)))
            sim.engine.abort_request(id)
        if now >= 60 and not sim.engine.has_unfinished_requests:
            break
        was_busy, before = sim.engine.has_unfinished_requests, sim.engine.stats()
        sim.step()
        assert sim.engine.stats().num_computed_tokens - before.num_computed_tokens >= was_busy
        in_use = {block for sequence in scheduler.running.values() for block in sequence.blocks}
        assert len(in_use) + scheduler.pool.num_free == blocks
        assert len(scheduler.running) <= seqs
        assert now < 20_000
    assert sim.engine.runner.max_rows <= budget
    assert (scheduler.pool.num_free, scheduler._queue._groups) == (blocks, {})
    for id in sim.requests.keys() - aborted:
        expected = list((request := sim.requests[id][1]).prompt)
        for _ in range(request.max_tokens):
            expected.append(next_token(expected))
        assert request.prompt + sim.tokens[id] == expected


@pytest.mark.parametrize("seed", range(20))
def test_no_call_starves_under_endless_overload(seed):
    rng = random.Random(seed)
    sim = large(blocks=rng.randint(60, 200), seqs=rng.randint(1, 16), budget=rng.randint(16, 64))

    def add_call():
        sim.call("other", rng.randint(1, 20), n=rng.choice([1, 8]), max_tokens=rng.randint(1, 10))

    for _ in range(5):
        add_call()
    sim.step(3)
    sim.call("large", 230)
    assert sim.wait_for("large", add_call) < 250


@pytest.mark.parametrize("options", [{"seqs": 1}, {"budget": 20}, {"blocks": 8}], ids=str)
def test_a_worse_priority_gets_one_call_in_eight_under_endless_overload(options):
    sim = large(**options)
    for priority in (3, 2, 1):
        sim.call(priority, 20, priority=priority)
    sim.wait_for(1, lambda: [sim.call("urgent", 20) for _ in range(2)])
    urgent = sim.steps["urgent"]
    assert [sum(now < sim.steps[name][0] for now in urgent) for name in (3, 2, 1)] == [8, 15, 22]


def count_calls(function):
    """Return how many Python and C functions are called while this one runs."""
    events = Counter()
    sys.setprofile(lambda frame, event, argument: events.update([event]))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events["call"] + events["c_call"]


@pytest.mark.parametrize("n", [1, 128])
def test_a_steps_cost_does_not_grow_with_the_queue(n):
    def cost(num_choices):
        sim = large(seqs=16)
        for index in range(num_choices // n):
            sim.call(index, 20, n=n, max_tokens=3)
        sim.step(2)
        return count_calls(lambda: sim.step(6))

    assert cost(4096) < 1.3 * cost(16 * n + 256)


def test_choices_hash_their_prompt_once_and_copy_it_only_with_a_slot(monkeypatch):
    hashed, hash_block = [], scheduler_module.hash_block
    monkeypatch.setattr(
        scheduler_module, "hash_block", lambda *args: hashed.append(args) or hash_block(*args)
    )
    sim = large(seqs=8)
    sim.call("many", 2001, n=100)
    sim.step()
    assert sum("tokens" in vars(s) for s in sim.engine.scheduler.waiting.values()) == 7
    drain(sim.engine)
    assert len(hashed) == 2000 // BLOCK_SIZE
    assert sim.engine.stats().num_computed_tokens == 2001 + 99


@pytest.mark.parametrize("is_cached", [False, True])
def test_only_the_first_choice_scores_the_prompt_and_its_output_comes_first(is_cached):
    engine, prompt = make_engine(budget=16), list(range(41))
    if is_cached:
        engine.add_request(Request(9, prompt, EngineSamplingParams(), 1))
        drain(engine)
    before = engine.stats().num_computed_tokens
    for id in range(4):
        params = EngineSamplingParams(prompt_logprobs=None if id else 0)
        engine.add_request(Request(id, prompt, params, 1, group_id=0))
    outputs = [(out.request_id, len(out.prompt_logprobs)) for out in drain(engine)]
    assert outputs == [(0, 40), (1, 0), (2, 0), (3, 0)]
    assert engine.stats().num_computed_tokens - before == 41 + 3
