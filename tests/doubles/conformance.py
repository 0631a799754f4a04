"""Compares a double with the real package: python -m doubles.conformance DOUBLE REAL."""

import ast
import importlib
import inspect
import re
import sys
from pathlib import Path

import opgraft
from tests.doubles import tensorrt_rtx
from tests.helpers.processes import ROOT

_TYPES = {int: "Int|int", str: "str", tuple: "tuple"}


def _public(holder):
    names = getattr(holder, "__members__", None) or vars(holder)
    return {name: getattr(holder, name) for name in names if not name.startswith("_")}


def _overloads(function):
    """Read (type, has a default) for each parameter, from pybind11's doc string."""
    for listed in re.findall(rf"{function.__name__}\((.*)\) ->", function.__doc__ or ""):
        parts = re.split(r"(?:^|, )\w+: ", listed)[1:]
        yield [(part, " = " in part) for part in parts]


def _callable_alike(double, real):
    if real.__name__.startswith("cu"):
        return list(inspect.signature(double).parameters) == list(
            inspect.signature(real).parameters
        )
    given = [p.annotation for p in inspect.signature(double).parameters.values()]
    overloads = list(_overloads(real)) if "self:" in (real.__doc__ or "") else []
    return not overloads or any(
        sum(not default for _, default in overload) <= len(given) <= len(overload)
        and all(re.search(_TYPES.get(g, ""), o) for g, (o, _) in zip(given, overload, strict=False))
        for overload in overloads
    )


def differences(double, real, path):
    for name, member in _public(double).items():
        if inspect.ismodule(member):
            continue
        print(f"checked {path}.{name}")
        if not hasattr(real, name):
            yield f"{path}.{name} does not exist"
        elif inspect.isclass(member):
            yield from differences(member, getattr(real, name), f"{path}.{name}")
        elif inspect.isfunction(member) and not _callable_alike(member, getattr(real, name)):
            yield f"{path}.{name} takes other arguments"


def names_in_the_product(root):
    """Yield each `trt.a.b` or `self._driver.a`, in case no test reaches its line."""
    package = Path(opgraft.__file__).parent
    recipes = [ROOT / "export" / "pycuda_engine.py"] if root == "trt" else []
    for path in [*package.glob("engine/**/*.py"), *package.glob("runtime/**/*.py"), *recipes]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and (
                found := re.fullmatch(rf"(?:[\w.]+\.)?_?{root}\.([\w.]+)", ast.unparse(node))
            ):
                yield found[1]


if __name__ == "__main__":
    double, real = map(importlib.import_module, sys.argv[1:])
    problems = list(differences(double, real, real.__name__))
    for dotted in set(names_in_the_product("driver" if "cuda" in real.__name__ else "trt")):
        holder = double if "cuda" in real.__name__ else tensorrt_rtx  # which has all the names
        for name in dotted.split("."):
            holder = getattr(holder, name, None)
        problems += [] if holder is not None else [f"the double lacks {dotted}"]
    sys.exit("\n".join(problems) or None)
