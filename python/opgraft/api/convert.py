"""`opgraft convert`: changes a model's precision, operators or extent, and checks the result."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from opgraft.conversion.half.converter import to_half
from opgraft.conversion.int8.calibration import Calibration
from opgraft.conversion.int8.converter import MIN_COSINE, to_int8, tolerance_for
from opgraft.conversion.kept_fp32 import KeptNode, read_names, read_patterns
from opgraft.conversion.pipeline import AccuracyLimit, Baseline, Pipeline
from opgraft.detection.evaluation import Dataset
from opgraft.detection.export import yolo
from opgraft.detection.inputs import input_source
from opgraft.detection.matching import comparator_for
from opgraft.errors import ArgumentError, FileError, OpgraftError, RunError, check_choice, warn
from opgraft.inputs.images.options import Normalize, Resize, refuse_without_images
from opgraft.inputs.samples import Inputs, Samples
from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.io.storage import digest, load_model, name_of, path_of, place_for_original
from opgraft.onnx_model.metadata import versioned
from opgraft.onnx_model.passes import cleanup, cpu, rewrites
from opgraft.operators.base import nodes
from opgraft.runtime.interruption import interruptible
from opgraft.runtime.loader import ModelLike
from opgraft.support import files
from opgraft.support.libraries import Plugins, using_ort_plugins
from opgraft.support.numbers import real_number
from opgraft.verification import cases
from opgraft.verification.compare.comparison import check_tolerance
from opgraft.verification.coverage import GraphCoverage
from opgraft.verification.judge import Judge
from opgraft.verification.references import find_original
from opgraft.verification.reports import Case, Progress, Rounding
from opgraft.verification.runnable import Runnable

_MAX_DROP = 0.01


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
    ap_drop: float | None = None  # the AP that it loses on the annotated images


def _check_choice(option: str, given: str | None, known: Sequence[str]) -> None:
    if given is not None:
        check_choice(f"unknown {option}", given, known)


def _read_share(option: str, given: float | None, default: float) -> float:
    if not 0 <= (share := default if given is None else real_number(option, given)) <= 1:
        raise ArgumentError(f"`{option}` must be from 0 to 1, such as {default}, got {given!r}")
    return share


def _check_source(source: ir.Model, precision: str | None) -> None:
    found = precisions.precision(source)
    from_half = found in precisions.BY_PRECISION and precision not in (None, found)
    if from_half or (precision == "int8" and found != "fp32"):
        raise ArgumentError(
            f"{name_of(source)} is in {found} already, and its lost digits cannot be restored; "
            "convert the float32 model that it came from, or export it again in fp32"
        )


def _baseline(
    judge: Judge, source: ir.Model, samples: Samples | None, accuracy: AccuracyLimit | None
) -> tuple[Baseline | None, list[str]]:
    """Return a warning if the source cannot be run. A fault in the user's inputs is raised."""
    reference, (original, _) = judge.reference, find_original(source, yolo.from_recipe)
    # Only the first file of a chain of conversions holds example images.
    metadata = {**original.metadata_props, **reference.graph.metadata_props}
    make_source = partial(input_source, reference, metadata)
    inputs = cases.CheckInputs(reference, source, make_source, bool(samples))
    try:
        coverage = GraphCoverage(reference, judge.comparator)
        return Baseline(judge, inputs, coverage, samples, accuracy=accuracy), []
    except OpgraftError as error:
        if samples and isinstance(error, ArgumentError | FileError | RunError):
            raise
        cause = f"{error}. {cases.GENERATED_ADVICE}" if isinstance(error, RunError) else error
        return None, [f"the result is unchecked, as {name_of(source)} cannot be run here: {cause}"]


def _accuracy_limit(
    reference: Runnable, annotations: files.PathLike, images: object, max_drop: float | None
) -> AccuracyLimit:
    limit = _read_share("max_drop", max_drop, _MAX_DROP)
    folder = images[0] if isinstance(images, list | tuple) and len(images) == 1 else images
    if not (isinstance(folder, str | os.PathLike) and Path(folder).is_dir()):
        raise ArgumentError("`annotations` need the folder of their images; pass it as `images`")
    dataset = Dataset(annotations, folder)
    before = dataset.evaluate(reference)
    return AccuracyLimit(lambda converted: before.drop_to(dataset.evaluate(converted)), limit)


def _inline_standard_forms(model: ir.Model) -> int:
    count = len(nodes.custom_nodes(model))
    rewrites.inline_standard_forms(model)
    return count + rewrites.inline_own_forms(model)


