"""Reads ONNX files with clear errors, and writes them whole or not at all."""

import contextlib
import copy
import hashlib
import itertools
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from opgraft.errors import FileError, OpgraftError, warn
from opgraft.onnx_model.io import external_data, serde
from opgraft.onnx_model.io.external_data import FileTensor
from opgraft.onnx_model.metadata import versioned
from opgraft.operators.base import nodes
from opgraft.support import files

# Protobuf cannot write 2 GiB. The margin is for the graph itself.
EXTERNAL_FROM_BYTES = 2**31 - 2**27

_SMALLEST_EXTERNAL = 1024
_ALIGNMENT = 4096
_NO_TYPE = (None, ir.DataType.UNDEFINED)


def path_of(model: ir.Model) -> Path | None:
    """Return the file that a model, or the model that it is a copy of, was read from."""
    path: Path | None = model.meta.get(serde.PATH)
    return path


def name_of(model: ir.Model) -> str:
    return str(path_of(model) or "the model")


def digest(model: ir.Model) -> str:
    """Return the SHA-256 of the model's file, followed by its external data."""
    path = path_of(model)
    hashed = hashlib.sha256(b"" if path else serde.to_bytes(model)[0])
    for part in [*([path] if path else []), *external_data.data_files(model)]:
        with part.open("rb") as file:
            while block := file.read(1 << 24):
                hashed.update(block)
    return hashed.hexdigest()


def _not_a_model(path: Path, start: bytes) -> FileError:
    if start[:1] == b"\x08":  # the IR version, which every writer puts first
        return FileError(f"{path} is a truncated or damaged ONNX model; copy or export it again")
    if start[:2] == b"PK" or start[:1] == b"\x80":
        hint = "it looks like a PyTorch checkpoint or an archive. `opgraft export` writes ONNX"
    elif start[4:8] == b"ORTM":
        hint = "it is in ONNX Runtime's own format. Give the .onnx file that it was made from"
    elif start[1:4] == b"trt":
        hint = "it is a TensorRT engine. Give the ONNX model that it was built from"
    else:
        hint = "give a .onnx file"
    return FileError(f"{path} is not an ONNX model; {hint}")


def parse_model(path: Path) -> onnx.ModelProto:
    """Read a file as it is. Raises FileError if it is no ONNX model."""
    model = onnx.ModelProto()
    with path.open("rb") as file:
        start = file.read(8)
        file.seek(0)
        try:
            if path.stat().st_size < 2**31:
                model.ParseFromString(file.read())
        except DecodeError:
            model.Clear()
    if not (model.ir_version and model.HasField("graph") and model.opset_import):
        raise _not_a_model(path, start)
    return model


def inline(model: ir.Model, wanted: Callable[[ir.Function], bool]) -> None:
    """Inline the chosen local functions, in place. The standard forms of our operators stay."""

    def is_chosen(function: ir.Function) -> bool:
        return function.domain != nodes.DOMAIN and wanted(function)

    if any(map(is_chosen, model.functions.values())):
        try:
            InlinePass(is_chosen)(model)
        except (ir.passes.PassError, RuntimeError, ValueError, KeyError) as error:
            raise OpgraftError(
                f"cannot inline the model's local functions: {error.__cause__ or error}; export "
                "it again"
            ) from error


def inline_functions(model: ir.Model) -> ir.Model:
    """Return a copy with other people's functions inlined, or `model` itself if it has none."""
    if any(function.domain != nodes.DOMAIN for function in model.functions.values()):
        inline(model := serde.copy(model), lambda function: fits_opsets(function, model))
    return model


def fits_opsets(function: ir.Function, model: ir.Model) -> bool:
    """A function that is written for another opset is left to the runtime."""
    return all(model.opset_imports.get(d, v) == v for d, v in function.opset_imports.items())


def _functions_around_our_nodes(model: ir.Model) -> set[ir.Function]:
    theirs = (function for function in model.functions.values() if function.domain != nodes.DOMAIN)
    calls = {function: {n.op_identifier() for n in function.all_nodes()} for function in theirs}
    found: set[ir.Function] = set()
    wanted = {called for kinds in calls.values() for called in kinds if called[0] == nodes.DOMAIN}
    while wanted:
        callers = {function for function, kinds in calls.items() if kinds & wanted} - found
        found |= callers
        wanted = {function.identifier() for function in callers}
    return found


def _read_file(path: Path) -> ir.Model:
    """A link to a model, such as `latest.onnx`, often leaves the data where the model really is."""
    model = serde.from_proto(parse_model(path), path)
    data = external_data.data_files(model) if path.is_symlink() else []
    return _read_file(path.resolve()) if data and not any(map(os.path.lexists, data)) else model


def used_by(path: Path) -> list[Path]:
    """Return the data files of a model's file, or none if it is no model."""
    try:
        return external_data.data_files(_read_file(path)) if path.is_file() else []
    except (OpgraftError, OSError):
        return []


def referred_to(path: Path) -> list[Path]:
    """Return a model's data files, the original that it was converted from, and so on back."""
    found: list[Path] = []
    seen: set[Path] = set()
    with contextlib.suppress(OpgraftError, OSError):
        while (real := files.real_path(path)) not in seen and real.is_file():
            seen.add(real)
            model = serde.from_proto(parse_model(real), real)
            # The data of a linked model may lie beside the link or beside its target.
            for tensor in external_data.file_tensors(model):
                found += [tensor.file, path.parent / tensor.location]
            origin = versioned.read_origin(model, str(path))
            path = (origin and origin.find(path)) or path
            found.append(path)
    return list(dict.fromkeys(found))


