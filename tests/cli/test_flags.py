"""A message names an argument in Python, and the flag for it on the command line."""

import importlib
import inspect

import pytest

FACTORY = """
import opgraft

def make(message):
    raise opgraft.ArgumentError(message)
"""


@pytest.mark.parametrize(
    ("in_python", "shown"),
    [
        ("raise `tolerance`", "raise --tolerance"),
        ('pass `precision="fp16"`', "pass --precision fp16"),
        ("pass `verify=False`", "pass --no-verify"),
        ("pass `store_images=True`", "pass --store-images"),
        ("name it in `plugins`", "name it in --plugin"),
        ("change `forward`", "change `forward`"),
    ],
)
def test_an_argument_becomes_its_flag(cli, workdir, in_python, shown):
    (workdir / "failing.py").write_text(FACTORY)
    command = "export", "failing.py:make", "-o", "m.onnx", "--arg", f"message={in_python}"
    cli(*command).fails(shown)
    assert shown in cli(*command, "--json").out.replace('\\"', '"')


@pytest.mark.parametrize(
    ("command", "function", "own"),
    [
        ("build", "engine.building.builder.build", set()),
        ("convert", "api.convert.convert", {"further"}),
        (
            "export",
            "api.export.export",
            {"factory", "output", "checkpoint", "classes", "inputs", "arguments"},
        ),
        ("run", "runtime.loader.load", {"model", "inputs", "output", "normalize", "resize"}),
        ("verify", "api.verify.verify", {"plot"}),
        ("triton", "triton.repository.write_repository", {"model_version"}),
    ],
)
def test_options_that_are_passed_on_have_the_names_of_arguments(command, function, own):
    if command == "export":
        pytest.importorskip("torch")

    def arguments(path):
        module, _, name = f"opgraft.{path}".rpartition(".")
        return set(inspect.signature(getattr(importlib.import_module(module), name)).parameters)

    passed = arguments(f"cli.commands.{command}.{command}") - {"context", *own}
    assert passed <= arguments(function)
