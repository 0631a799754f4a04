"""The tables of `opgraft bench`."""

import itertools
from collections.abc import Iterator, Sequence

from opgraft.benchmark.breakdown import Breakdown, GroupTime, NodeTime
from opgraft.benchmark.latency import Result, describe_shapes
from opgraft.cli.output.display import formatted, say, table
from opgraft.engine.profiles import shape_text
from opgraft.errors import listed

_MOST_NODES = 20
_MOST_INNER_NODES = 5
_MOST_GROUPS = 10
_MOST_FUSED = 3
_INPUTS = {
    "made up": "The inputs were made up; pass --inputs to time real ones.",
    "example images": "The inputs were made up from the export's example images.",
    "sample photographs": "The inputs were sample photographs; pass --inputs to time your own.",
}


def size_labels(results: Sequence[Result]) -> dict[int, str]:
    """Name each size of one table's sweep by the shapes that change."""
    shapes = {r.size: r.shapes for r in results if r.model == results[0].model}
    names = [name for name in shapes[0] if any(s[name] != shapes[0][name] for s in shapes.values())]
    return {
        size: " ".join(dict.fromkeys(shape_text(found[name]) for name in names)) or f"size {size}"
        for size, found in shapes.items()
    }


def by_table(results: Sequence[Result]) -> list[list[Result]]:
    return [list(rows) for _, rows in itertools.groupby(results, key=lambda r: r.table)]


def _latencies(results: Sequence[Result]) -> None:
    sizes, is_sweep = size_labels(results), results[-1].size > 0
    rows = [
        {
            "model": r.model,
            "shape": sizes[r.size] if is_sweep else None,
            "p50 ms": f"{r.p50_ms:.3f}",
            "p90 ms": f"{r.p90_ms:.3f}",
            "p99 ms": f"{r.p99_ms:.3f}",
            "compute ms": f"{r.compute_ms:.3f}",
            "copies ms": f"{r.copies_ms:.3f}",
            "runs/s": f"{r.runs_per_second:.1f}",
            "items/s": formatted(r.items_per_second, ".1f"),
            "speed": f"{r.speed:.2f}×" if len(results) > len(sizes) else None,
        }
        for r in results
    ]
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    table(headers, ([row[header] for header in headers] for row in rows))
    for r in results:
        several = f" over {r.samples} samples, the first with" if r.samples > 1 else ";"
        say(f"{r.model}: {r.runtime}; {r.runs} runs{several} {describe_shapes(r.shapes)}")
        for line in (*(f"images: {step}" for step in r.preparation), *filter(None, [r.advice])):
            say(f"{r.model}: {line}")
    if results[0].made_up:
        say(_INPUTS[results[0].inputs])


def _remarks(node: NodeTime) -> Iterator[str]:
    if node.added:
        yield "added by the runtime"
    if node.fused:
        yield f"fused with {listed(node.fused, _MOST_FUSED)}"
    if node.calls > 1:
        yield f"{node.calls:.0f} calls"


def _rest(items: Sequence[NodeTime | GroupTime], indent: str = "") -> list[tuple[object, ...]]:
    ms, share = sum(item.ms for item in items), sum(item.share for item in items)
    return [(f"{indent}{len(items)} more", f"{ms:.3f}", f"{share:.1%}")] if items else []


def _node_rows(nodes: Sequence[NodeTime], most: int, indent: str) -> Iterator[tuple[object, ...]]:
    for n in nodes[:most]:
        cost = f"{n.ms:.3f}", f"{n.share:.1%}"
        yield indent + n.name, *cost, n.op_type, n.module, n.provider, "; ".join(_remarks(n))
        yield from _node_rows(n.inner, _MOST_INNER_NODES, f"{indent}  ")
    yield from _rest(nodes[most:], indent)


def _breakdown(result: Result, layers: Breakdown) -> None:
    say(f"\n{result.model}, {describe_shapes(result.shapes)}: time per run, slowest first\n")
    headers = "node", "ms", "share", "operator", "module", "on", ""
    table(headers, _node_rows(layers.nodes, _MOST_NODES, ""))
    kinds = {"operator": layers.operators, "module": layers.modules, "block": layers.blocks}
    for kind, groups in kinds.items():
        rows = [(g.name, f"{g.ms:.3f}", f"{g.share:.1%}", g.nodes) for g in groups[:_MOST_GROUPS]]
        if rows:
            say("")
            # Blocks hold each other, so their times have no sum.
            rest = [] if kind == "block" else _rest(groups[_MOST_GROUPS:])
            table((kind, "ms", "share", "nodes"), [*rows, *rest])
    say(
        f"\nThe nodes add up to {layers.nodes_ms:.3f} ms, {layers.nodes_ms / layers.plain_ms:.0%} "
        f"of a plain run's {layers.plain_ms:.3f} ms. Under {layers.profiler}'s profiler, a run "
        f"takes {layers.profiled_ms:.3f} ms, so its overhead, with the machine's noise, is "
        f"{layers.overhead:+.0%}."
    )
    for line in layers.notes:
        say(f"note: {line}")
    for finding in layers.findings:
        say(f"found: {finding.message}")


def show(results: Sequence[Result]) -> None:
    for number, rows in enumerate(by_table(results)):
        if number:
            say("")
        _latencies(rows)
    for result in results:
        if result.layers:
            _breakdown(result, result.layers)
