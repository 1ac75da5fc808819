"""Says where steps' time went, by operation, against the machine's measured limits."""

import sys
import time

from treadle.backends.base import Cost
from treadle.backends.cpu.backend import CpuBackend


class Profiler:
    """Reports on each busy spell: the steps from leaving idle until coming back."""

    def __init__(self, backend: CpuBackend) -> None:
        self._backend = backend
        self._limits = backend.measure_limits()
        self._start = 0.0
        self._steps = self._tokens = 0

    def count_step(self, start: float, tokens: int) -> None:
        if not self._steps:
            self._start = start
        self._steps += 1
        self._tokens += tokens

    def report(self) -> None:
        if not self._steps:
            return
        elapsed, costs = time.perf_counter() - self._start, self._backend.take_costs()
        kernels = Cost(*map(sum, zip(*costs.values(), strict=True)))
        rows = sorted(costs.items(), key=lambda item: -item[1].seconds)
        rows.append(("outside the kernels", Cost(elapsed - kernels.seconds)))
        rows.append(("whole step", kernels._replace(seconds=elapsed)))
        lines = [
            f"Profile of {self._steps:,} steps of {self._tokens / self._steps:.1f} tokens",
            f"{'':32}{'ms':>9}{'share':>7}{'GB/s':>8}{'of limit':>9}{'GOP/s':>8}{'of peak':>9}",
            *(self._line(name, cost, elapsed) for name, cost in rows if cost.seconds),
        ]
        print("\n".join(lines), file=sys.stderr, flush=True)
        self._steps = self._tokens = 0

    def _line(self, name: str, cost: Cost, elapsed: float) -> str:
        seconds, limits = cost.seconds, self._limits
        line = f"{name:32}{seconds / self._steps * 1e3:9.3f}{seconds / elapsed:7.1%}"
        if not cost.bytes:
            return line
        operations = cost.float_operations + cost.integer_operations
        at_peak = (
            cost.float_operations / limits.float_operations
            + cost.integer_operations / limits.integer_operations
        )
        line += f"{cost.bytes / seconds / 1e9:8.1f}{cost.bytes / limits.bytes / seconds:9.0%}"
        return line + f"{operations / seconds / 1e9:8.0f}{at_peak / seconds:9.0%}"
