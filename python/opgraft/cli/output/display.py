"""Text, tables and progress. Names from users' files are shown as plain text."""

import ast
import contextlib
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from opgraft.errors import listed

# Every control character but the newline, and bytes of file names that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\udc80-\udcff]")
_ARGUMENT = re.compile(r"`(\w+)(?:=([^`]+))?`")
ROUNDINGS = {"simulated": "simulated on the CPU, after every node", "gpu": "the GPU's own"}
_MOST_NAMES = 6

_options: dict[str, Any] = {}  # those of the running command, by their names in Python
quiet = False  # whether only notes are shown


def use_flags(parameters: Iterable[Any]) -> None:
    """Take the flags from these parameters of a command."""
    _options.clear()
    for option in parameters:
        if option.param_type_name == "option":
            name = option.opts[0].removeprefix("--").replace("-", "_")
            # A flag that can be repeated is a list in Python: `--plugin` is `plugins`.
            _options.update(dict.fromkeys([f"{name}s", name, option.name], option))


def _as_flag(match: re.Match[str]) -> str:
    name, value = match.groups()
    if name not in _options:
        return match[0]
    option = _options[name]
    flag = str(option.opts[0])
    if value is None or value == "True":
        return flag
    if value == "False":
        return str(option.secondary_opts[0]) if option.secondary_opts else f"no {flag}"
    with contextlib.suppress(ValueError, SyntaxError):
        if isinstance(text := ast.literal_eval(value), str):
            return f"{flag} {shlex.quote(text)}"
    return flag + " " + value.strip("[]'\"")


def with_flags(message: str) -> str:
    """Messages name Python's arguments in backticks. On the command line, those become flags."""
    return _ARGUMENT.sub(_as_flag, message)


def plain(value: object) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value))


def say(text: object) -> None:
    if not quiet:
        print(with_flags(plain(text)))


def note(text: object) -> None:
    """Write to standard error, which keeps standard output for the result."""
    print(with_flags(plain(text)), file=sys.stderr)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if quiet:
        return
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


def formatted(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _verdict(output: Any) -> str:
    if not output.passed:
        return f"FAILED: {output.problem or f'{output.wrong} wrong'}"
    if not output.compared:
        return "random, not compared"
    remarks = []
    if output.paired is not None:
        remarks.append(f"{output.paired} of {output.paired + output.unpaired} pair")
    if output.witnesses:
        counts = {"tied choice": output.ties, "unstable value": output.sensitive}
        named = (f"{name} x{counts[name]}" if name in counts else name for name in output.witnesses)
        remarks.append(f"witness: {', '.join(named)}")
    return f"ok ({'; '.join(remarks)})" if remarks else "ok"


def comparison_table(cases: Iterable[Any]) -> None:
    def row(label: str, o: Any) -> tuple[object, ...]:
        worst: tuple[object, ...] = ("",) * 4
        if o.index is not None:
            values = formatted(o.actual, ".6g"), formatted(o.expected, ".6g")
            worst = f"{o.error:.2e}", list(o.index), *values
        likeness = formatted(o.cosine, ".6f"), formatted(o.top1, ".1%")
        return label, o.name, *worst, o.precision, *likeness, _verdict(o)

    headers = "case", "output", "worst error", "at", "got", "expected", "held to", "cosine", "top-1"
    table((*headers, "result"), (row(c.label, output) for c in cases for output in c.outputs))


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
        hint = " (--json lists all)" if len(names) > _MOST_NAMES else ""
        say(f"kept in float32, since {reason}: {listed(names, _MOST_NAMES)}{hint}")
