"""`opgraft.verify`: holds a model to the best reference that there is, and says which that was."""

import contextlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from opgraft.detection.export import yolo
from opgraft.detection.inputs import input_source
from opgraft.detection.matching import comparator_for
from opgraft.engine import profiles
from opgraft.errors import ArgumentError, warn
from opgraft.inputs.generated.values import Ranges
from opgraft.inputs.images.options import Normalize, Resize, refuse_without_images
from opgraft.inputs.samples import Inputs, Samples, Signature
from opgraft.onnx_model.analysis import precisions
from opgraft.runtime.interruption import interruptible
from opgraft.runtime.loader import ModelLike, engine_path, load
from opgraft.runtime.model import OnConversion
from opgraft.support import files
from opgraft.support.libraries import Plugins, using_plugins
from opgraft.verification import cases, references
from opgraft.verification.check import Check
from opgraft.verification.compare.comparison import check_tolerance, coarsest
from opgraft.verification.judge import Judge
from opgraft.verification.references import Expect, ReferenceModel
from opgraft.verification.reports import Progress, Report
from opgraft.verification.runnable import Runnable
from opgraft.verification.subjects import Subject, open_subject


def _refuse_clashes(
    model: ModelLike, onnx_path: object, against: ModelLike | None, expect: object, layers: bool
) -> None:
    # An engine's `onnx_path` names its source, and so goes with either of the others.
    named = {"`expect`": expect, "`against`": against}
    named["`onnx_path`"] = None if engine_path(model) else onnx_path
    if len(given := [argument for argument in named if named[argument] is not None]) > 1:
        raise ArgumentError(f"{' and '.join(given)} each name the reference; give only one")
    if layers and (expect is not None or (against is not None and engine_path(against))):
        raise ArgumentError(
            f"the layers need inner values, which {given[0]} does not have here; leave out "
            "`layers` and any plot, or compare with an ONNX model"
        )


def _make_judge(
    subject: Subject, found: ReferenceModel, tolerance: float | None, generated: bool, is_peer: bool
) -> Judge:
    graph, precision = found.graph, "fp32"
    if subject.is_opaque:  # no graph shows the engine's precision
        precision = coarsest(subject.origin.precision, "tf32" if subject.origin.tf32 else "fp32")
    if generated and subject.is_calibrated and found.is_other_file:
        graph = references.clipped_like(graph, subject.graph)
    if is_peer:  # unlike an original, it may be the coarser of the two
        precision = coarsest(precision, precisions.precision(found.source))
    # A lone file on the CPU can only show that our kernels agree with its standard forms.
    reference = Runnable.in_float32(graph, kernels=found.is_other_file or not subject.on_cpu)
    model = found.graph if subject.is_opaque else subject.graph
    comparator = comparator_for(found.graph) or comparator_for(subject.graph)
    return Judge(
        model, tolerance, subject.origin.tf32, comparator, reference=reference, precision=precision
    )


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
        inputs: arrays by name, a list of those, or files or a folder. Without them, valid ones are
            generated, and a detector gets photographs. Other sizes are tried too. A bad file among
            many is listed in the report's `unchecked`, and fails it.
        device: where an ONNX model runs, as for `opgraft.load`.
        onnx_path: the model that an engine was built from. For an ONNX model, its original.
        shapes: the shapes of generated inputs, as for `opgraft.build`.
        tolerance: replaces the one that suits each output's precision.
        plugins: libraries of your own operators, for ONNX Runtime or TensorRT.
        allow_host_code: run code stored in the engine. Only for files that you trust.
        on_conversion: called with an `InputConversion` for each input whose type is changed.
        layers: compare the inner values too. That is always done if an ONNX model fails.
        progress: called with (phase, steps done, steps in all).
        expect: the results that `inputs` should give: a file or a folder that `opgraft run` wrote,
            arrays by name, or a list of those.
        against: another model or engine, with the same inputs and outputs.
        ranges: `{name: (low, high)}`, the values of generated inputs.
        normalize: for images, "imagenet", "MEAN:STD" or (mean, std).
        resize: for images, the (height, width) where the model leaves them open.
    """
    cases.refuse_both(inputs, shapes, ranges)
    check_tolerance(tolerance)
    _refuse_clashes(model, onnx_path, against, expect, layers)
    if inputs is None:
        if expect is not None:
            raise ArgumentError("`expect` needs the inputs that gave those results; pass `inputs`")
        refuse_without_images(normalize, resize)
    other = None if against is None else engine_path(against)
    with interruptible(), using_plugins(plugins) as for_engines, contextlib.ExitStack() as stack:
        own: Sequence[Path] = for_engines if engine_path(model) or not other else ()
        needs_graph = layers or (expect is None and against is None)
        subject = stack.enter_context(
            open_subject(model, device, onnx_path, own, allow_host_code, needs_graph)
        )
        signature: Signature = subject.loaded or subject.runnable
        if other:
            engine = load(other, plugins=for_engines, allow_host_code=allow_host_code)
            stack.enter_context(engine)
            # Inputs must lie in an engine's profiles.
            signature = signature if subject.is_engine else engine
        samples = None
        if inputs is not None:
            apart = subject.outputs if expect is not None else ()
            samples = Samples(inputs, signature, normalize=normalize, resize=resize, outputs=apart)

        peer = None if other else against
        named = peer if peer is not None or subject.is_engine else onnx_path
        found = references.find_reference(subject, named, yolo.from_recipe)
        metadata = {**subject.source.metadata_props, **found.source.metadata_props}
        # Values are generated from the nodes that read them, which only an ONNX file shows.
        nodes = found.source if subject.is_opaque else subject.source
        make_source = partial(input_source, signature, metadata)
        feeds = cases.CheckInputs(signature, nodes, make_source, inputs is not None, shapes, ranges)
        generated = inputs is None and not feeds.source()
        judge = _make_judge(subject, found, tolerance, generated, peer is not None)

        reference: references.Reference
        if samples and expect is not None:
            reference = references.SavedReference(subject, expect, samples, judge)
        elif other:
            reference = references.EngineReference(subject, engine, str(other), judge)
        else:
            reference = references.GraphReference(subject, found, judge)
        check = Check(subject, reference, judge, feeds, samples, progress or (lambda *_: None))
        with cases.blaming_made_up_inputs(generated):
            check.run(on_conversion)
        report = check.report(layers)
    for note in report.warnings:
        warn(note)
    return report
