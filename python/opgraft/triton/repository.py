"""`opgraft triton`: writes a model repository for NVIDIA Triton Inference Server."""

import copy
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from opgraft.engine.plan import Manifest
from opgraft.errors import ArgumentError
from opgraft.onnx_model.io.storage import used_by
from opgraft.runtime.loader import engine_path
from opgraft.support import files, libraries
from opgraft.triton import batching
from opgraft.triton import config as model_config
from opgraft.triton.config import REMEDY, ConfigFile
from opgraft.triton.served_model import MODEL_FILES, ServedModel, read_for_cpu, read_served_model

# Keep this at a Triton release with the TensorRT of docker/pins.env.
IMAGE = "nvcr.io/nvidia/tritonserver:26.04-py3"
MOUNT = PurePosixPath("/models")


@dataclass(frozen=True)
class Repository:
    name: str
    backend: str
    max_batch_size: int
    files: list[str]
    command: str
    notes: list[str]
    why_no_batching: str = ""  # empty when dynamic batching is on


def _safe_name(name: str) -> str:
    """A name goes into paths, URLs and a server option that has separators of its own."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name).lstrip(".-")


def _default_name(stem: str, repository: Path, notes: list[str]) -> str:
    """Two files' names may differ only in what `_safe_name` drops. Each then gets its own model."""
    plain = _safe_name(stem)
    readable = re.search("[A-Za-z0-9]", plain)
    marked = f"{plain if readable else 'model'}-{model_config.short_hash(stem)}"
    if (plain != stem and not readable) or (repository / marked).is_dir():
        return marked
    config = ConfigFile.read(repository / plain)
    if config.is_for(stem) if config else plain == stem or not (repository / plain).exists():
        return plain
    notes.append(
        f"{repository / plain} may hold another file's model, so this one is named {marked}; "
        f"`name={plain}` writes there instead"
    )
    return marked


def _engine_libraries(served: ServedModel, manifest: Manifest, given: list[Path]) -> list[Path]:
    if manifest.backend == "rtx" and given:
        raise ArgumentError("TensorRT-RTX takes no plugin libraries; leave out `plugins`")
    for library in libraries.ort_libraries():
        note = f"{library.name} is for ONNX Runtime, so the server of an engine is not given it"
        served.notes.append(note)
    names = {library.name for library in given}
    missing = ", ".join(name for name in manifest.plugin_libraries if name not in names)
    if missing and not manifest.target.version_compatible:
        served.notes.append(
            f"add {missing} to the server's plugins= option, or pass it as `plugins`"
        )
    major = int(manifest.versions.builder.split(".")[0])
    ours = [Path(libraries.tensorrt_library(major, autoload=True))] if served.needs_library else []
    return ours + given


def _libraries(served: ServedModel, for_engines: list[Path]) -> dict[str, Path]:
    """Return what the server must load, by its name there. Ours comes first."""
    if served.manifest:
        found = _engine_libraries(served, served.manifest, for_engines)
    else:
        ours = [Path(libraries.ort_library())] if served.needs_library else []
        found = [*ours, *libraries.ort_libraries()]
    by_name: dict[str, Path] = {}
    for library in found:
        other = by_name.setdefault(_safe_name(library.name), library)
        if not files.same_file(other, library):
            raise ArgumentError(
                f"{other} and {library} would have one name on the server; rename one of them"
            )
    return by_name


def _command(repository: Path, served: ServedModel, on_server: Sequence[str], image: str) -> str:
    options = []
    if (manifest := served.manifest) and manifest.backend != "rtx":
        if manifest.target.version_compatible:
            options.append("--backend-config=tensorrt,version-compatible=true")
        if on_server:
            options.append(f"--backend-config=tensorrt,plugins={';'.join(on_server)}")
    # --mount is CSV, whose quoting keeps a comma or a colon in the path as text.
    source = str(repository.resolve()).replace('"', '""')
    mount = f'type=bind,"source={source}",target={MOUNT},readonly'
    ports = [part for port in (8000, 8001, 8002) for part in ("-p", f"127.0.0.1:{port}:{port}")]
    gpus = [] if served.on_cpu else ["--gpus", "all"]
    docker = ["docker", "run", "--rm", *gpus, "-e", "ORT_DISABLE_TELEMETRY=1", *ports]
    docker += ["--mount", mount, image]
    return shlex.join([*docker, "tritonserver", f"--model-repository={MOUNT}", *options])


def _tensor_names(config: Any) -> set[str]:
    return {tensor.name for tensor in (*config.input, *config.output)}


