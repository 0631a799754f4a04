"""How the models are loaded, and which of those options none of them uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opgraft.benchmark.signatures import Entrant
from opgraft.runtime.loader import engine_path, load
from opgraft.runtime.model import Model
from opgraft.support.plugin_libraries import ort_libraries, using_plugins


@dataclass(frozen=True)
class Loading:
    """The options of `opgraft.load`, for a list of models that may mix engines and ONNX files."""

    paths: Sequence[Path]
    device: str = "auto"
    threads: int | None = None
    plugins: Sequence[Path] = ()
    allow_host_code: bool = False
    cuda_graph: bool = False

    def _for_runtime(self, is_engine: bool) -> list[Path]:
        with using_plugins(self.plugins) as for_engines:
            for_onnx = [path for path in self.plugins if path.resolve() in ort_libraries()]
        return for_engines if is_engine else for_onnx

    def libraries(self, path: Path) -> Sequence[Path]:
        """Beside a model of the other kind, take only the libraries for this one's runtime."""
        is_mixed = len({engine_path(other) is None for other in self.paths}) > 1
        return self._for_runtime(engine_path(path) is not None) if is_mixed else self.plugins

    def load(self, path: Path) -> Model:
        return load(
            path,
            device=self.device,
            threads=self.threads,
            plugins=self.libraries(path),
            allow_host_code=self.allow_host_code,
            cuda_graph=self.cuda_graph,
        )

    def unused(self, entrants: Sequence[Entrant]) -> Iterator[str]:
        engines = sum(entrant.engine is not None for entrant in entrants)
        for_onnx = {"--threads": self.threads, "--device cuda": self.device == "cuda"}
        if engines == len(entrants):
            unused = (flag for flag, given in for_onnx.items() if given)
            yield from (f"{flag} has no effect, since it is for ONNX models" for flag in unused)
        if self.allow_host_code and not engines:
            yield "--allow-host-code has no effect, since it is for engines"
        used = {path for e in entrants for path in self._for_runtime(e.engine is not None)}
        for library in (path for path in self.plugins if path not in used):
            yield f"--plugin {library} has no effect, since it is for another runtime"
