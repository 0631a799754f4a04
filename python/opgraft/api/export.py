"""`opgraft.export`: from a PyTorch module to a checked ONNX file."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from torch import nn

from opgraft.conversion.half.converter import to_half
from opgraft.conversion.kept_fp32 import KeptNode, read_patterns
from opgraft.conversion.pipeline import Pipeline
from opgraft.detection.export import recipe as detectors
from opgraft.detection.matching import comparator_for
from opgraft.errors import ArgumentError, check_choice, warn
from opgraft.exporter.custom_ops.user_operators import UserOperators, implemented
from opgraft.exporter.errors import naming_unusual_types
from opgraft.exporter.module.example import unwrapped
from opgraft.exporter.module.reference import Reference, evaluating, exclusive
from opgraft.exporter.pipeline import ExportRecipe, ModuleRecipe, check_against_module
from opgraft.exporter.tracing import Tracer
from opgraft.exporter.translation import check_opset
from opgraft.onnx_model import editing, tensors
from opgraft.onnx_model.analysis import precisions
from opgraft.onnx_model.metadata.size_limits import record_limits
from opgraft.operators.base import nodes
from opgraft.runtime.interruption import interruptible
from opgraft.support import files
from opgraft.support.libraries import Plugins, using_ort_plugins
from opgraft.verification.compare.comparison import check_tolerance
from opgraft.verification.judge import Judge
from opgraft.verification.reports import Case, Progress, Rounding


@dataclass(frozen=True)
class Export:
    """What `export` did. `--json` prints it field by field."""

    path: str  # the ONNX file
    precision: str  # of the written model, such as "fp16"
    inputs: tuple[tensors.TensorSpec, ...]  # the file's inputs
    outputs: tuple[tensors.TensorSpec, ...]  # the file's outputs
    custom_nodes: int  # how many nodes are opgraft's operators
    cases: list[Case]  # the comparisons with the module
    rounding: Rounding | None = None  # how half precision was rounded for the check
    kept_fp32: list[KeptNode] = field(default_factory=list)  # the nodes left in float32
    warnings: list[str] = field(default_factory=list)  # such as what the check left out
    limits: list[str] = field(default_factory=list)  # on the sizes, as stored in the file
    stored_images: int = 0  # copies of the example images that a detector's file holds
    replaced: list[str] = field(default_factory=list)  # torchvision's operators that became ours


def _pick_recipe(
    module: nn.Module | str, inputs: Any, dynamic_shapes: Any, checks: Any, store_images: bool
) -> ExportRecipe:
    if isinstance(module, str):
        from opgraft.detection.export.by_name import load_detector

        module = load_detector(module, inputs=inputs)
    module, checks = unwrapped(module), () if checks is None else checks
    if detectors.is_detector(module):
        return detectors.DetectorRecipe(module, inputs, dynamic_shapes, checks, store_images)
    if detectors.holds_detector(module):
        return detectors.HolderRecipe(module, inputs, dynamic_shapes, checks, store_images)
    return ModuleRecipe(module, inputs, dynamic_shapes, checks)


@files.job()
def export(
    module: nn.Module | str,
    example_inputs: Any,
    path: files.PathLike,
    *,
    dynamic_shapes: Any = None,
    precision: str = "fp32",
    verify: bool = True,
    tolerance: float | None = None,
    check_inputs: Any = (),
    keep_fp32: Sequence[str] = (),
    progress: Progress | None = None,
    opset: int | None = None,
    translations: Mapping[Any, Any] | None = None,
    standard_forms: Mapping[Any, Callable[..., Any]] | None = None,
    plugins: Plugins = (),
    store_images: bool = False,
) -> Export:
    """Export a module, in eval mode, to ONNX. The module is left as it was.

    torchvision's detectors are wrapped in a `Detector`, and compared with torchvision's own
    results. Their batch, height and width are dynamic unless you say otherwise.

    Args:
        module: a `torch.nn.Module`, or a name for `load_detector`.
        example_inputs: a tensor, a tuple of arguments, or a dict of them by name. A detector also
            takes paths of photographs and folders, or None for sample photographs.
        path: the ONNX file to write.
        dynamic_shapes: such as `{"x": {0: "batch"}}`. `torch.export.Dim` works in place of a name.
        precision: "fp32", or "fp16" or "bf16" with float32 inputs and outputs.
        verify: run the file in ONNX Runtime and compare it with the module. If they differ,
            nothing is written. Dynamic dimensions are also tried at 1 and around each size where
            the module may take another path, and the file stores the limits that this finds.
        tolerance: replaces the one that suits the precision.
        check_inputs: a list of further inputs to compare at, each in the form of the example.
        keep_fp32: patterns of the names, types or PyTorch modules of nodes to leave in float32.
        progress: called with a label, the steps done and their total.
        opset: the version of ONNX's operators: by default 18, or a later one if the model needs
            it. If it cannot hold a node, the error names that node.
        translations: for operators of your own. Each becomes the node that you name, as in
            `{torch.ops.acme.snake: "com.acme::Snake"}`, or what an ONNX Script function writes.
        standard_forms: such as `{"com.acme::Snake": snake}`: a plain PyTorch function of the node's
            inputs and attributes. It is stored in the file, for runtimes that lack your kernel.
        plugins: your own libraries for ONNX Runtime, whose kernels are then checked too.
        store_images: keep copies of a detector's first four images in the file, so that `verify`
            and `convert` have images in which it finds something.
    """
    if precision == "int8":
        raise ArgumentError(
            "INT8 is calibrated on real inputs; export in fp32, and then run `opgraft convert "
            "MODEL -o int8.onnx --precision int8 --inputs FOLDER`"
        )
    check_choice("unknown precision", precision, ["fp32", "fp16", "bf16"])
    check_tolerance(tolerance)
    files.check_writable(path)
    patterns, progress = read_patterns(keep_fp32, precision), progress or (lambda *_: None)
    opset, operators = check_opset(opset, precision), UserOperators(translations, standard_forms)
    recipe = _pick_recipe(module, example_inputs, dynamic_shapes, check_inputs, store_images)
    example = recipe.example
    # On a GPU, torch itself rounds float32 convolutions.
    tf32 = any(tensor.is_cuda for tensor in example.tensors)

    def judge_of(model: ir.Model) -> Judge:
        graph = editing.normalized(model)
        return Judge(graph, tolerance, tf32, comparator_for(graph))

    def make_judge(model: ir.Model) -> Judge | None:
        return judge_of(implemented(model)) if verify else None

    with using_ort_plugins(plugins), contextlib.ExitStack() as stack:
        with (
            exclusive(),
            detectors.refusing_unwrapped(example.module),
            evaluating(example) as state,
        ):
            original = recipe.original or example
            reference = Reference(original, state, operators.symbolic, original is not example)
            tracer = Tracer(recipe.dimensions, reference, opset, operators)
            stack.enter_context(naming_unusual_types(tracer.types))
            draft = recipe.draft(tracer, make_judge, progress)
        notes = [*reference.notes, *sorted(operators.notes), *draft.notes]
        replaced, evaluate = tracer.replaced, reference.detached()
        del state, reference, tracer  # which hold a copy of the weights
        if verify:
            operators.check(draft.model, draft.trials, judge_of)
        shapes = {name: array.shape for name, array in draft.trials[0].inputs.items()}
        tensors.record_example_shapes(draft.model, shapes)
        record_limits(draft.model, draft.limits)
        judge, baseline, cases = judge_of(draft.model), None, list[Case]()
        with interruptible():
            if verify:
                baseline, cases = check_against_module(judge, draft.trials, evaluate, progress)
            pipeline = Pipeline(judge.model, draft.model, baseline, progress, cases)
            if precision != "fp32":
                to_half(pipeline, precisions.BY_PRECISION[precision], patterns)
            pipeline.save(path)
    for note in (notes := [*pipeline.notes(), *notes]):
        warn(note, stacklevel=4)
    return Export(
        str(path),
        precisions.precision(pipeline.stored),
        tensors.input_specs(pipeline.stored),
        tensors.output_specs(pipeline.stored),
        len(nodes.custom_nodes(pipeline.stored)),
        pipeline.cases,
        pipeline.rounding,
        pipeline.kept,
        notes,
        draft.limits.describe(),
        draft.stored_images,
        replaced,
    )
