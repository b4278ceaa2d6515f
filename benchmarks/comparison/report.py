"""The comparison's table and chart."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from onnx_classify.core.user_text import count_of

from .systems import OURS

Row = dict[str, Any]
_COLUMNS = {
    "rate": ("images/s", "{:,.0f}"),
    "p50_ms": ("p50", "{:,.2f} ms"),
    "p99_ms": ("p99", "{:,.0f} ms"),
    "failed": ("failed", "{:,}"),
    "agreement": ("agreement", "{:.1%}"),
    "ready_seconds": ("ready", "{:.1f} s"),
    "gpu_gb": ("GPU memory", "{:.1f} GB"),
    "knobs": ("settings", "{}"),
}


def _by_case(rows: list[Row]) -> dict[str, list[Row]]:
    cases = defaultdict(list)
    for row in rows:
        way = f"HTTP ({count_of(row['connections'], 'connection')})" if row["connections"] else "Folder"
        cases[f"{way}, {row['cores']} cores, {row['photos']}"].append(row)
    return cases


def table(rows: list[Row]) -> str:
    header = ["case", "system", *(title for title, _ in _COLUMNS.values())]
    lines = [
        [case, row["system"], *(style.format(row[key]) if key in row else "" for key, (_, style) in _COLUMNS.items())]
        for case, rivals in _by_case(rows).items()
        for row in rivals
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines))


def chart(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    # Of the loads that differ only in their connections, the one with the most.
    most = {(bool(r["connections"]), r["cores"], r["photos"]): r["connections"] for r in sorted(rows, key=_connections)}
    cases = _by_case([r for r in rows if most[bool(r["connections"]), r["cores"], r["photos"]] == r["connections"]])
    lines = (len(cases) + 1) // 2
    most_bars = max(map(len, cases.values()))
    figure = Figure(figsize=(11.5, 0.3 + (0.4 + 0.3 * most_bars) * lines), layout="constrained")
    figure.suptitle("Photos a second")
    for place, (case, rivals) in enumerate(cases.items(), 1):
        axes, names = figure.add_subplot(lines, 2, place), [row["system"] for row in rivals]
        colours = ["#1f6feb" if name == OURS else "#afb8c1" for name in names]
        bars = axes.barh(names, [row["rate"] for row in rivals], color=colours, height=0.7)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(case, loc="right", fontsize=10)
        axes.set(xticks=[], xmargin=0.18, ylim=(most_bars - 0.5, -0.5))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


def _connections(row: Row) -> int:
    return int(row["connections"])
