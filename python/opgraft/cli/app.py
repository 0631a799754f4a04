"""The list of commands, and how failures reach the user."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import opgraft
from opgraft import files
from opgraft.cli.commands import (
    bench,
    build,
    convert,
    demo,
    doctor,
    export,
    inspect,
    run,
    triton,
    verify,
)
from opgraft.cli.display import note
from opgraft.errors import OpgraftError
from opgraft.runtime import interruption

_INTERRUPTED = 128 + signal.SIGINT

# Plain help, because drawing it with rich would double the start-up time.
app = typer.Typer(
    help="Export, build, run and verify models that use MaskTarget or ThresholdedRelu, or neither.",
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
        print(f"opgraft {opgraft.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    debug: Annotated[
        bool, typer.Option("--debug", help="Show tracebacks and TensorRT's log.")
    ] = False,
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"warning: {message}")


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0 on success, 1 when the job or a comparison fails, and 2 on wrong usage."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    debug = "--debug" in words  # accepted anywhere on the line
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, as ONNX Runtime starts
    logger = logging.getLogger("opgraft")
    level = logger.level
    if debug:
        logging.basicConfig(format="%(message)s")
        logger.setLevel(logging.DEBUG)
    try:
        with warnings.catch_warnings(), files.job(), interruption.interruptible():
            warnings.showwarning = _show_warning
            app([word for word in words if word != "--debug"], prog_name="opgraft")
    except Exception as error:
        if debug:
            raise
        if isinstance(error, OpgraftError):
            note(f"error: {error}")
        elif isinstance(error, MemoryError):
            note("error: out of memory; use smaller inputs or shapes")
        elif isinstance(error, OSError):
            note(f"error: {error}; check the path and its permissions")
        else:
            note(
                f"error: unexpected {type(error).__name__}: {error}\n"
                "Run it again with --debug, and report the traceback"
            )
        sys.exit(1)
    finally:
        logger.setLevel(level)
        if arguments is None and interruption.is_still_running():
            # Python would wait for the node to end, however long that takes.
            sys.stdout.flush()
            os._exit(_INTERRUPTED)
