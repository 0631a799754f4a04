"""Says what a comparison was made with, and what it can and cannot show."""

from opgraft.onnx_model import editing
from opgraft.onnx_model.analysis import custom_nodes, precisions
from opgraft.onnx_model.analysis.dataflow import Flow
from opgraft.onnx_model.metadata import conversion, detector
from opgraft.onnx_model.passes import rounding
from opgraft.operators.base import nodes
from opgraft.verification.references import Reference
from opgraft.verification.subjects import Subject, cpu_runtime


def describe_reference(subject: Subject, reference: Reference) -> str:
    which = reference.name if reference.is_other_file or subject.is_engine else "its own graph"
    ours = "standard form" if subject.on_cpu else "CPU kernel"
    with_ours = f" with {ours}" if nodes.custom_nodes(reference.runnable.outline) else ""
    wide = " in float32" if reference.widened else ""
    return f"{which}{wide}, on {cpu_runtime()}{with_ours}, optimiser off"


def scope(subject: Subject, reference: Reference) -> tuple[list[str], list[str]]:
    """Return what a pass shows, and what it does not."""
    shown, unknown = [], []
    ours = bool(nodes.custom_nodes(subject.source.model))
    if reference.is_other_file:
        shown.append(f"it gives the results of {reference.name}")
    else:
        if not subject.on_cpu:
            shown.append("it gives the same results on the GPU as on the CPU")
        elif ours:
            shown.append("our kernels agree with the file's standard forms")
        for op in custom_nodes.own_operators(subject.source.model) if subject.on_cpu else ():
            if not op.has_function:
                unknown.append(f"whether the kernel of {op} is right: it has no standard form")
            elif op.library:
                shown.append(
                    f"the kernel of {op} in {op.library.name} agrees with its standard form"
                )
            else:
                unknown.append(
                    f"whether your kernel of {op} agrees with its standard form; name its library "
                    "with --plugin"
                )
        if reference.widened:
            shown.append("rounding each node's result keeps its outputs within the tolerance")
        shown = shown or ["it runs, and ONNX Runtime's optimiser does not change its results"]
        narrow = precisions.precision(subject.source.model) != "fp32"
        lost = ", or what rounding its weights has cost" if narrow else ""
        unknown.append(
            "what INT8 has cost: that takes its float32 source and real inputs"
            if conversion.CALIBRATION_KEY in subject.graph.metadata_props
            else f"whether the graph itself is right{lost}: there is no independent model to "
            "compare it with; name one with --against"
        )
    return shown, unknown


def never_shown(subject: Subject, made_up: bool) -> list[str]:
    """Return what a pass does not show, whatever the reference."""
    unknown = []
    if subject.loaded is None:
        unknown.append("whether it loads: ONNX Runtime's CPU provider lacks its bfloat16 nodes")
    if made_up and detector.IMAGES_KEY in subject.graph.metadata_props:
        unknown.append("how it does on other images: these were the export's; pass --inputs")
    elif made_up:
        unknown.append("how it does on real inputs: these were made up; pass --inputs")
    return unknown


def unrounded(subject: Subject) -> list[str]:
    """The simulation rounds a value by its type, which an unknown operator hides."""
    values = list(editing.all_values(subject.graph)) if subject.rounding == "simulated" else []
    halves = (value for value in values if value.dtype in rounding.HALVES)
    after = Flow(subject.graph).downstream(halves, lambda _, result, __: result.type is None)
    return [
        f"the type of {value.name!r} is unknown, so it and what follows were not rounded; declare "
        "it in the model, or verify on a GPU"
        for value in values
        if value.type is None and value in after and value.uses()
    ][:1]
