"""Draws a sweep of concurrency. Needs the `plot` extra."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from treadle.measure.speed import Result

PANELS = {
    "Tokens per second": ("tokens_per_second", None),
    "First token, ms": ("first_token_ms_median", "first_token_ms_p99"),
    "Between tokens, ms": ("between_tokens_ms_median", "between_tokens_ms_p99"),
}


@matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"})
def draw(results: list[Result], path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    servers = list(dict.fromkeys(result.server for result in results))
    levels = sorted({result.concurrency for result in results})
    for axes, (title, (median, worst)) in zip(figure.subplots(1, 3), PANELS.items(), strict=True):
        for index, server in enumerate(servers):
            own = [result for result in results if result.server == server]
            for field, style in ((median, "o-"), (worst, ":")):
                if field:
                    axes.plot(levels, [getattr(r, field) for r in own], style, color=f"C{index}")
        axes.set_xscale("log")
        axes.set_xticks(levels, map(str, levels))
        axes.set_xticks([], minor=True)
        axes.set(title=title, xlabel="Clients")
        axes.grid(alpha=0.3)
        if worst:
            axes.set(yscale="log", title=f"{title} (dotted: p99)")
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_ylim(bottom=0)
            axes.legend(axes.lines, servers)
    figure.savefig(path)
