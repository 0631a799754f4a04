"""Tables, notes, progress and JSON. Names from users' files are shown as plain text."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from opgraft.cli.output.flags import with_flags

# Every control character but the newline, and bytes of file names that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\udc80-\udcff]")


def plain(value: object) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def say(text: object) -> None:
    print(with_flags(plain(text)))


def note(text: object) -> None:
    """Write to standard error, which keeps standard output for the result."""
    print(with_flags(plain(text)), file=sys.stderr)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        grid.add_column(header, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(plain("" if cell is None else cell)) for cell in row))
    # In a pipe, a row stays on one line for grep.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function of (label, done, total). The bar shows on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda label, done, total: bar.update(
            task, description=plain(label), completed=done, total=total
        )


def comparison_table(cases: Iterable[Any]) -> None:
    def verdict(output: Any) -> str:
        if not output.passed:
            return f"FAILED: {output.problem or f'{output.wrong} wrong'}"
        if not output.compared:
            return "random, not compared"
        counts = {"tied choice": output.ties, "unstable value": output.sensitive}
        named = (f"{name} x{counts[name]}" if name in counts else name for name in output.witnesses)
        excused = f"witness: {', '.join(named)}" if output.witnesses else ""
        if output.paired is not None:
            pairs = f"{output.paired} of {output.paired + output.unpaired} pair"
            excused = f"{pairs}; {excused}" if excused else pairs
        return f"ok ({excused})" if excused else "ok"

    def number(value: float | None) -> str | None:
        return None if value is None else f"{value:.6g}"

    def row(label: str, o: Any) -> tuple[object, ...]:
        worst = (
            (None,) * 4
            if o.index is None
            else (f"{o.error:.2e}", list(o.index), number(o.actual), number(o.expected))
        )
        cosine = None if o.cosine is None else f"{o.cosine:.6f}"
        top1 = None if o.top1 is None else f"{o.top1:.1%}"
        return label, o.name, *worst, o.precision, cosine, top1, verdict(o)

    headers = "case", "output", "worst error", "at", "got", "expected", "held to", "cosine", "top-1"
    table((*headers, "result"), (row(c.label, output) for c in cases for output in c.outputs))


ROUNDINGS = {"simulated": "simulated on the CPU, after every node", "gpu": "the GPU's own"}
_MOST_NAMES = 6


def check_summary(result: Any) -> None:
    """Show how an export or a conversion compared, and what it left in float32."""
    if result.cases:
        comparison_table(result.cases)
    if result.rounding:
        say(f"rounding: {ROUNDINGS[result.rounding]}")
    by_reason: dict[str, list[str]] = {}
    for kept in result.kept_fp32:
        where = f" in {kept.module}" if kept.module else ""
        by_reason.setdefault(kept.reason, []).append(f"{kept.node} ({kept.op_type}{where})")
    for reason, names in by_reason.items():
        more = f" and {len(names) - _MOST_NAMES} more (--json lists all)" * (
            len(names) > _MOST_NAMES
        )
        say(f"kept in float32, since {reason}: {', '.join(names[:_MOST_NAMES])}{more}")
