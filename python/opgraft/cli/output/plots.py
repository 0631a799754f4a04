"""The charts of `opgraft bench --plot`: one row for each table, and one for each profile."""

import functools
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure, SubFigure

from opgraft.benchmark.breakdown import Breakdown, GroupTime, NodeTime
from opgraft.benchmark.latency import Result, describe_shapes
from opgraft.cli.output.display import plain
from opgraft.cli.output.timings import by_table, size_labels
from opgraft.support import files
from opgraft.verification.reports import Report

_LEAST_ERROR = 1e-9  # a logarithmic axis has no place for 0
_MOST_BARS = 12
_LONGEST_LABEL = 36
_MOST_INCHES = 300  # matplotlib draws up to 65,536 pixels


def save(figure: Figure, path: Path) -> None:
    with files.writing(path) as (file,):
        figure.savefig(file, format=path.suffix[1:].lower())


def draw_latencies(results: Sequence[Result], figure: SubFigure) -> None:
    axes, rows = figure.subplots(), range(len(results))
    compute = [result.compute_ms for result in results]
    axes.barh(rows, compute, label="compute")
    axes.barh(rows, [result.copies_ms for result in results], left=compute, label="copies")
    tails = [[0.0] * len(results), [result.p99_ms - result.p50_ms for result in results]]
    medians = [result.p50_ms for result in results]
    axes.errorbar(medians, rows, xerr=tails, fmt="k|", capsize=3, label="p50 to p99")
    axes.set_yticks(rows, [plain(result.model) for result in results], parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel("latency, ms")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)


def plot_layers(path: Path, report: Report) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, errors = figure.subplots(), [max(layer.error, _LEAST_ERROR) for layer in report.layers]
    axes.plot(errors, ".-", linewidth=0.7, markersize=4, label="each node's result")
    axes.axhline(report.tolerance or _LEAST_ERROR, color="grey", linestyle=":", label="tolerance")
    if report.culprit:
        at = report.layers.index(report.culprit)
        axes.plot(at, errors[at], "o", color="crimson", markersize=9, fillstyle="none")
        title = textwrap.fill(plain(report.culprit), 110)
        axes.set_title(title, color="crimson", fontsize=9, parse_math=False)
    axes.set(yscale="log", xlabel="node, in the graph's order", ylabel="relative RMS error")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    save(figure, path)


def _label(text: str) -> str:
    text = plain(text)
    return text if len(text) <= _LONGEST_LABEL else f"…{text[1 - _LONGEST_LABEL :]}"


def _draw_sweep(results: Sequence[Result], figure: SubFigure) -> None:
    (latency, throughput), sizes = figure.subplots(1, 2), size_labels(results)
    in_items = all(result.items_per_second is not None for result in results)
    members = len(results) // len(sizes)
    lines = []
    for rows in (results[first::members] for first in range(members)):
        tails = [[0.0] * len(rows), [r.p99_ms - r.p50_ms for r in rows]]
        latency.errorbar(list(sizes), [r.p50_ms for r in rows], yerr=tails, fmt="o-", capsize=3)
        rates = [(r.items_per_second or 0) if in_items else r.runs_per_second for r in rows]
        lines += throughput.plot(list(sizes), rates, "o-")
    latency.set_ylabel("latency, ms (p50 to p99)")
    throughput.set_ylabel(f"throughput, {'items' if in_items else 'runs'}/s")
    for axes in (latency, throughput):
        axes.set_xticks(list(sizes), map(_label, sizes.values()), rotation=20, ha="right")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    legend = throughput.legend(lines, [_label(r.model) for r in results[:members]], frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _draw_layers(result: Result, layers: Breakdown, figure: SubFigure) -> None:
    lists: dict[str, Sequence[NodeTime | GroupTime]] = {
        "node": layers.nodes,
        "operator": layers.operators,
        "module": layers.modules,
    }
    lists = {kind: items[:_MOST_BARS] for kind, items in lists.items() if items or kind == "node"}
    flagged = {name for finding in layers.findings for name in finding.nodes}
    flagged &= {node.name for node in lists["node"]}
    row = figure.subplots(1, len(lists), squeeze=False)[0]
    for axes, (kind, items) in zip(row, lists.items(), strict=True):
        colours = ["C3" if kind == "node" and item.name in flagged else "C0" for item in items]
        bars = axes.barh(range(len(items)), [item.ms for item in items], color=colours)
        axes.bar_label(bars, [f"{item.share:.0%}" for item in items], padding=2, fontsize=8)
        names = [_label(item.name) for item in items]
        axes.set_yticks(range(len(items)), names, fontsize=8, parse_math=False)
        axes.set(xlabel=f"ms by {kind}", ylim=(_MOST_BARS - 0.5, -0.5))
        axes.margins(x=0.2)
    title = f"{result.model}, {describe_shapes(result.shapes)}"[:120]
    figure.suptitle(plain(title) + " (red: in a finding)" * bool(flagged), parse_math=False)


def plot_timings(path: Path, results: Sequence[Result]) -> None:
    rows: list[tuple[float, Callable[[SubFigure], None]]] = [
        (4, functools.partial(_draw_sweep, table))
        if table[-1].size
        else (1.2 + 0.5 * len(table), functools.partial(draw_latencies, table))
        for table in by_table(results)
    ]
    rows += [(4, functools.partial(_draw_layers, r, r.layers)) for r in results if r.layers]
    heights = [height for height, _ in rows]
    width = 14 if results[0].layers else 10
    figure = Figure(figsize=(width, min(sum(heights), _MOST_INCHES)), layout="constrained")
    parts = figure.subfigures(len(rows), height_ratios=heights, squeeze=False)[:, 0]
    for part, (_, draw) in zip(parts, rows, strict=True):
        draw(part)
    save(figure, path)
