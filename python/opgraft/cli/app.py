"""The list of commands, and how failures reach the user."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

from opgraft.cli.commands import (
    bench,
    build,
    convert,
    demo,
    doctor,
    evaluate,
    export,
    inspect,
    predict,
    run,
    triton,
    verify,
)
from opgraft.cli.output import flags, json_document
from opgraft.cli.output.display import note
from opgraft.runtime import interruption
from opgraft.support import files
from opgraft.support.version import VERSION

# Plain help, because drawing it with rich would double the start-up time.
app = typer.Typer(
    help="Take a model from PyTorch to ONNX Runtime or TensorRT, and check its results.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo.demo,
    export.export,
    convert.convert,
    build.build,
    predict.predict,
    evaluate.evaluate,
    run.run,
    verify.verify,
    bench.bench,
    inspect.inspect,
    doctor.doctor,
    triton.triton,
):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"opgraft {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show tracebacks and TensorRT's log.")
    ] = False,
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    group: Any = context.command
    flags.use(group.commands[context.invoked_subcommand].params)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"warning: {message}")


@contextlib.contextmanager
def _as_json(until_exit: bool) -> Iterator[None]:
    with json_document.one_document(until_exit=until_exit) as report:
        try:
            yield
        except BaseException as error:
            succeeded = isinstance(error, SystemExit) and not error.code and report
            if not succeeded:
                report.setdefault("error", json_document.of_error(error))
            raise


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
        with (
            _as_json(until_exit=arguments is None) if as_json else contextlib.nullcontext(),
            warnings.catch_warnings(),
            files.job(),
            interruption.interruptible(),
        ):
            warnings.showwarning = _show_warning
            app([word for word in words if word != "--debug"], prog_name="opgraft")
    except Exception as error:
        if debug:
            raise
        note(f"error: {json_document.of_error(error).message}")
        sys.exit(1)
    finally:
        logger.setLevel(level)
        if arguments is None and interruption.is_still_running():
            # Python would wait for the node to end, however long that takes.
            sys.stdout.flush()
            os._exit(json_document.INTERRUPTED)