def _declare_output_types(model: ir.Model) -> None:
    """Give outputs that are only names the type that ONNX infers, where it infers one."""
    untyped = [v for v in model.graph.outputs if v.dtype in _NO_TYPE and serde.TYPE not in v.meta]
    for value in untyped:
        value.type = value.shape = None
    with contextlib.suppress(OpgraftError):  # the runtime will say what is wrong with the graph
        inferred = serde.inferred_types(model) if untyped else {}
        for value in inferred.keys() & untyped:
            value.type, value.shape = inferred[value].type, inferred[value].shape
            if isinstance(value.type, ir.TensorType) and value.shape is None:
                value.doc_string = nodes.ANY_RANK


def load_model(given: files.PathLike | onnx.ModelProto) -> ir.Model:
    """Read and check a model. External weights stay in their files until they are needed.

    Local functions that hold one of our nodes are inlined, so that every such node can be found.
    """
    if isinstance(given, onnx.ModelProto):
        model = serde.from_proto(copy.deepcopy(given))
    else:
        model = _read_file(files.check_readable(given, "model"))
    if (path := path_of(model)) and versioned.SOURCE_KEY in model.metadata_props:
        files.protect_found(lambda: referred_to(path))
    if (version := model.opset_imports.get(nodes.DOMAIN, 0)) > nodes.VERSION:
        raise FileError(
            f"{name_of(model)} uses version {version} of opgraft's operators, and this release "
            f"has version {nodes.VERSION}; upgrade opgraft"
        )
    inline(model, _functions_around_our_nodes(model).__contains__)
    for node in nodes.custom_nodes(model):
        nodes.node_options(node)
    external_data.check_files(model, name_of(model))
    _declare_output_types(model)
    return model


def _store_weights(model: ir.Model, path: Path, data_path: Path) -> None:
    """Read the weights into memory. If they are too many, write them out, one at a time."""

    def loaded(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return tensor.in_memory() if isinstance(tensor, FileTensor) else tensor

    def moved(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING or tensor.nbytes < _SMALLEST_EXTERNAL:
            return loaded(tensor)
        file.write(bytes(-file.tell() % _ALIGNMENT))
        place = data_path.name, file.tell(), file.write(tensor.tobytes())
        shape, name = ir.Shape(tensor.shape.numpy()), tensor.name or ""
        return FileTensor(ir.ExternalTensor(*place, tensor.dtype, shape=shape, name=name), path)

    numbers = (t for t in external_data.stored_tensors(model) if t.dtype != ir.DataType.STRING)
    if sum(tensor.nbytes for tensor in numbers) < EXTERNAL_FROM_BYTES:
        return external_data.replace_tensors(model, loaded)
    with files.writing(data_path) as (file,):
        external_data.replace_tensors(model, moved)


def _earlier_weights(path: Path) -> list[Path]:
    """Return the data files that `save_model` wrote for the model that is now at `path`."""
    ours = re.compile(r".+\.[0-9a-f]{8}\.data")
    if not (path.is_file() and any(ours.fullmatch(other.name) for other in path.parent.iterdir())):
        return []
    return [data for data in used_by(path) if ours.fullmatch(data.name)]


def place_for_original(source: files.PathLike | None, path: files.PathLike) -> Path | None:
    """Check a conversion's destination. If it is the source, return where to keep the original.

    That is a free name beside the source, from where its external weights are still found.
    """
    path = files.as_path(path, "output")
    if source is None or not files.same_file(Path(source), path):
        files.check_writable(path)
        return None
    files.check_place(path)
    marks = itertools.chain(["original"], (f"original-{n}" for n in itertools.count(2)))
    names = (Path(source).with_stem(f"{Path(source).stem}.{mark}") for mark in marks)
    kept = next(name for name in names if not os.path.lexists(name))
    files.check_writable(kept)
    return kept


def save_model(
    model: ir.Model,
    path: files.PathLike,
    check: Callable[[ir.Model], object] | None = None,
    *,
    keep_original_as: Path | None = None,
) -> None:
    """Write a model with all its weights. Above 2 GB they go into a data file beside it.

    `check` gets the model as it will be stored. If it raises, an earlier file stays as it was.
    `keep_original_as` is the answer of `place_for_original`. The data file of a replaced model is
    never deleted, because a copy of that model, anywhere, may still use it.
    """
    path = Path(path)
    (files.check_place if keep_original_as else files.check_writable)(path)
    # The name is new, so that an earlier model keeps its weights, and in UTF-8, as ONNX stores it.
    name = os.fsencode(path.name).decode(errors="replace")
    model, data_path = serde.copy(model), path.with_name(f"{name}.{secrets.token_hex(4)}.data")
    model.meta[serde.PATH] = path
    earlier = [] if keep_original_as else _earlier_weights(path)
    try:
        _store_weights(model, path, data_path)
        if check:
            check(serde.copy(model))
        content = serde.to_proto(model).SerializeToString()
        if keep_original_as:
            files.replace_input(path, content, keep_original_as)
        else:
            files.write_bytes(path, content)
    except BaseException:
        # An interruption may come just after the model was named, and it then needs its weights.
        if data_path.exists() and data_path not in used_by(path):
            data_path.unlink()
        raise
    for data in earlier:
        warn(
            f"{data} holds the weights of the model that was replaced. It was kept, since a copy "
            "of that model may use it; delete it if none does"
        )