def _configure(
    folder: Path,
    version: int,
    source_name: str,
    served: ServedModel,
    allowed: batching.Batching,
    wanted: int | None,
    on_server: Sequence[str],
) -> tuple[Any, str | None]:
    """Return the model's configuration, and its text unless the file can stay as it is."""
    existing, others = ConfigFile.read(folder), model_config.other_versions(folder, version)
    compared = model_config.check_same_tensors(served, others)
    before: Any = existing and existing.parse()
    if not (existing and (others or existing.edited)):
        config = model_config.new_config(folder.name, served)
        size = wanted if wanted is not None else 0 if others else allowed.default
        model_config.fit(config, served, size, on_server)
        if before and _tensor_names(before) != _tensor_names(config):
            served.notes.append(
                f"replaced {folder}, a model with other tensors; `name` keeps two models apart"
            )
        return config, model_config.text_with_checksum(config, source_name)
    config, path = copy.deepcopy(before), existing.path
    config.name = config.name and folder.name
    size = model_config.batch_size(before, allowed, path) if wanted is None else wanted
    changed = ", ".join(map(repr, model_config.fit(config, served, size, on_server)))
    # If no other version can be read, only the configuration says what they are like.
    if others and not compared and (changed or config.backend != before.backend):
        what = changed or "its backend"
        raise ArgumentError(f"the model does not fit {path}, because of {what}; {REMEDY}")
    if changed:
        served.notes.append(
            f"changed {changed} in {path} to fit the model; check the clients and any of your own "
            "settings that name them"
        )
    if config.default_model_filename not in ("", name := MODEL_FILES[served.backend]):
        raise ArgumentError(
            f"{path} makes the server load {config.default_model_filename!r}, and this command "
            f"writes {name}; remove default_model_filename from it, or use another `name`"
        )
    if config == before:
        return config, None
    if existing.edited:
        return config, model_config.rewrite(existing.text, before, config)
    return config, model_config.text_with_checksum(config, source_name)


def _why_no_batching(config: Any, allowed: batching.Batching, wanted: int | None) -> str:
    if config.max_batch_size and config.HasField("dynamic_batching"):
        return ""
    if wanted == 0:
        return "`max_batch_size` is 0"
    return allowed.risk or "the model was set up without it"


def _is_in_place(path: Path, content: Path | bytes) -> bool:
    if isinstance(content, Path):
        return files.same_file(path, content)
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


@files.job()
def write_repository(
    model: files.PathLike,
    repository: files.PathLike,
    *,
    name: str | None = None,
    version: int = 1,
    max_batch_size: int | None = None,
    image: str = IMAGE,
    plugins: libraries.Plugins = (),
    target: str | None = None,
    inputs: Sequence[str] = (),
) -> Repository:
    """Add a model to a repository. Its other models and versions stay, and so do hand edits.

    Args:
        max_batch_size: 0 turns dynamic batching off. By default it is on only if a run shows that
            the rows of a batch are independent.
        plugins: the libraries of your own operators. They are copied, for the server to load.
        target: "cpu" serves the graph that is fastest on a CPU, and "gpu" the file as it is. By
            default it is "cpu" if the model's configuration is for the CPU already.
        inputs: photographs in which a detector finds objects, for the test of batching.
    """
    path, repository = files.check_readable(model, "model"), Path(repository)
    if name is not None and (_safe_name(name) != name or not name):
        raise ArgumentError(f"the name {name!r} may hold only letters, digits, '_', '.' and '-'")
    model_config.schema()  # which may not be installed
    existing = ConfigFile.read(repository / (name or _safe_name(path.stem)))
    on_cpu = target == "cpu" or bool(target is None and existing and existing.is_for_cpu)
    using = libraries.using_plugins if engine_path(path) else libraries.using_ort_plugins
    with using(plugins) as others:
        served = read_for_cpu(path, inputs) if on_cpu else read_served_model(path)
        needed = _libraries(served, others or [])
        allowed = batching.find_batching(served, inputs)
    if not 0 <= (max_batch_size or 0) <= allowed.limit:
        raise ArgumentError(
            f"`max_batch_size` may be at most {allowed.limit} for this model, because "
            f"{allowed.why_limit}"
        )
    if (max_batch_size or 0) > 1 and allowed.risk:
        served.notes.append(
            f"batching is on as you asked, but {allowed.risk}, so one caller's data may change "
            "another's answer"
        )
    with files.explaining_write_errors(repository):
        repository.mkdir(parents=True, exist_ok=True)

    # The whole repository, because the name depends on what else it holds.
    with files.locked(repository):
        folder = repository / (name or _default_name(path.stem, repository, served.notes))
        on_server = [str(MOUNT / folder.name / library) for library in needed]
        config, text = _configure(
            folder, version, name or path.stem, served, allowed, max_batch_size, on_server
        )
        contents: dict[Path, Path | bytes] = {folder / n: c for n, c in needed.items()}
        contents |= {folder / str(version) / n: c for n, c in served.version_files.items()}
        config_path = folder / model_config.FILE_NAME
        if text is not None:
            # Last, so that a server that polls the repository finds the rest in place.
            contents[config_path] = text.encode(errors="surrogateescape")
        onnx_file = folder / str(version) / MODEL_FILES["onnxruntime"]
        old_weights = [data for data in used_by(onnx_file) if data.parent == onnx_file.parent]
        files.write_together({n: c for n, c in contents.items() if not _is_in_place(n, c)})
        for data in set(old_weights) - {*used_by(onnx_file), *used_by(path)}:
            data.unlink(missing_ok=True)
    return Repository(
        folder.name,
        served.backend,
        config.max_batch_size,
        list(map(str, dict.fromkeys([*contents, config_path]))),
        _command(repository, served, on_server, image),
        served.notes,
        _why_no_batching(config, allowed, max_batch_size),
    )
