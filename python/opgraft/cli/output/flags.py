"""Messages name Python's arguments in backticks. On the command line, those become flags."""

import ast
import contextlib
import re
import shlex
from collections.abc import Iterable
from typing import Any

_ARGUMENT = re.compile(r"`(\w+)(?:=([^`]+))?`")

_options: dict[str, Any] = {}  # those of the running command, by their names in Python


def use(parameters: Iterable[Any]) -> None:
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
    return _ARGUMENT.sub(_as_flag, message)
