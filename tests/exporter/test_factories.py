"""Factories in real projects, and the arguments that `--arg` gives them."""

import builtins
import json
import re
import sys
from pathlib import Path

import onnx
import pytest
import torch

MAKE = "\ndef make(): return keep(Net)\n"


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, workdir):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before:
        if name.partition(".")[0] in ("shop", "nets", "src", "layers", "_opgraft_package"):
            del sys.modules[name]


@pytest.fixture
def call(cli, monkeypatch):
    """Run the command, and return what the factory gave to `keep`. Nothing is exported."""
    kept = []
    monkeypatch.setattr(builtins, "keep", lambda value: (kept.append(value), 1), raising=False)

    def call(factory, *flags):
        cli("export", factory, "-o", "m.onnx", *flags).fails("must be a torch.nn.Module")
        return kept.pop()

    return call


def error_of(cli, *words):
    return json.loads(cli("export", *words, "-o", "m.onnx", "--json").out)["error"]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("root", "marked", "origin"),
    [
        (".", ["shop", "shop/nets"], "..layers"),
        (".", [], "..layers"),
        (".", ["shop/nets"], "shop.layers"),
        (".", ["shop/nets"], "..layers"),
        (".", ["shop", "shop/nets"], "shop.layers"),
        (".", [], "shop.layers"),
        ("src", ["shop", "shop/nets"], "shop.layers"),
        ("elsewhere/my-project", ["shop"], "shop.layers"),
        ("elsewhere/shop", ["shop", "shop/nets"], "shop.layers"),
        ("stray", [".", "shop", "shop/nets"], "shop.layers"),
    ],
)
def test_a_file_sees_its_projects_own_classes(call, root, marked, origin):
    write({f"{root}/{folder}/__init__.py": "" for folder in marked})
    write({f"{root}/shop/layers.py": "class Net: ...", f"{root}/shop/nets/types.py": "1 / 0"})
    write({f"{root}/shop/nets/net.py": f"from {origin} import Net{MAKE}"})
    assert call(f"{root}/shop/nets/net.py:make") is sys.modules["shop.layers"].Net
    assert "shop.nets.net" in sys.modules


@pytest.mark.parametrize("marker", ["__init__.py", "notes.txt"])
def test_a_file_imports_its_neighbour(call, marker):
    write({f"shop/{marker}": "", f"shop/nets/{marker}": "", "shop/nets/layers.py": "Net = 7"})
    write({"shop/nets/net.py": f"from .layers import Net{MAKE}"})
    assert call("shop/nets/net.py:make") == 7


def test_a_package_with_the_name_of_a_standard_module(call):
    write({"json/__init__.py": "", "json/layers.py": "Net = 7"})
    write({"json/net.py": f"from .layers import Net{MAKE}"})
    assert call("json/net.py:make") == 7


def test_a_script_may_parse_its_own_command_line(call):
    parser = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--n', default=7)\n"
    write({"train-v2.py": f"{parser}Net = p.parse_args().n{MAKE}"})
    assert call("train-v2.py:make") == 7


@pytest.mark.parametrize("root", [".", "src"])
def test_a_module_by_its_name(call, root):
    source = "from .layers import Net\nclass Zoo:\n    small = staticmethod(lambda: keep(Net))"
    write({f"{root}/shop/net.py": source, f"{root}/shop/layers.py": "Net = 7"})
    assert call("shop.net:Zoo.small") == 7


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("shop.absent", "there is no module shop.absent in .*root folder"),
        ("shop.needy", r"No module named 'absent' \(at shop/needy.py:2\)"),
        ("shop.broken", r"ZeroDivisionError.*\(at shop/layers.py:1\)"),
        ("shop/garbled.py", r"SyntaxError.*garbled.py, line 1"),
        ("shop.extra", "unknown key 'translation'; did you mean 'translations'"),
    ],
)
def test_what_is_wrong_is_placed(cli, source, message):
    write({"shop/needy.py": "\nimport absent", "shop/garbled.py": "def"})
    write({"shop/broken.py": "from . import layers", "shop/layers.py": "1 / 0"})
    write({"shop/extra.py": "make = lambda: dict(module=1, example_inputs=1, translation={})"})
    assert re.search(message, error_of(cli, f"{source}:make")["message"])


def command_for(parameters, **texts):
    imports = "from __future__ import annotations\nfrom pathlib import Path\n"
    write({"m.py": f"{imports}def make({parameters}): return keep(locals())"})
    Path("m.py").rename(path := f"m{abs(hash(parameters))}.py")
    return f"{path}:make", *(f"--arg={name}={text}" for name, text in texts.items())


@pytest.mark.parametrize(
    ("parameter", "text", "value"),
    [
        ("a", "8", 8),
        ("a", "1e-3", 0.001),
        ("a", "007", "007"),
        ("a", "runs/it's a=b.pt", "runs/it's a=b.pt"),
        ("a", "__import__('os')", "__import__('os')"),
        ("a", "~/w.pt", str(Path.home() / "w.pt")),
        ("a=None", "false", False),
        ("a=True", "no", False),
        ("a='base'", "18", "18"),
        ("a=1", "0.5", 0.5),
        ("a=1, /", "3", 3),
        ("a: str", "None", "None"),
        ("a: float", "2", 2.0),
        ("a: Path | None = None", "2024", Path("2024")),
        ("a: int | None = 3", "None", None),
        ("a: tuple[int, int]", "224,320", (224, 320)),
        ("a: OnlyForTypeCheckers = 'x'", "5", "5"),
    ],
)
def test_an_argument_has_its_parameters_type(call, parameter, text, value):
    got = call(*command_for(parameter, a=text))["a"]
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize(
    ("parameters", "texts", "message"),
    [
        ("width: int", {"width": "wide"}, "--arg width must be of type int, got 'wide'"),
        ("width=1", {"widht": "2"}, "no argument 'widht'; did you mean 'width'"),
        ("checkpoint, **rest", {"other": "2"}, "needs checkpoint; pass --arg checkpoint=VALUE"),
    ],
)
def test_wrong_arguments(cli, parameters, texts, message):
    error = error_of(cli, *command_for(parameters, **texts))
    assert error["kind"] == "argument" and message in error["message"]


FACTORY = """
import torch
def make(weights_file, width=2):
    module = torch.nn.Linear(width, 1)
    module.load_state_dict(torch.load(weights_file))
    return {"module": module, "example_inputs": torch.ones(1, width), "opset": 18}
"""


def test_the_command(cli):
    write({"shop/net.py": FACTORY})
    torch.save({"weight": torch.full((1, 3), 2.0), "bias": torch.zeros(1)}, "best.pt")
    command = ["export", "shop.net:make", "--arg", "weights-file=best.pt", "--arg", "width=3"]
    report = cli(*command, "-o", "m.onnx", "--opset", 17, "--json").json()
    assert report["inputs"][0]["shape"] == [1, 3]
    model = onnx.load("m.onnx")
    assert model.opset_import[0].version == 17
    assert onnx.numpy_helper.to_array(model.graph.initializer[0]).tolist() == [[2, 2, 2]]
    cli(*command, "-o", "best.pt").fails("input")
    cli(*command, "--arg", "width", "-o", "m.onnx").fails("write NAME=VALUE", code=2)
    cli(*command, "--arg", "width=4", "-o", "m.onnx").fails("width has two values", code=2)
