"""The list of commands, and how failures reach the user."""

import contextlib
import functools
import importlib
import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import typer

from opgraft.cli.options import flag
from opgraft.cli.output import display, json_document
from opgraft.cli.output.json_document import of_error, report
from opgraft.runtime import interruption
from opgraft.support import files
from opgraft.support.version import VERSION

_COMMANDS = "demo export convert build predict evaluate run verify bench inspect doctor triton"
_JSON = flag("--json", "Print the report as JSON.")


def _with_json(command: Callable[..., object]) -> Callable[..., None]:
    """A command shows its result in words, and returns it. `--json` prints that instead."""

    @functools.wraps(command)
    def run(json: bool, **options: Any) -> None:
        display.quiet = json
        result = command(**options)
        report.update(result if isinstance(result, dict) else json_document.fields_of(result))
        raise typer.Exit(1 if "error" in report else 0)

    json = inspect.Parameter("json", inspect.Parameter.KEYWORD_ONLY, default=_JSON, annotation=bool)
    parameters = [*inspect.signature(command).parameters.values(), json]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


# Plain help, because drawing it with rich would double the start-up time.
app = typer.Typer(
    help="Take a model from PyTorch to ONNX Runtime or TensorRT, and check its results.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in _COMMANDS.split():
    module = importlib.import_module(f"opgraft.cli.commands.{name}")
    app.command()(_with_json(getattr(module, name)))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"opgraft {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    debug: bool = flag("--debug", "Show tracebacks and TensorRT's log."),
    version: bool = flag("--version", "Show the version.", callback=_show_version, is_eager=True),
) -> None:
    group: Any = context.command
    display.use_flags(group.commands[context.invoked_subcommand].params)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    display.note(f"warning: {message}")


def _run(words: Sequence[str], debug: bool) -> None:
    report.clear()
    try:
        with warnings.catch_warnings(), files.job(), interruption.interruptible():
            warnings.showwarning = _show_warning
            app([word for word in words if word != "--debug"], prog_name="opgraft")
    except BaseException as error:
        # A command that reached its end has a report, and has named any failure in it.
        if not (isinstance(error, SystemExit) and report.keys() - {"error"}):
            report["error"] = of_error(error)
        if debug or not isinstance(error, Exception):
            raise
        display.note(f"error: {report['error'].message}")
        sys.exit(1)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0 on success, 1 when the job or a comparison fails, and 2 on wrong usage."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    debug = "--debug" in words  # accepted anywhere on the line
    as_json = "--json" in words and not {"-h", "--help", "--version"} & set(words)
    logger = logging.getLogger("opgraft")
    level = logger.level
    if debug:
        logging.basicConfig(format="%(message)s")
        logger.setLevel(logging.DEBUG)
    try:
        document = json_document.one_document(until_exit=arguments is None)
        with document if as_json else contextlib.nullcontext():
            _run(words, debug)
    finally:
        logger.setLevel(level)
        if arguments is None and interruption.is_still_running():
            # Python would wait for the node to end, however long that takes.
            sys.stdout.flush()
            os._exit(json_document.INTERRUPTED)
