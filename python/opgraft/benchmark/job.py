"""`opgraft bench`: times several models at several sizes, and collects the warnings."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opgraft.benchmark import latency, tables
from opgraft.benchmark.layers import profiling
from opgraft.benchmark.layers.steps import Breakdown
from opgraft.benchmark.models import ModelInfo, ModelLoader, work_that_depends_on_values
from opgraft.engine.profiles import Profile
from opgraft.errors import OpgraftError
from opgraft.inputs.generated.ranges import Ends
from opgraft.inputs.images import options
from opgraft.inputs.samples import Feed, Samples
from opgraft.runtime.model import Model, OnConversion
from opgraft.support import libraries
from opgraft.verification import cases
from opgraft.verification.reports import Progress

SECONDS = 2.0
# The samples stay in memory, so that no reading is timed.
_MOST_SAMPLES = 1000
_MOST_BYTES = 1 << 30


@dataclass(frozen=True)
class Result(latency.Measurement):
    """One model at one size."""

    table: int = 0  # the models in one table got the same inputs
    size: int = 0  # its place in the sweep
    speed: float | None = None  # against the table's first model, at this size
    items_per_second: float | None = None  # along the first input's first axis
    made_up: bool = False
    inputs: str = "given"  # or "made up", "example images" or "sample photographs"
    preparation: list[str] = field(default_factory=list)  # of images
    layers: Breakdown | None = None


def _mean_batch_size(feeds: Sequence[Feed]) -> float | None:
    """Return the mean size of a batch. A vector is more often one signal than many samples."""
    batches = [
        next((value.shape[0] for value in feed.values() if getattr(value, "ndim", 0) > 1), None)
        for feed in feeds
    ]
    return None if None in batches else sum(filter(None, batches)) / len(feeds)


def _fitting_in_memory(samples: Iterable[tuple[str, Feed]], most: int) -> Iterator[Feed]:
    size = 0
    for _, feed in itertools.islice(samples, most):
        yield feed
        if (size := size + sum(getattr(v, "nbytes", 0) for v in feed.values())) > _MOST_BYTES:
            return


def _with_speeds(results: Sequence[Result]) -> list[Result]:
    firsts: dict[tuple[int, int], Result] = {}
    return [
        replace(r, speed=firsts.setdefault((r.table, r.size), r).p50_ms / r.p50_ms)
        for r in sorted(results, key=lambda r: (r.table, r.size))
    ]


@dataclass
class Benchmark:
    """Only one model is loaded at a time."""

    loader: ModelLoader
    seconds: float | None = None
    runs: int | None = None
    layers: bool = False
    on_conversion: OnConversion = None
    progress: Progress | None = None
    warnings: list[str] = field(default_factory=list)
    timelines: list[profiling.Timeline] = field(default_factory=list)
    # Called before each timing. By then the inputs are known, so it can refuse to overwrite one.
    check_outputs: Callable[[], None] = lambda: None

    @property
    def _seconds(self) -> float:
        return SECONDS if self.seconds is None else self.seconds

    def _warn(self, *messages: str) -> None:
        self.warnings += [message for message in messages if message not in self.warnings]

    @contextlib.contextmanager
    def _models(self) -> Iterator[list[ModelInfo]]:
        if self.runs and self.seconds:
            self._warn("`seconds` has no effect, since `runs` sets the number of runs")
        with libraries.using_plugins(self.loader.plugins):
            infos = [ModelInfo(path, self.loader) for path in self.loader.paths]
            self._warn(*self.loader.unused_options(infos))
            yield infos

    def _measure(self, info: ModelInfo, model: Model, feeds: list[Feed], **facts: Any) -> Result:
        self.check_outputs()
        name, seconds = str(info.path), self._seconds
        if self.progress:
            paths = self.loader.paths
            self.progress(f"timing {name}", paths.index(info.path), len(paths))
        on_conversion = None if facts.get("made_up") else self.on_conversion
        plain = latency.measure(
            name, model, feeds, seconds=seconds, runs=self.runs, on_conversion=on_conversion
        )
        items = _mean_batch_size(feeds)
        rate = None if items is None else items * plain.runs_per_second
        return Result(**vars(plain), items_per_second=rate, **facts)

    def _profiled(self, info: ModelInfo, feeds: list[Feed], result: Result) -> Result:
        """The timed model is closed by now, so its threads and memory do not disturb this."""
        if not self.layers:
            return result
        layers, timeline = profiling.profile(info, self.loader, feeds, result, self._seconds)
        self.timelines.append(timeline)
        return replace(result, layers=layers)

    def _finished(self, results: Sequence[Result]) -> list[Result]:
        if len({result.table for result in results}) > 1:
            self._warn(
                "the models take different shapes or kinds of input, so they are in separate "
                "tables, and speeds compare only within a table"
            )
        return _with_speeds(results)

    def on_given_inputs(
        self,
        inputs: Sequence[str],
        normalize: options.Normalize,
        resize: options.Resize,
    ) -> list[Result]:
        """Images are resized for each model, so the same files may give different inputs."""
        results, kinds = list[Result](), dict[object, int]()
        with self._models() as infos:
            readers = [Samples(inputs, e, normalize=normalize, resize=resize) for e in infos]
            most = min(self.runs or _MOST_SAMPLES, _MOST_SAMPLES)
            for info, reader in zip(infos, readers, strict=True):
                reader.check()
                feeds = list(_fitting_in_memory(reader, most))
                if len(feeds) < len(reader):
                    most = len(feeds)
                    reason = (
                        "as `runs` asks" if most == self.runs else "since they are kept in memory"
                    )
                    self._warn(f"timing only the first {most} of {len(reader)} samples, {reason}")
                # Sorted, so that neither the inputs' names nor an image's layout matters.
                kind = str([sorted(map(sorted, latency.shapes_of(f).values())) for f in feeds])
                facts = {"table": kinds.setdefault(kind, len(kinds))}
                with self.loader.load(info.path) as model:
                    result = self._measure(
                        info, model, feeds, preparation=reader.preparation, **facts
                    )
                results.append(self._profiled(info, feeds, result))
        return self._finished(results)

    def _warn_of_dependence(
        self, info: ModelInfo, model: Model, result: Result, other: Callable[[], Feed]
    ) -> None:
        """The graph shows most cases. A second run shows those inside kernels and bare engines."""
        # A detector's loops are those of NMS, and it is timed on real images.
        with_loops = not info.detections
        fact = info.graph and work_that_depends_on_values(info.graph, result.shapes, with_loops)
        if not fact and any(spec.is_dynamic for spec in model.outputs):
            with contextlib.suppress(OpgraftError):  # the other values may not suit the model
                again = latency.shapes_of(model.run(other()))
                if changed := [name for name in again if again[name] != result.output_shapes[name]]:
                    fact = f"the size of output {changed[0]!r} depends on the inputs' values"
        if fact:
            self._warn(
                f"{info.path}: {fact}. These were made up, so real inputs may take a very "
                "different time; pass some as `inputs`"
            )

    def _sweep(self, number: int, table: tables.Table, member: tables.Member) -> Iterator[Result]:
        def made_up(size: int, attempt: int = 0) -> Feed:
            return member.own(table.inputs(table.sizes[size], attempt))

        info, results = member.info, []
        facts = {"made_up": True, "inputs": table.source.label if table.source else "made up"}
        with self.loader.load(info.path) as model:
            for size in range(len(table.sizes)):
                feed = made_up(size)
                with cases.blaming_made_up_inputs(True):
                    result = self._measure(info, model, [feed], table=number, size=size, **facts)
                self._warn_of_dependence(info, model, result, functools.partial(made_up, size, 1))
                results.append(result)
        for result in results:
            yield self._profiled(info, [made_up(result.size)] if self.layers else [], result)

    def on_generated_inputs(
        self, wanted: Sequence[Profile], ranges: dict[str, Ends]
    ) -> list[Result]:
        """Each distinct minimum, optimum and maximum in `wanted` is one size of the sweep."""
        with self._models() as infos:
            results = [
                result
                for number, table in enumerate(tables.arrange(infos, wanted or [{}], ranges))
                for member in table.members
                for result in self._sweep(number, table, member)
            ]
        return self._finished(results)
