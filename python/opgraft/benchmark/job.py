"""`opgraft bench`: times several models at several sizes, and collects the warnings."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opgraft.benchmark import latency, tables
from opgraft.benchmark.latency import Result
from opgraft.benchmark.layers import profiling
from opgraft.benchmark.layers.steps import Step
from opgraft.benchmark.models import ModelInfo, ModelLoader, work_that_depends_on_values
from opgraft.engine.profiles import Profile
from opgraft.errors import OpgraftError
from opgraft.inputs.generated.ranges import Ends
from opgraft.inputs.images import options
from opgraft.inputs.samples import Feed, Samples
from opgraft.runtime.model import Model, OnConversion
from opgraft.support import files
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

    loader: ModelLoader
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

    def _warn(self, *messages: str) -> None:
        self.warnings += [message for message in messages if message not in self.warnings]

    def _models(self) -> list[ModelInfo]:
        if self.runs and self.seconds:
            self._warn("`seconds` has no effect, since `runs` sets the number of runs")
        infos = [ModelInfo(path, self.loader) for path in self.loader.paths]
        self._warn(*self.loader.unused_options(infos))
        return infos

    def _measure(
        self, path: Path, model: Model, feeds: list[Feed], on_conversion: OnConversion = None
    ) -> Result:
        files.check_outputs(*self.outputs)  # only now are all the inputs known
        if self.progress:
            self.progress(f"timing {path}", self.loader.paths.index(path), len(self.loader.paths))
        return latency.measure(
            str(path), model, feeds, self._seconds, self.runs, on_conversion=on_conversion
        )

    def _profile(self, info: ModelInfo, feeds: list[Feed], result: Result) -> None:
        """The timed model is closed by now, so its threads and memory do not disturb this."""
        result.layers, runs = profiling.profile(info, self.loader, feeds, result, self._seconds)
        self.tracks.append((result, runs))

    def _compared(self, results: list[Result]) -> list[Result]:
        if any(result.table for result in results):
            self._warn(
                "the models take different shapes or kinds of input, so they are in separate "
                "tables, and speeds compare only within a table"
            )
        firsts: dict[tuple[int, int], Result] = {}
        for r in results:
            r.speed = firsts.setdefault((r.table, r.size), r).p50_ms / r.p50_ms
        return sorted(results, key=lambda r: (r.table, r.size))

    def on_given_inputs(
        self, inputs: Sequence[str], normalize: options.Normalize, resize: options.Resize
    ) -> list[Result]:
        """Images are resized for each model, so the same files may give different inputs."""
        results, kinds, infos = list[Result](), dict[str, int](), self._models()
        readers = [Samples(inputs, info, normalize=normalize, resize=resize) for info in infos]
        most = min(self.runs or _MOST_SAMPLES, _MOST_SAMPLES)
        for info, reader in zip(infos, readers, strict=True):
            reader.check()
            feeds = list(_fitting_in_memory(reader, most))
            if len(feeds) < len(reader):
                most = len(feeds)
                reason = "as `runs` asks" if most == self.runs else "since they are kept in memory"
                self._warn(f"timing only the first {most} of {len(reader)} samples, {reason}")
            with self.loader.load(info.path) as model:
                results.append(result := self._measure(info.path, model, feeds, self.on_conversion))
            # Sorted, so that neither the inputs' names nor an image's layout matters.
            kind = str([sorted(map(sorted, latency.shapes_of(f).values())) for f in feeds])
            result.table = kinds.setdefault(kind, len(kinds))
            result.preparation = reader.preparation
            if self.layers:
                self._profile(info, feeds, result)
        return self._compared(results)

    def _sweep(self, table: tables.Table, member: tables.Member) -> list[Result]:
        info, results = member.info, []
        with self.loader.load(info.path) as model:
            for size, extents in enumerate(table.sizes):
                feed = table.inputs(member, extents)
                with cases.blaming_made_up_inputs(True):
                    results.append(result := self._measure(info.path, model, [feed]))
                result.table, result.size, result.made_up = table.number, size, True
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

    def on_generated_inputs(
        self, wanted: Sequence[Profile], ranges: dict[str, Ends]
    ) -> list[Result]:
        """Each distinct minimum, optimum and maximum in `wanted` is one size of the sweep."""
        results = []
        for table in tables.arrange(self._models(), wanted or [{}], ranges):
            for member in table.members:
                results += self._sweep(table, member)
        return self._compared(results)
