"""What the last release's manual shows is still there: names, arguments, flags and JSON keys."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import models
from tests.helpers.processes import ROOT

RELEASED = json.loads(Path(__file__).with_name("released_interface.json").read_text())


def sections(page):
    """The generated pages are current, as test_reference.py shows."""
    parts = re.split(r"^#+ (.*)", (ROOT / "docs" / page).read_text(), flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def python_names(section):
    """The arguments with their defaults, and then the attributes."""
    call = re.search(r"```py\n[\w.]+\((.*)\)[^)]*?```", section, re.S)
    arguments = re.split(r",\s+(?![^()]*\))", call[1].strip()) if call else []
    attributes = re.findall(r"^\| `([\w.]+)` \| `", section, re.M)
    return list(filter(None, arguments)) + attributes


def keys(value, path=""):
    """An empty list is there too: whether a profile has notes depends on its timing."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)} | {path}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in keys(item, f"{path}.{name}")} | {
            path
        }
    return {path}


def json_keys(cli, commands):
    models.save(models.linear())
    Path("samples").mkdir()
    for number in range(12):
        np.savez(f"samples/{number}.npz", x=np.random.default_rng(number).normal(size=(8, 64)))
    return {line: keys(cli(*shlex.split(line), "--json").json()) for line in commands}


def test_python_names():
    now = {name: python_names(text) for name, text in sections("reference.md").items()}
    for name, words in RELEASED["python"].items():
        assert set(words) <= set(now[name]), name
        if "*" in words:
            positional = words[: words.index("*")]
            assert now[name][: len(positional)] == positional


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_flags(cli, command):
    shown = re.findall(r"--?[\w-]+", cli(command, "--help").out)
    assert set(RELEASED["flags"][command]) <= set(shown)


def test_json_keys(cli):
    pytest.importorskip("tensorrt_rtx")
    pytest.importorskip("tritonclient")
    for line, now in json_keys(cli, RELEASED["json"]).items():
        assert set(RELEASED["json"][line]) <= now, line
