"""Prints the table of `--profile`: each operation's time, against the machine's measured limits."""

import sys
import time

from treadle.backends.base import OpCost, OpTimer


class Profiler:
    """Totals an engine's steps, and reports on them each time that it becomes idle."""

    def __init__(self, timer: OpTimer) -> None:
        self._timer = timer
        self._peak_rates = timer.measure_roofline()
        self._start_time = 0.0
        self._num_steps = self._num_tokens = 0

    def record_step(self, start_time: float, num_tokens: int) -> None:
        """Add a step, which began at `start_time` by time.perf_counter, to the next report."""
        if not self._num_steps:
            self._start_time = start_time
        self._num_steps += 1
        self._num_tokens += num_tokens

    def report(self) -> None:
        """Print the table for the steps since the last report to stderr, if there were any."""
        if not (num_steps := self._num_steps):
            return
        elapsed, costs = time.perf_counter() - self._start_time, self._timer.take_costs()
        total = OpCost(*map(sum, zip(*costs.values(), strict=True)))
        rows = sorted(costs.items(), key=lambda item: -item[1].seconds)
        rows.append(("outside the kernels", OpCost(elapsed - total.seconds)))
        rows.append(("whole step", total._replace(seconds=elapsed)))
        lines = [
            f"Profile of {num_steps:,} steps of {self._num_tokens / num_steps:.1f} tokens",
            f"{'':32}{'ms':>9}{'share':>7}{'GB/s':>8}{'of limit':>9}{'GOP/s':>8}{'of peak':>9}",
            *(self._format_row(name, cost, elapsed) for name, cost in rows if cost.seconds),
        ]
        print("\n".join(lines), file=sys.stderr, flush=True)
        self._num_steps = self._num_tokens = 0

    def _format_row(self, name: str, cost: OpCost, elapsed: float) -> str:
        """Return one operation's line of the table, given the `elapsed` seconds of all steps."""
        seconds, peak = cost.seconds, self._peak_rates
        line = f"{name:32}{seconds / self._num_steps * 1e3:9.3f}{seconds / elapsed:7.1%}"
        if not cost.bytes:
            return line
        operations = cost.float_operations + cost.integer_operations
        seconds_at_peak = (
            cost.float_operations / peak.float_operations
            + cost.integer_operations / peak.integer_operations
        )
        line += f"{cost.bytes / seconds / 1e9:8.1f}{cost.bytes / peak.bytes / seconds:9.0%}"
        return line + f"{operations / seconds / 1e9:8.0f}{seconds_at_peak / seconds:9.0%}"
