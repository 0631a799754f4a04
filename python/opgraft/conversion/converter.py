"""`opgraft convert`: changes a model's precision or operators, and checks the result."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir

from opgraft import files
from opgraft.checking import cases, variations
from opgraft.checking.evidence import Evidence, Feeds
from opgraft.checking.reports import Case, Progress, Rounding
from opgraft.checking.runnable import Runnable
from opgraft.checking.standards import check_tolerance, random_outputs, standards_of
from opgraft.checking.trials import Trial
from opgraft.conversion.halving import Halving, KeptNode, read_patterns
from opgraft.conversion.writing import write_checked
from opgraft.errors import ArgumentError, FileError, OpgraftError, OpgraftWarning, choices
from opgraft.graph import editing, nodes, precisions, provenance, rewrites, saving, simulation
from opgraft.graph.storage import Source, read_model
from opgraft.runtime.interruption import interruptible

PRECISIONS = ("fp32", "fp16")
OPS = ("standard", "custom")


@dataclass(frozen=True)
class ConvertedModel:
    precision: str
    inlined_nodes: int
    adopted_nodes: int
    cases: list[Case] = field(default_factory=list)  # against the source; empty if unchecked
    rounding: Rounding | None = None
    kept_fp32: list[KeptNode] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    original: str | None = None  # where the source now is, if the result took its place


Conversion = ConvertedModel


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ArgumentError(f"unknown precision {precision!r}; {choices(precision, PRECISIONS)}")


class _Baseline:
    """The source's own results. Samples are read one at a time, and only the first is held."""

    def __init__(self, source: Source, graph: ir.Model, inputs: cases.Inputs | None) -> None:
        wide = simulation.widened(graph, rounded=False) if simulation.has_halves(graph) else graph
        self.runnable, self._source, self._inputs = Runnable(wide), source, inputs
        self.evidence = Evidence(self.runnable)
        label, feed = next(iter(self._feeds()))
        self.first = Trial(label, feed, self.evidence.run(feed))
        self._further: list[Trial] = []

    def _made_up(self, attempt: int) -> Feeds:
        return cases.generate(self.runnable, self._source, None, attempt=attempt)

    def _feeds(self) -> Feeds:
        return (
            self._made_up(0) if self._inputs is None else cases.given(self._inputs, self.runnable)
        )

    def trials(self) -> Iterator[Trial]:
        yield self.first
        if self._inputs is not None:
            for label, feed in itertools.islice(self._feeds(), 1, None):
                yield Trial(label, feed, self.evidence.run(feed))
        self._further += self.evidence.further_trials(self._made_up, given=self._inputs is not None)
        yield from self._further

    def extremes(self) -> Iterator[Trial]:
        """With no real inputs, these stand in for the ones that float16 is likeliest to fail on."""
        if self._inputs is None:
            for label, feed in variations.extremes(self.first.inputs, self._made_up):
                with contextlib.suppress(OpgraftError):
                    yield Trial(label, feed, self.runnable.run(feed))


def _baseline(source: Source, graph: ir.Model, inputs: cases.Inputs | None) -> _Baseline | str:
    """Return the reason if the source cannot be run. A fault in the user's inputs is raised."""
    try:
        return _Baseline(source, graph, inputs)
    except OpgraftError as error:
        if inputs is not None and (
            isinstance(error, ArgumentError | FileError) or "to run" in str(error)
        ):
            raise
        made_up = inputs is None and "to run" in str(error)
        advice = ". The inputs were made up; pass --inputs" if made_up else ""
        return f"the result is unchecked, since {source.name} cannot be run here: {error}{advice}"


