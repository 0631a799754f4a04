"""Lets a module offer names that live elsewhere, and import them only on first use."""

import importlib
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any


def offer(module: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a `__getattr__` for `module`. `homes` maps a module under opgraft to its names."""
    home_of = {name: home for home, names in homes.items() for name in names.split()}

    def find(name: str) -> Any:
        if name not in home_of:
            # As after an eager import, a package's modules are its attributes.
            if "__path__" in vars(sys.modules[module]) and find_spec(f"{module}.{name}"):
                return importlib.import_module(f"{module}.{name}")
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        found = getattr(importlib.import_module(f"opgraft.{home_of[name]}"), name)
        setattr(sys.modules[module], name, found)
        return found

    return find
