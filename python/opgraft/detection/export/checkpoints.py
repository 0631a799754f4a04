"""Reads weights as training scripts save them, without running any code from the file."""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opgraft.errors import ArgumentError, FileError, choices, install_extra, require
from opgraft.exporter.errors import first_line
from opgraft.support import files

_SAVE = "save the weights with torch.save(model.state_dict(), path)"
# What comes before this in a name was added by a dict, by DataParallel or by Lightning.
_BACKBONE = re.compile(r"(|.*\.)backbone\.(?:body|features)\.")
# A file from before PyTorch 1.6 cannot be searched for the classes that it names.
_USUAL_CLASSES = (
    "argparse.Namespace pathlib.PosixPath numpy.dtype numpy.ndarray numpy.core.multiarray.scalar "
    "numpy._core.multiarray.scalar numpy.core.multiarray._reconstruct "
    "numpy._core.multiarray._reconstruct"
)


class _Ignored:
    """Stands in for a NumPy object."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _AsDict:
    """Stands in for most classes. PyTorch gives items and attributes only to a plain dict."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def _stand_in(name: str) -> Any:
    if name.startswith("numpy"):
        return _Ignored
    return (lambda *_: []) if name == "collections.deque" else _AsDict


def _read_file(path: Path) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(9).endswith(b"{")
    if is_safetensors:
        return require("safetensors.torch", install_extra("torchvision")).load_file(path)
    names = _USUAL_CLASSES.split()
    if zipfile.is_zipfile(path):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    # Metrics and arguments often lie beside the weights. Their classes are never imported.
    stand_ins = [(_stand_in(name), name) for name in names]
    with torch.serialization.safe_globals(stand_ins), path.open("rb") as file:  # type: ignore[arg-type]
        return torch.load(file, map_location="cpu", weights_only=True)


def _leaves(saved: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every value with its path, such as `model.backbone.body.conv1.weight`."""
    if isinstance(saved, Mapping | list | tuple) and not hasattr(saved, "_modules"):
        for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _leaves(value, f"{name}{key}.")
    else:
        yield name.replace("_orig_mod.", "").removesuffix("."), saved  # from torch.compile


def read_checkpoint(path: files.PathLike, key: str | None) -> tuple[dict[str, Tensor], str | None]:
    """Return a detector's weights and, if the file holds several models, the key that chose it."""
    path = files.check_readable(path, "checkpoint")
    try:
        leaves = dict(_leaves(_read_file(path)))
    except ImportError:
        raise
    except Exception as error:
        # PyTorch's own advice here is to let the file run code.
        cause = "it holds more than weights" if "weights_only" in str(error) else first_line(error)
        raise FileError(f"cannot read the checkpoint {path} ({cause}); {_SAVE}") from error
    tensors = {name: value for name, value in leaves.items() if isinstance(value, Tensor)}
    matches = filter(None, map(_BACKBONE.match, tensors))
    prefixes = {match[1].removesuffix("."): match[1] for match in matches}
    modules = [name for name, value in leaves.items() if hasattr(value, "_modules")]
    if modules and not prefixes:
        parts = filter(None, modules[0].split("."))
        place = "".join(f"[{part if part.isdecimal() else repr(part)}]" for part in parts)
        raise ArgumentError(
            f"{path} holds a whole pickled module, and loading that can run any code. If you "
            "trust the file, export it from Python:\n"
            f'  model = torch.load({str(path)!r}, "cpu", weights_only=False){place}\n'
            '  opgraft.export(model, "photos/", "model.onnx")'
        )
    if not prefixes:
        raise ArgumentError(f"{path} has no weights of one of torchvision's detectors; {_SAVE}")
    # Beside a model and its moving average, torchvision's own scripts evaluate the model.
    usual = [name for name in prefixes if "ema" not in name.lower()] or list(prefixes)
    if key is None and len(usual) == 1:
        key = usual[0]
    if key not in prefixes:
        raise ArgumentError(
            f"choose among the models in {path} with the setting checkpoint_key=NAME; "
            f"{choices(key or '', prefixes)}"
        )
    prefix = prefixes[key]
    own = {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
    return own, key if len(prefixes) > 1 else None
