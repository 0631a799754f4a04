"""The costs in a profile that are easy to miss, each with its remedy."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from opgraft.benchmark import breakdown
from opgraft.benchmark.breakdown import Finding, Profile, Step, total_ms, total_share
from opgraft.benchmark.latency import Result
from opgraft.benchmark.layers.engine_profile import STANDARD_FORM
from opgraft.errors import listed
from opgraft.onnx_model import editing
from opgraft.operators import records
from opgraft.operators.base import nodes

# Below these shares of a run, a remedy would not show in its time.
_LEAST_FOR_CASTS = 0.02
_LEAST_FOR_TRANSFERS = 0.1
_HALVES = ir.DataType.FLOAT16, ir.DataType.BFLOAT16


def _names(steps: Sequence[Step]) -> list[str]:
    return list(dict.fromkeys(s.origin.node for s in sorted(steps, key=lambda s: -s.ms)))


def _finding(kind: str, steps: Sequence[Step], fact: str, remedy: str) -> Finding:
    cost = f"{total_ms(steps):.3f} ms, {total_share(steps):.1%} of the time"
    return Finding(kind, f"{fact} ({cost}); {remedy}", _names(steps), total_ms(steps))


def _is_added_cast(step: Step) -> bool:
    return step.origin.added and step.ran_as == "Cast"


def _low_precision_regions(model: ir.Model) -> dict[str, str]:
    """Give one name to all the nodes that pass half or quantised values to each other."""
    editing.infer_types(model)
    neighbours: dict[ir.Node, list[ir.Node]] = collections.defaultdict(list)
    for node in model.graph.all_nodes():
        for value in editing.inputs(node):
            if producer := value.producer():
                is_low = value.dtype in _HALVES or producer.op_type in breakdown.QUANTISERS
                if is_low or node.op_type == "QuantizeLinear":
                    neighbours[node].append(producer)
                    neighbours[producer].append(node)
    regions: dict[str, str] = {}
    for start in neighbours:
        waiting = [start]
        while waiting:
            if (name := nodes.label(node := waiting.pop())) not in regions:
                regions[name] = nodes.label(start)
                waiting += neighbours[node]
    return regions


def _fallbacks(steps: Sequence[Step]) -> Iterator[Finding]:
    """ONNX Runtime keeps arithmetic on shapes on the CPU, because it is quicker there."""
    work = [s for s in steps if not (s.origin.added or s.is_shape_arithmetic)]
    if on_cpu := [step for step in work if step.provider == "cpu"]:
        kinds = dict.fromkeys(step.origin.op_type for step in on_cpu)
        remedy = (
            f"the GPU provider has no kernel for {listed(kinds)} at "
            "this type and opset, so change one of those, or build an engine"
        )
        fact = f"{listed(_names(on_cpu))} fell back to the CPU"
        yield _finding("cpu_fallback", on_cpu, fact, remedy)


def _copies(steps: Sequence[Step], plain: Result) -> Iterator[Finding]:
    if copies := [step for step in steps if step.origin.op_type.startswith("Memcpy")]:
        fact = f"the model copies between host and device, at {listed(_names(copies))}"
        remedy = (
            "each copy also waits for the GPU. Replace the nodes that run on the CPU, and those "
            "whose sizes depend on values"
        )
        yield _finding("copies", copies, fact, remedy)
    if (share := plain.copies_ms / plain.p50_ms) >= _LEAST_FOR_TRANSFERS:
        message = (
            "copying the inputs and outputs between host and device takes "
            f"{plain.copies_ms:.3f} ms, {min(share, 1):.0%} of a plain run; pass torch or CuPy "
            "arrays with `device_outputs=True`"
        )
        yield Finding("copies", message, [], plain.copies_ms)


def _casts(steps: Sequence[Step], model: ir.Model | None) -> Iterator[Finding]:
    """Low precision about halves a layer's time, so a layer saves about what it now takes."""
    keep = "in float32 with `opgraft convert --keep-fp32`"
    added = list(filter(_is_added_cast, steps))
    widened = dict.fromkeys(step.origin.serves or step.origin.node for step in added)
    if total_share(added) >= _LEAST_FOR_CASTS:
        fact = f"ONNX Runtime has no float16 kernel here for {listed(widened)}"
        remedy = f"use the float32 model on this device, or keep those nodes {keep}"
        yield _finding("casts", added, f"{fact}, so it added casts that save nothing", remedy)
    regions = _low_precision_regions(model) if model else {}
    places = {s: regions.get(s.origin.serves or s.origin.node) for s in steps}
    inside = ((place, step) for step, place in places.items() if place and not _is_added_cast(step))
    casts, layers = list[Step](), list[Step]()
    for region in breakdown.grouped(inside).values():
        own = [step for step in region if step.origin.op_type in breakdown.CONVERSIONS]
        rest = [step for step in region if step.origin.op_type not in breakdown.CONVERSIONS]
        if total_ms(own) > total_ms(step for step in rest if step.origin.node not in widened):
            casts, layers = casts + own, layers + rest
    if total_share(casts) >= _LEAST_FOR_CASTS:
        saved = "they save, as no layer runs between them"
        if layers:
            saved = f"{listed(_names(layers))}, at {total_ms(layers):.3f} ms, can save"
        fact = f"the casts {listed(_names(casts))} cost more than {saved}"
        yield _finding("casts", casts, fact, f"keep that part {keep}")


def _standard_form_in(step: Step, profile: Profile) -> tuple[str, str] | None:
    """Return the node whose standard form the step is part of, and the remedy."""
    names = step.origin.node, *step.origin.fused
    written_out = [form[1] for form in map(STANDARD_FORM.match, names) if form]
    for name in (*names, *written_out):
        if name in profile.standard_forms:
            return name, profile.standard_forms[name]
    if written_out:
        return written_out[0], "use the file from before `opgraft convert --ops standard`"
    has_kernel = any(record.replaces == step.origin.op_type for record in records().values())
    if has_kernel and profile.device != "tensorrt":
        return step.origin.node, "`opgraft convert --ops custom` puts ours there"
    return None


def _standard_forms(steps: Sequence[Step], profile: Profile) -> Iterator[Finding]:
    forms = {step: found for step in steps if (found := _standard_form_in(step, profile))}
    for remedy, group in breakdown.grouped((forms[step][1], step) for step in forms).items():
        names = list(dict.fromkeys(forms[step][0] for step in group))
        fact = f"a standard form runs where a kernel could, for {listed(names)}"
        every = list(set(breakdown.flattened(group)))
        yield replace(_finding("standard_form", every, fact, remedy), nodes=names)


def find(
    steps: Sequence[Step], profile: Profile, model: ir.Model | None, plain: Result
) -> list[Finding]:
    found = [*_copies(steps, plain), *_casts(steps, model), *_standard_forms(steps, profile)]
    if profile.device != "cpu":
        found += _fallbacks(steps)
    return sorted(found, key=lambda finding: -finding.ms)
