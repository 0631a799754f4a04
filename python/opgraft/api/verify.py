"""`opgraft.verify`: holds a model to the best reference that there is, and says which that was."""

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from opgraft.engine import profiles
from opgraft.errors import ArgumentError, OpgraftWarning
from opgraft.inputs.files.results import Origin
from opgraft.inputs.generated.ranges import Ranges, is_within, read_ranges
from opgraft.inputs.images.options import Normalize, Resize, refuse_without_images
from opgraft.inputs.samples import Inputs, Run, Samples
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.io.loading import read_model
from opgraft.onnx_model.metadata import conversion
from opgraft.runtime.interruption import interruptible
from opgraft.runtime.loader import ModelLike, engine_path, load
from opgraft.runtime.model import OnConversion
from opgraft.support import files
from opgraft.support.plugin_libraries import Plugins, using_plugins
from opgraft.verification import cases
from opgraft.verification.baselines import Baseline, GraphBaseline
from opgraft.verification.expectations import Expect, Expectations
from opgraft.verification.judging import Check
from opgraft.verification.peers import EngineBaseline, SavedBaseline
from opgraft.verification.references import find_reference
from opgraft.verification.reports import Progress, Report
from opgraft.verification.standards import check_tolerance
from opgraft.verification.subjects import Subject, open_subject
from opgraft.verification.variations import Feeds


def _refuse_clashes(
    model: ModelLike,
    inputs: object,
    onnx_path: object,
    against: ModelLike | None,
    expect: object,
    layers: bool,
) -> None:
    # For an engine, --onnx names its source, and so goes with either of the others.
    named = {"--expect": expect, "--against": against}
    named["--onnx"] = None if engine_path(model) else onnx_path
    if len(given := [flag for flag in named if named[flag] is not None]) > 1:
        raise ArgumentError(f"{' and '.join(given)} each name the reference; give only one")
    if expect is not None and inputs is None:
        raise ArgumentError("--expect needs the inputs that gave those results; add --inputs")
    if layers and (expect is not None or (against is not None and engine_path(against))):
        raise ArgumentError(
            f"--layers and --plot need inner values, which {given[0]} does not have here; leave "
            "them out, or compare with an ONNX model"
        )


def _graph_baseline(
    subject: Subject,
    onnx_path: ModelLike | None,
    against: ModelLike | None,
    tolerance: float | None,
    made_up: bool,
) -> GraphBaseline:
    named = against if against is not None or subject.is_engine else onnx_path
    # Made-up inputs lie outside the ranges that INT8 was calibrated for.
    if made_up and named is None and conversion.CALIBRATION_KEY in subject.graph.metadata_props:
        named = subject.source.path or subject.source.model
    reference = find_reference(subject.source, subject.graph, named, not subject.on_cpu)
    if against is None:
        return GraphBaseline(subject, reference, tolerance, Origin())
    # Unlike an original, a peer may be the coarser of the two.
    peer = read_model(against)
    reference = replace(reference, name=peer.name, is_other_file=True)
    origin = Origin(precision=precisions.precision(peer.model))
    return GraphBaseline(subject, reference, tolerance, origin)


def verify(
    model: ModelLike,
    inputs: Inputs | None = None,
    *,
    device: str = "auto",
    onnx_path: files.PathLike | None = None,
    shapes: profiles.Shapes = None,
    tolerance: float | None = None,
    plugins: Plugins = (),
    allow_host_code: bool = False,
    on_conversion: OnConversion = None,
    layers: bool = False,
    progress: Progress | None = None,
    expect: Expect | None = None,
    against: ModelLike | None = None,
    ranges: Ranges = None,
    normalize: Normalize = None,
    resize: Resize = None,
) -> Report:
    """Compare a model or an engine with a reference, and report the worst error of each output.

    The reference is `expect` or `against`. Without those it is the original of a converted model
    or an engine, or else the model's own graph in float32 with our nodes' standard forms. The
    report says which, and what that can show. Half precision is really rounded, on the CPU too.

    Args:
        model: an ONNX file, an `onnx.ModelProto` or an engine's file.
        inputs: arrays by name, a list of those, or files or a folder as for `--inputs`. Without
            them, valid ones are made up: for an engine, at each profile's ends and optimum. A bad
            file among many is listed in the report's `unchecked`, and fails it.
        device: where an ONNX model runs, as for `opgraft.load`.
        onnx_path: the model that an engine was built from. For an ONNX model, its original.
        shapes: the shapes of made-up inputs, as for `opgraft.build`.
        tolerance: replaces the one that suits each output's precision.
        plugins: libraries of your own operators, for ONNX Runtime or TensorRT.
        allow_host_code: run code stored in the engine. Only for files that you trust.
        on_conversion: called with an `InputConversion` for each input whose type is changed.
        layers: compare the inner values too. That is always done if an ONNX model fails.
        progress: called with (phase, steps done, steps in all).
        expect: the results that `inputs` should give: a file or a folder that `opgraft run` wrote,
            arrays by name, or a list of those.
        against: another model or engine, with the same inputs and outputs.
        ranges: `{name: (low, high)}`, the values of made-up inputs.
        normalize: for images, "imagenet", "MEAN:STD" or (mean, std).
        resize: for images, the (height, width) where the model leaves them open.
    """
    cases.refuse_both(inputs, shapes, ranges)
    check_tolerance(tolerance)
    _refuse_clashes(model, inputs, onnx_path, against, expect, layers)
    if inputs is None:
        refuse_without_images(normalize, resize)
    other = None if against is None else engine_path(against)
    with interruptible(), using_plugins(plugins) as for_engines, contextlib.ExitStack() as stack:
        own: Sequence[Path] = for_engines if engine_path(model) or not other else ()
        needs_graph = layers or (expect is None and against is None)
        subject = stack.enter_context(
            open_subject(model, device, onnx_path, own, allow_host_code, needs_graph)
        )
        signature = subject.signature
        if other:
            engine = load(other, plugins=for_engines, allow_host_code=allow_host_code)
            stack.enter_context(engine)
            # Inputs must lie in an engine's profiles.
            signature = signature if subject.is_engine else engine
        samples = None
        if inputs is not None:
            apart = subject.outputs if expect is not None else ()
            samples = Samples(inputs, signature, normalize=normalize, resize=resize, outputs=apart)
        baseline: Baseline
        if samples and expect is not None:
            saved = Expectations(expect, samples, subject.outputs)
            baseline = SavedBaseline(subject, saved, samples.images.recipes, tolerance)
        elif other:
            baseline = EngineBaseline(subject, engine, str(other), tolerance)
        else:
            baseline = _graph_baseline(subject, onnx_path, against, tolerance, inputs is None)
        # Values are made up from the nodes that read them, which only an ONNX file shows.
        source = subject.source
        if subject.is_opaque and against is not None and not other:
            source = read_model(against)

        def made_up(attempt: int) -> Feeds:
            return cases.generate(signature, source, shapes, attempt=attempt, ranges=ranges)

        check = Check(subject, baseline, on_conversion, progress)
        with cases.blaming_made_up_inputs(inputs is None):
            if samples:
                check.judge_given(samples)
            else:
                runs = (Run(label, dict(feed)) for label, feed in made_up(0))
                check.judge_made_up(map(baseline.trial, runs))
            allowed = partial(is_within, read_ranges(ranges))
            check.judge_made_up(baseline.further_trials(made_up, inputs is not None, allowed))
        report = check.report(layers, samples)
    for note in report.warnings:
        warnings.warn(note, OpgraftWarning, stacklevel=2)
    return report
