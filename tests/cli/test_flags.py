"""A message names an argument in Python, and the flag for it on the command line."""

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