@files.job()
def convert(
    model: ModelLike,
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
    target: Literal["cpu"] | None = None,
    annotations: files.PathLike | None = None,
    images: files.PathLike | None = None,
    max_drop: float | None = None,
    detector: Literal["yolo"] | None = None,
    classes: Sequence[str] | files.PathLike = (),
    settings: Mapping[str, object] | None = None,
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
        inputs: samples to check with, as for `opgraft.verify`. Without them, some are generated.
            INT8 calibrates on most of them, and is checked on the rest.
        verify: False skips the check, and with it the search for nodes to leave in float32.
        tolerance: replaces the one that suits each output's precision. It is not for INT8.
        keep_fp32: patterns of the names, types or PyTorch modules of nodes to leave in float32.
        progress: called with (phase, steps done, steps in all).
        min_cosine: for INT8, the least cosine similarity with the source's results, after each
            row's mean is taken off. The default is 0.99. A detector is judged by what it finds.
        outputs: the names of values, or of the nodes that compute them, at which to cut the model.
        fold: replace the nodes whose results no input can change with those results.
        normalize: for images, "imagenet", "MEAN:STD" or (mean, std).
        resize: for images, the (height, width) where the model leaves them open.
        plugins: ONNX Runtime libraries with your own operators.
        target: "cpu" writes the graph that `opgraft.load` runs on a CPU. INT8 is then laid out
            for ONNX Runtime's integer kernels, and not for TensorRT.
        annotations: a COCO file. A detector may then lose at most `max_drop` of AP on it.
        images: the folder of the annotated images. The default is `inputs`.
        max_drop: 0.01 by default.
        detector: "yolo" adds letterboxing, decoding and NMS to a network with a raw YOLO head.
        classes: its class names, or a file of them. The default is the names in its metadata.
        settings: its `score_thresh`, `nms_thresh`, `detections_per_img`, `size` and `boxes_axis`.
    """
    _check_choice("precision", precision, ["fp32", "fp16", "bf16", "int8"])
    _check_choice("ops", ops, ["standard", "custom"])
    _check_choice("target", target, ["cpu"])
    _check_choice("detector", detector, ["yolo"])
    if (classes or settings) and not detector:
        raise ArgumentError('`classes` and `settings` need `detector="yolo"`')
    check_tolerance(tolerance)
    patterns, names = read_patterns(keep_fp32, precision), read_names("outputs", outputs)
    if fp16_io and precision != "fp16":
        raise ArgumentError('float16 inputs and outputs need `precision="fp16"`')
    if target and precision in precisions.BY_PRECISION:
        raise ArgumentError(
            f"a CPU gains nothing from {precision}; leave out `target` or `precision`"
        )
    if precision != "int8" and min_cosine is not None:
        raise ArgumentError('`min_cosine` needs `precision="int8"`; the others take `tolerance`')
    if precision == "int8" and inputs is None:
        raise ArgumentError(
            "INT8 is calibrated on real inputs, and generated ones would give it wrong ranges; "
            "pass `inputs`, with a folder of arrays or images such as the model will see"
        )
    if precision == "int8" and tolerance is not None:
        raise ArgumentError("INT8 is checked by its cosine; give `min_cosine`, not `tolerance`")
    checked_on = None if precision == "int8" else inputs
    for_the_check = {"inputs": checked_on, "min_cosine": min_cosine, "annotations": annotations}
    if not verify and (given := [n for n, value in for_the_check.items() if value is not None]):
        raise ArgumentError(f"`verify=False` skips the check that uses `{given[0]}`; give only one")
    min_cosine = _read_share("min_cosine", min_cosine, MIN_COSINE)
    if annotations is None and (max_drop is not None or images is not None):
        raise ArgumentError("`max_drop` and `images` need `annotations`, to measure the AP on")
    if inputs is None:
        refuse_without_images(normalize, resize)
    source = load_model(model)
    original = place_for_original(path_of(source), path)
    _check_source(source, precision)
    # In place, the result replaces a link itself, and so lies in the link's own folder.
    place = Path(path).parent / original.name if original else Path(path)
    recipe = yolo.recipe_of(source, classes, settings or {}) if detector else None
    origin = versioned.describe_origin(digest(source), original or path_of(source), place, recipe)

    with interruptible(), using_ort_plugins(plugins):
        source = yolo.from_recipe(source, recipe) if recipe else source
        whole = editing.normalized(source, keep_plugins=True)
        graph = cleanup.cut(whole, names) if names else whole
        tolerance = tolerance_for(min_cosine) if precision == "int8" else tolerance
        judge = Judge(graph, tolerance, comparator=comparator_for(graph))
        samples = accuracy = calibration = None
        if inputs is not None:
            samples = Samples(inputs, judge.reference, normalize=normalize, resize=resize)
            samples.check()
        if annotations is not None:
            accuracy = _accuracy_limit(judge.reference, annotations, images or inputs, max_drop)
        baseline, notes = _baseline(judge, source, samples, accuracy) if verify else (None, [])
        graph = cleanup.fold(graph) if fold else graph
        stored = source if graph is whole else graph
        pipeline = Pipeline(graph, stored, baseline, progress or (lambda *_: None), warnings=notes)

        adopted = pipeline.apply(rewrites.adopt_standard_nodes) if ops == "custom" else 0
        if precision not in (None, "fp32"):
            pipeline.apply(cpu.undo_cpu_passes)  # our convolutions compute only in float32
        # Before inlining, so that our nodes' coordinates stay in float32.
        if precision in precisions.BY_PRECISION:
            to_half(pipeline, precisions.BY_PRECISION[precision], patterns, keep_io=not fp16_io)
        elif precision == "int8" and samples:
            calibration = to_int8(pipeline, samples, patterns, min_cosine, target == "cpu")
        if target == "cpu":
            pipeline.apply(cpu.optimize_for_cpu)
        inlined = pipeline.apply(_inline_standard_forms) if ops == "standard" else 0
        pipeline.save(path, origin, original)
    for note in (notes := pipeline.notes()):
        warn(note, stacklevel=4)
    return ConvertedModel(
        precisions.precision(pipeline.model),
        inlined,
        adopted,
        pipeline.cases,
        pipeline.rounding,
        pipeline.kept,
        notes,
        str(original) if original else None,
        calibration,
        max(len(whole.graph) - len(graph.graph), 0),
        samples.preparation if samples else [],
        pipeline.accuracy_drop,
    )
