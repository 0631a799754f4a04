"""The CPU kernels, from NumPy and inside ONNX Runtime."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import opgraft
from benchmarks import peers
from benchmarks.measuring import (
    MASK_TOLERANCE,
    Result,
    Workload,
    check_agreement,
    extra_peak_bytes,
    faster,
    megabytes,
    race,
    within,
)
from opgraft.demo.steps import roi_align_model
from opgraft.onnx_model.io import serde
from opgraft.onnx_model.passes import rewrites
from opgraft.operators import records
from opgraft.operators.base.arrays import Array
from tools.operator_examples import example_model, reference_of

CLASSES = 80
_SPARE_BYTES = 16e6


def memory(work: Workload) -> Iterator[Result]:
    model = opgraft.graph.mask_target_model(num_classes=CLASSES)
    session = peers.session(model, work.threads)
    calls = {
        "from NumPy": partial(opgraft.mask_target, **work.inputs, num_classes=CLASSES),
        "inside ORT": partial(session.run, None, work.inputs),
    }
    outputs = 2 * 4 * work.inputs["matches"].size * CLASSES * 28 * 28
    for where, call in calls.items():
        peak = extra_peak_bytes(call)
        yield Result(
            f"Dense {where}, peak memory against the outputs' size",
            megabytes(peak),
            megabytes(outputs),
            f"{megabytes(peak - outputs)} more",
            "16 MB or less",
            peak - outputs <= _SPARE_BYTES,
        )


def dense(work: Workload) -> Iterator[Result]:
    models = opgraft.graph.mask_target_model(num_classes=CLASSES), roi_align_model(CLASSES)
    ours, peer = (partial(peers.session(m, work.threads).run, None, work.inputs) for m in models)
    expected = peer()
    check_agreement(ours(), expected, MASK_TOLERANCE)
    yield faster("Dense inside ORT, against Cast + RoiAlign + Expand", race(ours, peer), 6)

    out = [peers.aligned_floats(array.shape) for array in expected]
    fill = peers.streaming_fill(out, work.threads)
    out[1].fill(np.nan)
    fill()
    check_agreement(out, [np.ones_like(out[0]), np.zeros_like(out[1])])
    direct = partial(opgraft.mask_target, **work.inputs, num_classes=CLASSES, out=out)
    check_agreement(direct(), expected, MASK_TOLERANCE)
    yield within("Dense from NumPy with out=, against a streaming fill", race(direct, fill), 1.25)


def compact(work: Workload) -> Iterator[Result]:
    import torch
    from torchvision.models.detection.roi_heads import project_masks_on_boxes

    torch.set_num_threads(work.threads)
    ours = partial(opgraft.mask_target, **work.inputs, num_classes=0, preset="torchvision")
    peer = peers.project_batch(project_masks_on_boxes, work.inputs)
    check_agreement(list(ours()[0][:, :, 0]), peer(), MASK_TOLERANCE)
    yield faster("Compact, against torchvision's project_masks_on_boxes", race(ours, peer), 100)


def relu(work: Workload) -> Iterator[Result]:
    models = opgraft.graph.thresholded_relu_model(rank=1), peers.onnx_thresholded_relu()
    sessions = [peers.session(model, work.threads) for model in models]
    for power in range(12, 25, 2):
        x = np.random.default_rng(0).standard_normal(2**power, np.float32) + 1
        ours, peer = (partial(session.run, None, {"x": x}) for session in sessions)
        check_agreement(ours(), peer())
        size = f"{2 ** (power - 20)}M" if power >= 20 else f"{2 ** (power - 10)}K"
        case = f"ThresholdedRelu inside ORT, {size} float32, against ORT's own"
        times = race(ours, peer, seconds=0.5)
        yield faster(case, times, 1.5) if power == 24 else within(case, times, 1.1)


def _tenfold(inputs: dict[str, Array]) -> dict[str, dict[str, Array]]:
    rois, masks, matches = inputs["rois"], inputs["gt_masks"], inputs["matches"]
    more_rois = {name: np.repeat(a, 10, axis=1) for name, a in inputs.items() if a is not masks}
    copy = np.arange(matches.shape[1]) % 10
    return {
        "RoIs": inputs | more_rois,
        "instances": inputs
        | {"gt_masks": np.tile(masks, (1, 10, 1, 1)), "matches": matches + copy * masks.shape[1]},
        "pixels": inputs
        | {
            "gt_masks": masks.repeat(2, 2).repeat(5, 3),
            "rois": rois * np.array([5, 2, 5, 2], np.float32),
        },
    }


def scaling(work: Workload) -> Iterator[Result]:
    forms = {
        "Dense": partial(opgraft.mask_target, num_classes=CLASSES),
        "Compact": partial(opgraft.mask_target, num_classes=0, preset="torchvision"),
    }
    for what, large in _tenfold(work.inputs).items():
        for form, run in forms.items():
            calls = [partial(run, **given, out=run(**given)) for given in (large, work.inputs)]
            yield within(f"{form}, ten times the {what}", race(*calls, seconds=0.5), 12)


def operators(work: Workload) -> Iterator[Result]:
    """Every operator's typical call."""
    for op_type, record in records().items():
        typical = reference_of(record).TYPICAL
        inputs = typical.make_inputs(record)
        model = example_model(record, typical.attributes, inputs)
        feed = dict(zip(record.description.input_names, inputs, strict=True))
        ours = partial(peers.session(model, work.threads).run, None, feed)
        rewrites.inline_standard_forms(inlined := serde.from_proto(model))
        peer = partial(peers.session(serde.to_proto(inlined), work.threads).run, None, feed)
        check_agreement(ours(), peer(), record.tolerance)
        yield faster(f"{op_type} inside ORT, against its standard form", race(ours, peer))


CASES = (operators, memory, dense, compact, relu, scaling)
