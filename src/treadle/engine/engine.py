"""The step loop: schedule, run, update."""

from treadle.engine.messages import Output, Request, Stats
from treadle.engine.runner import Result, Runner
from treadle.engine.scheduler import Scheduler, Work
from treadle.engine.sequence import Sequence


class Engine:
    """Belongs to one thread at a time."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self._num_computed_tokens = 0

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        self.scheduler.add(Sequence(request))

    def abort(self, request_id: int) -> None:
        """Does nothing if the request has already ended."""
        self.scheduler.remove(request_id)

    def step(self) -> list[Output]:
        plan = self.scheduler.schedule()
        results = self.runner.run(plan)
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
        )

    def _update(self, work: Work, result: Result) -> Output | None:
        sequence = work.sequence
        self.scheduler.complete(work)
        self._num_computed_tokens += work.end - work.start
        sequence.prompt_scores += result.prompt_scores
        if work.end < len(sequence.tokens):
            return None
        output = sequence.extend(result.tokens, result.scores)
        if output.finish_reason:
            self.scheduler.remove(output.request_id)
        return output
