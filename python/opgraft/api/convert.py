"""`opgraft convert`: changes a model's precision, operators or extent, and checks the result."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from opgraft.conversion import options
from opgraft.conversion.baseline import Baseline, try_baseline
from opgraft.conversion.half.converter import Halving
from opgraft.conversion.int8.converter import Calibration, Quantising
from opgraft.conversion.kept import KeptNode, read_patterns
from opgraft.conversion.options import OPS, PRECISIONS
from opgraft.conversion.writing import write_checked, write_quantised
from opgraft.errors import ArgumentError, OpgraftWarning
from opgraft.inputs.images.options import Normalize, Resize, refuse_without_images
from opgraft.inputs.samples import Inputs, Samples
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.io import saving
from opgraft.onnx_model.io.loading import read_model
from opgraft.onnx_model.metadata import conversion
from opgraft.onnx_model.passes import cleanup, cutting, rewrites
from opgraft.onnx_model.passes import rounding as simulation
from opgraft.operators.base import nodes
from opgraft.runtime.interruption import interruptible
from opgraft.support import files, protection
from opgraft.support.plugin_libraries import Plugins, using_ort_plugins
from opgraft.verification.reports import Case, Progress, Rounding
from opgraft.verification.runnable import Runnable
from opgraft.verification.standards import check_tolerance, random_outputs, standards_of


@dataclass(frozen=True)
class ConvertedModel:
    """What `convert` did. `--json` prints it field by field."""

    precision: str  # of the written model, such as "fp16"
    inlined_nodes: int  # ours that became their standard forms
    adopted_nodes: int  # ONNX's own that became ours
    cases: list[Case] = field(default_factory=list)  # against the source; empty if unchecked
    rounding: Rounding | None = None  # how half precision was rounded for the check
    kept_fp32: list[KeptNode] = field(default_factory=list)  # the nodes left in float32
    warnings: list[str] = field(default_factory=list)  # such as what the check left out
    original: str | None = None  # where the source now is, if the result took its place
    calibration: Calibration | None = None  # of INT8
    removed_nodes: int = 0  # by cutting and folding
    preparation: list[str] = field(default_factory=list)  # what was done to images


Conversion = ConvertedModel


@protection.job()
def convert(
    model: files.PathLike | onnx.ModelProto,
    path: files.PathLike,
    *,
    precision: str | None = None,
    ops: str | None = None,
    fp16_io: bool = False,
    inputs: Inputs | None = None,
    verify: bool = True,
    tolerance: float | None = None,
    keep_fp32: Sequence[str] = (),
    progress: Progress | None = None,
    min_cosine: float | None = None,
    outputs: Sequence[str] = (),
    fold: bool = False,
    normalize: Normalize = None,
    resize: Resize = None,
    plugins: Plugins = (),
) -> ConvertedModel:
    """Write a converted copy of a model, once it has given the model's own results.

    Args:
        model: an ONNX file, or a model in memory.
        path: the ONNX file to write.
        precision: "fp16", "bf16" or "int8", which is put into the graph. The nodes that would spoil
            the results stay in float32, and are listed in the result. "int8" needs `inputs`.
        ops: "standard" inlines our nodes' standard forms. "custom" turns ONNX's own nodes into
            ours where we have the operator.
        fp16_io: let the inputs and outputs of float16 nodes be float16 too.
        inputs: samples to check with, as for `opgraft.verify`. Without them, some are made up.
            INT8 calibrates on most of them, and is checked on the rest.
        verify: False skips the check, and with it the search for nodes to leave in float32.
        tolerance: replaces the one that suits each output's precision. It is not for INT8.
        keep_fp32: patterns of the names, types or PyTorch modules of nodes to leave in float32.
        progress: called with (phase, steps done, steps in all).
        min_cosine: for INT8, the least cosine similarity with the source's results, after each
            row's mean is taken off. The default is 0.99.
        outputs: the names of values, or of the nodes that compute them, at which to cut the model.
        fold: replace the nodes whose results no input can change with those results.
        normalize: for images, "imagenet", "MEAN:STD" or (mean, std).
        resize: for images, the (height, width) where the model leaves them open.
        plugins: ONNX Runtime libraries with your own operators.
    """
    options.check_choice("precision", precision, PRECISIONS)
    options.check_choice("ops", ops, OPS)
    check_tolerance(tolerance)
    patterns, names = read_patterns(keep_fp32, precision), options.read_outputs(outputs)
    if fp16_io and precision != "fp16":
        raise ArgumentError("float16 inputs and outputs need --precision fp16")
    options.check_inputs(precision, inputs is not None, verify)
    min_cosine = options.read_min_cosine(min_cosine, precision, verify, tolerance)
    if inputs is None:
        refuse_without_images(normalize, resize)
    source = read_model(model)
    original = saving.place_for_original(source.path, path)
    options.check_source(source, precision)
    # In place, the result replaces a link itself, and so lies in the link's own folder.
    place = Path(path).parent / original.name if original else Path(path)
    origin = conversion.describe_origin(source.digest(), original or source.path, place)
    half = precisions.BY_PRECISION.get(precision or "")

    with interruptible(), using_ort_plugins(plugins):
        whole = editing.from_proto(source.with_weights(), keep_plugins=True)
        graph = cutting.cut(whole, names) if names else whole
        reference = Runnable(
            simulation.widened(graph, rounded=False) if simulation.has_halves(graph) else graph
        )
        samples = None
        if inputs is not None:
            samples = Samples(inputs, reference, normalize=normalize, resize=resize)
            samples.check()
        graph = cleanup.fold(graph) if fold else graph
        removed = max(len(whole.graph) - len(graph.graph), 0)
        adopted, checked, kept, notes = 0, list[Case](), list[KeptNode](), list[str]()
        if ops == "custom":
            proto = editing.to_proto(graph)
            adopted = rewrites.adopt_standard_nodes(proto)
            graph = editing.from_proto(proto, keep_plugins=True)

        # Before inlining, so that our nodes' coordinates stay in float32.
        baseline, quantising = None, None
        if precision == "int8":
            assert samples is not None
            goal = min_cosine if verify else None
            quantising = Quantising(graph, reference.graph, patterns, samples, goal, progress)
            graph, kept, notes = quantising.result(), quantising.kept(), quantising.warnings()
        elif verify:
            found = try_baseline(source, reference, samples)
            baseline, notes = (found, []) if isinstance(found, Baseline) else (None, [found])
        if half:
            cautious = samples is None or baseline is None
            halving = Halving(graph, not fp16_io, patterns, cautious, half)
            if baseline:
                checked = halving.repair(
                    reference, baseline.trials, tolerance, progress, baseline.extremes()
                )
            graph, kept = halving.result(), halving.kept()
        proto = source.model if graph is whole else editing.to_proto(graph)
        inlined = len(nodes.custom_nodes(proto)) if ops == "standard" else 0
        if ops == "standard":
            rewrites.inline_standard_forms(proto)
            inlined += rewrites.inline_own_forms(proto)
            graph = editing.from_proto(proto, keep_plugins=True)

        conversion.record_origin(proto, origin)
        if baseline:
            # The repair has seen every sample, and one more run shows that the file is that graph.
            trials = [baseline.first] if checked and not inlined else baseline.trials()
            written = write_checked(proto, graph, path, reference, trials, tolerance, original)
            checked = checked or written
            notes += [*random_outputs(standards_of(graph)), *baseline.evidence.gaps()]
        elif quantising and quantising.examination:
            examination = quantising.examination
            checked = write_quantised(proto, graph, path, examination, min_cosine, original)
            notes += random_outputs(standards_of(graph))
        else:
            saving.save_model(proto, path, keep_original_as=original)
    for note in notes:
        warnings.warn(note, OpgraftWarning, stacklevel=3)
    return ConvertedModel(
        precisions.precision(proto),
        inlined,
        adopted,
        checked,
        "simulated" if checked and half else None,
        kept,
        [*(samples.warnings if samples else ()), *notes],
        str(original) if original else None,
        quantising.summary() if quantising else None,
        removed,
        samples.preparation if samples else [],
    )