@files.job()
def convert(
    model: files.PathLike | onnx.ModelProto,
    path: files.PathLike,
    *,
    precision: str | None = None,
    ops: str | None = None,
    fp16_io: bool = False,
    inputs: cases.Inputs | None = None,
    verify: bool = True,
    tolerance: float | None = None,
    keep_fp32: Sequence[str] = (),
    progress: Progress | None = None,
) -> ConvertedModel:
    """Write a converted copy of a model, once it has given the model's own results.

    Args:
        precision: "fp16" puts half precision into the graph. The nodes that would spoil the results
            stay in float32, and are listed in the result.
        ops: "standard" inlines our nodes' standard forms. "custom" turns ONNX's own nodes into
            ours where we have the operator.
        fp16_io: let the inputs and outputs of float16 nodes be float16 too.
        inputs: samples to check with, as for `opgraft.verify`. Without them, some are made up.
        verify: False skips the check, and with it the measuring of float16.
        tolerance: replaces the one that suits each output's precision.
        keep_fp32: patterns of the names, types or PyTorch modules of nodes to leave in float32.
        progress: called with (phase, steps done, steps in all).
    """
    check_precision(precision or "fp32")
    check_tolerance(tolerance)
    patterns = read_patterns(keep_fp32, precision)
    if ops is not None and ops not in OPS:
        raise ArgumentError(f"unknown ops {ops!r}; {choices(ops, OPS)}")
    if fp16_io and precision != "fp16":
        raise ArgumentError("float16 inputs and outputs need --precision fp16")
    if inputs is not None and not verify:
        raise ArgumentError("--inputs are for the check that --no-verify skips; give only one")
    source = read_model(model)
    original = saving.place_for_original(source.path, path)
    if precision == "fp32" and (found := precisions.precision(source.model)) in ("fp16", "bf16"):
        raise ArgumentError(
            f"{source.name} is in {found}, and its lost digits cannot be restored; export it again "
            "in fp32"
        )
    # In place, the result replaces a link itself, and so lies in the link's own folder.
    place = Path(path).parent / original.name if original else Path(path)
    origin = provenance.describe_origin(source.digest(), original or source.path, place)

    with interruptible():
        graph = editing.from_proto(source.with_weights(), keep_plugins=True)
        baseline = _baseline(source, graph, inputs) if verify else None
        notes = [baseline] if isinstance(baseline, str) else []
        baseline = baseline if isinstance(baseline, _Baseline) else None
        proto, adopted, checked, kept = source.model, 0, list[Case](), list[KeptNode]()
        if ops == "custom":
            proto = editing.to_proto(graph)
            adopted = rewrites.adopt_standard_nodes(proto)
            graph = editing.from_proto(proto, keep_plugins=True)
        # Before inlining, so that our nodes' coordinates stay in float32.
        if precision == "fp16":
            halving = Halving(graph, not fp16_io, patterns, inputs is None or baseline is None)
            if baseline:
                checked = halving.repair(
                    baseline.runnable, baseline.trials, tolerance, progress, baseline.extremes()
                )
            graph, kept = halving.result(), halving.kept()
            proto = editing.to_proto(graph)
        inlined = len(nodes.custom_nodes(proto)) if ops == "standard" else 0
        if ops == "standard":
            rewrites.inline_standard_forms(proto)
            graph = editing.from_proto(proto, keep_plugins=True)
        provenance.record_origin(proto, origin)
        if baseline:
            # The repair has seen every sample, and one more run shows that the file is that graph.
            trials = [baseline.first] if checked and not inlined else baseline.trials()
            written = write_checked(
                proto, graph, path, baseline.runnable, trials, tolerance, original
            )
            checked = checked or written
            notes += [*random_outputs(standards_of(graph)), *baseline.evidence.gaps()]
        else:
            saving.save_model(proto, path, keep_original_as=original)
    for note in notes:
        warnings.warn(note, OpgraftWarning, stacklevel=3)
    rounding: Rounding | None = "simulated" if checked and precision == "fp16" else None
    kept_as = str(original) if original else None
    return ConvertedModel(
        precisions.precision(proto), inlined, adopted, checked, rounding, kept, notes, kept_as
    )
