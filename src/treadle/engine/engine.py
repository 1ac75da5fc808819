"""The step loop: schedule, run, update."""

import time

from treadle.engine.messages import Output, Prefix, Request, Stats
from treadle.engine.pacer import Pacer
from treadle.engine.profiler import Profiler
from treadle.engine.runner import Result, Runner
from treadle.engine.scheduler import Scheduler, Work
from treadle.engine.sequence import Sequence
from treadle.engine.speculation.speculator import Speculator


class Engine:
    """Belongs to one thread at a time."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        pacer: Pacer,
        profiler: Profiler | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.speculator = speculator
        self._pacer, self._profiler = pacer, profiler
        self._num_computed_tokens = 0

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request, pulled: Prefix | None = None) -> None:
        self.scheduler.add(Sequence(request, pulled))

    def abort(self, request_id: int) -> None:
        """Does nothing if the request has already ended."""
        self.scheduler.remove(request_id)
        if self.speculator:
            self.speculator.forget(request_id)
        if self._profiler and not self.has_work:
            self._profiler.report()

    def step(self) -> list[Output]:
        start = time.perf_counter()
        plan = self.scheduler.schedule(self._pacer.tokens)
        for work in plan:
            work.sequence.started = work.sequence.started or time.monotonic()
            if work.sequence.pulled:
                self._store(work.sequence, work.sequence.pulled)
        if self.speculator:
            plan, results = self._speculate(self.speculator, plan)
        else:
            results = self.runner.run(plan)
        sizes = [work.end - work.start for work in plan]
        self._pacer.observe(sum(size for size in sizes if size > 1), time.perf_counter() - start)
        if self._profiler:
            self._profiler.count_step(start, sum(sizes) + sum(len(work.draft) for work in plan))
        return [output for output in map(self._update, plan, results) if output]

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return Stats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_free_blocks=scheduler.pool.num_free,
            num_blocks=scheduler.pool.num_blocks,
            num_preemptions=scheduler.num_preemptions,
            num_computed_tokens=self._num_computed_tokens,
            counts=self.runner.backend.counts()
            | (self.speculator.counts if self.speculator else {}),
        )

    def _speculate(
        self, speculator: Speculator, plan: list[Work]
    ) -> tuple[list[Work], list[Result]]:
        drafts = speculator.draft(plan, self.scheduler.max_num_batched_tokens - len(plan))
        plan = [
            self.scheduler.with_draft(work, draft) if draft else work
            for work, draft in zip(plan, drafts, strict=True)
        ]
        start = time.perf_counter()
        results = self.runner.run(plan)
        speculator.observe(plan, results, time.perf_counter() - start)
        return plan, results

    def _store(self, sequence: Sequence, pulled: Prefix) -> None:
        sequence.pulled, (first, contents) = None, pulled
        self.runner.write_blocks(sequence.blocks[first : first + len(contents)], contents)
        start = first * self.scheduler.block_size
        self.scheduler.complete(sequence, start, sequence.num_computed)

    def _update(self, work: Work, result: Result) -> Output | None:
        sequence = work.sequence
        sequence.prompt_scores += result.prompt_scores
        computed = work.end + max(len(result.tokens) - 1, 0)  # with the drafts that were right
        self.scheduler.complete(sequence, work.start, computed)
        self._num_computed_tokens += computed - work.start
        if work.end + len(result.tokens) < len(sequence.tokens):
            return None
        request, is_first = sequence.request, sequence.num_generated == len(result.tokens)
        output = sequence.output(result.tokens, result.scores)
        first, end = request.copies_from, request.num_portable_blocks(self.scheduler.block_size)
        if is_first and first is not None and first < end:
            output.prefix = Prefix(first, self.runner.read_blocks(sequence.blocks[first:end]))
        if output.finish_reason:
            self.abort(output.request_id)
        return output
