"""`opgraft bench`: times several models at several sizes, and collects the warnings."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opgraft.benchmark import latency, tables
from opgraft.benchmark.breakdown import Step
from opgraft.benchmark.latency import Result
from opgraft.benchmark.layers import profiling
from opgraft.benchmark.models import ModelInfo, work_that_depends_on_values
from opgraft.engine.profiles import Profile
from opgraft.errors import OpgraftError
from opgraft.inputs.generated.values import Ends
from opgraft.inputs.images import options
from opgraft.inputs.samples import Feed, Samples
from opgraft.runtime.loader import engine_path
from opgraft.runtime.model import Model, OnConversion
from opgraft.support import files
from opgraft.support.libraries import ort_libraries, using_plugins
from opgraft.verification import cases
from opgraft.verification.reports import Progress

SECONDS = 2.0
# The samples stay in memory, so that no reading is timed.
_MOST_SAMPLES = 1000
_MOST_BYTES = 1 << 30


def _fitting_in_memory(samples: Iterable[tuple[str, Feed]], most: int) -> Iterator[Feed]:
    size = 0
    for _, feed in itertools.islice(samples, most):
        yield feed
        if (size := size + sum(getattr(v, "nbytes", 0) for v in feed.values())) > _MOST_BYTES:
            return


def _changed_size(result: Result, outputs: Feed) -> str | None:
    for name, shape in latency.shapes_of(outputs).items():
        if shape != result.output_shapes[name]:
            return f"the size of output {name!r} depends on the inputs' values"
    return None


@dataclass
class Benchmark:
    """Only one model is loaded at a time."""

    paths: Sequence[Path]  # engines and ONNX files may be mixed
    loading: dict[str, Any]  # the options of `opgraft.load`
    inputs: Sequence[str] | None = None
    normalize: options.Normalize = None
    resize: options.Resize = None
    shapes: Sequence[Profile] = ()
    ranges: dict[str, Ends] | None = None
    seconds: float | None = None
    runs: int | None = None
    layers: bool = False
    on_conversion: OnConversion = None
    progress: Progress | None = None
    outputs: Sequence[Path] = ()  # the files that will be written afterwards
    warnings: list[str] = field(default_factory=list)
    tracks: list[tuple[Result, list[Step]]] = field(default_factory=list)  # the profiled runs

    @property
    def _seconds(self) -> float:
        return SECONDS if self.seconds is None else self.seconds

    def _warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def _warn_of_unused_options(self, engines: list[bool], unused: list[Path]) -> None:
        reasons = {f"the library {library}": "it is for another runtime" for library in unused}
        if self.runs and self.seconds:
            reasons["`seconds`"] = "`runs` sets the number of runs"
        if all(engines) and self.loading.get("threads"):
            reasons["`threads`"] = "it is for ONNX models"
        if all(engines) and self.loading.get("device") == "cuda":
            reasons['`device="cuda"`'] = "it is for ONNX models"
        if not any(engines) and self.loading.get("allow_host_code"):
            reasons["`allow_host_code`"] = "it is for engines"
        for option, reason in reasons.items():
            self._warn(f"{option} has no effect, since {reason}")

    @contextlib.contextmanager
    def _models(self) -> Iterator[list[ModelInfo]]:
        plugins = list(map(Path, self.loading.get("plugins", ())))
        engines = [engine_path(path) is not None for path in self.paths]
        with using_plugins(plugins) as for_engines:
            for_onnx = [library for library in plugins if library.resolve() in ort_libraries()]
            own = [for_engines if is_engine else for_onnx for is_engine in engines]
            unused = [path for path in plugins if not any(path in each for each in own)]
            self._warn_of_unused_options(engines, unused)
            # With one kind of model, `load` refuses libraries that are all for the other kind.
            given = own if len(set(engines)) > 1 else [plugins] * len(own)
            pairs = zip(self.paths, given, strict=True)
            yield [ModelInfo(path, self.loading | {"plugins": each}) for path, each in pairs]

    def _measure(
        self, path: Path, model: Model, feeds: list[Feed], on_conversion: OnConversion = None
    ) -> Result:
        files.check_outputs(*self.outputs)  # only now are all the inputs known
        if self.progress:
            self.progress(f"timing {path}", self.paths.index(path), len(self.paths))
        return latency.measure(str(path), model, feeds, self._seconds, self.runs, on_conversion)

    def _profile(self, info: ModelInfo, feeds: list[Feed], result: Result) -> None:
        """The timed model is closed by now, so its threads and memory do not disturb this."""
        result.layers, runs = profiling.profile(info, feeds, result, self._seconds)
        self.tracks.append((result, runs))

    def _on_given_inputs(self, infos: list[ModelInfo], readers: list[Samples]) -> Iterator[Result]:
        """Images are resized for each model, so the same files may give different inputs."""
        kinds: dict[str, int] = {}
        most = min(self.runs or _MOST_SAMPLES, _MOST_SAMPLES)
        for info, reader in zip(infos, readers, strict=True):
            reader.check()
            feeds = list(_fitting_in_memory(reader, most))
            if len(feeds) < len(reader):
                most = len(feeds)
                reason = "as `runs` asks" if most == self.runs else "since they are kept in memory"
                self._warn(f"timing only the first {most} of {len(reader)} samples, {reason}")
            with info.load() as model:
                result = self._measure(info.path, model, feeds, self.on_conversion)
            # Sorted, so that neither the inputs' names nor an image's layout matters.
            kind = str([sorted(map(sorted, latency.shapes_of(f).values())) for f in feeds])
            result.table = kinds.setdefault(kind, len(kinds))
            result.preparation = reader.preparation
            if self.layers:
                self._profile(info, feeds, result)
            yield result

    def _sweep(self, number: int, table: tables.Table, member: tables.Member) -> list[Result]:
        info, results = member.info, []
        with info.load() as model:
            for size, extents in enumerate(table.sizes):
                feed = table.inputs(member, extents)
                with cases.blaming_made_up_inputs(True):
                    results.append(result := self._measure(info.path, model, [feed]))
                result.table, result.size, result.made_up = number, size, True
                result.inputs = table.source.label if table.source else "made up"
                fact = work_that_depends_on_values(info, result.shapes)
                # The graph shows most cases. A run shows those inside kernels and bare engines.
                if not fact and any(spec.is_dynamic for spec in model.outputs):
                    with contextlib.suppress(OpgraftError):  # other values may not suit the model
                        fact = _changed_size(result, model.run(table.inputs(member, extents, 1)))
                if fact:
                    self._warn(
                        f"{info.path}: {fact}. These were made up, so real inputs may take a very "
                        "different time; pass some as `inputs`"
                    )
        for result in results if self.layers else ():
            self._profile(info, [table.inputs(member, table.sizes[result.size])], result)
        return results

    def run(self) -> list[Result]:
        """Without `inputs`, each distinct minimum, optimum and maximum in `shapes` is one size."""
        inputs, normalize, resize = self.inputs, self.normalize, self.resize
        cases.refuse_both(inputs or None, self.shapes, self.ranges)
        results: list[Result] = []
        with self._models() as infos:
            if inputs:
                readers = [Samples(inputs, m, normalize=normalize, resize=resize) for m in infos]
                results += self._on_given_inputs(infos, readers)
            else:
                options.refuse_without_images(normalize, resize)
                found = tables.arrange(infos, self.shapes or [{}], self.ranges or {})
                for number, table in enumerate(found):
                    for member in table.members:
                        results += self._sweep(number, table, member)
        if any(result.table for result in results):
            self._warn(
                "the models take different shapes or kinds of input, so they are in separate "
                "tables, and speeds compare only within a table"
            )
        firsts: dict[tuple[int, int], Result] = {}
        for r in results:
            r.speed = firsts.setdefault((r.table, r.size), r).p50_ms / r.p50_ms
        return sorted(results, key=lambda r: (r.table, r.size))
