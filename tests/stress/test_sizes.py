"""Jobs far larger than the usual. Time at ten times the size is in benchmarks/kernels.py."""

import numpy as np
import pytest

import opgraft
from tests.helpers import cases
from tests.helpers.processes import python

MEMORY_CAP = """
import resource, numpy as np, opgraft, opgraft.graph
from tests.helpers import cases
def cap(spare):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, used + spare))
"""


def capped(source, *arguments):
    environment = {"PYTHONPATH": str(cases.ROOT), "OPGRAFT_NUM_THREADS": "1"}
    return python(MEMORY_CAP + source, *arguments, env=environment, timeout=120).out


@pytest.mark.parametrize(
    "larger", [{"rois": 1280}, {"masks": 170}, {"size": (1600, 6080)}], ids=lambda d: next(iter(d))
)
def test_ten_times_the_job_needs_only_its_outputs_and_16_mb(larger):
    job = {"batch": 1, "rois": 128, "masks": 17, "size": (800, 1216)} | larger
    source = f"""
job = {job}
inputs = cases.make_inputs(**job | {{"masks": 1}}, spill=0)
inputs["gt_masks"] = np.ones((1, job["masks"], *job["size"]), np.uint8)
inputs["matches"] += job["masks"] - 1
opgraft.mask_target
cap(2 * 4 * job["rois"] * 80 * 28 * 28 + 16_000_000)
print(opgraft.mask_target(**inputs, num_classes=80)[0].min())
"""
    assert float(capped(source)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("options['mask_size'] = 1025", "mask_size"),
        ("options['sample_ratio'] = 65", "sample_ratio"),
        ("options['num_classes'] = 2**20 + 1", "num_classes"),
        ("inputs['gt_masks'] = np.broadcast_to(np.uint8(0), (2, 3, 65537, 65536))", "65536"),
        ("inputs['gt_masks'] = np.broadcast_to(0.0, (2, 3, 65537, 65536))", "65536"),
        ("options.update(num_classes=2**20, mask_size=1024)", "memory"),
        ("options.update(num_classes=20, mask_size=1024)", "memory"),
    ],
)
def test_past_a_limit_the_refusal_needs_no_memory(change, message):
    source = f"""
inputs, options = cases.make_inputs(), {{"num_classes": 1}}
{change}
opgraft.mask_target
cap(16_000_000)
try:
    opgraft.mask_target(**inputs, **options)
except opgraft.ArgumentError as error:
    print(error)
"""
    assert message in capped(source)


@pytest.mark.stress
@pytest.mark.parametrize("how", ["numpy", "ort"])
def test_outputs_past_2_to_the_31_elements(how):
    """Needs 18 GB. far_end_test.cpp is the quick form."""
    options = {"num_classes": 1024, "mask_size": 64}
    inputs = cases.make_inputs(batch=1, rois=513)
    inputs["cls_targets"][0, -1] = 1024
    if how == "numpy":
        outputs = opgraft.mask_target(**inputs, **options)
    else:
        with opgraft.load(opgraft.graph.mask_target_model(**options), device="cpu") as model:
            outputs = list(model.run(inputs).values())
    assert outputs[0].size > 2**31 and outputs[1].flat[-1] == 1
    last = {name: a if name == "gt_masks" else a[:, -1:] for name, a in inputs.items()}
    cases.assert_matches_reference([output[:, -1:] for output in outputs], last, **options)


@pytest.mark.stress
def test_thresholded_relu_past_2_to_the_31_elements():
    x = np.zeros(2**31 + 5, np.float16)
    x[-2] = 7
    y = opgraft.thresholded_relu(x, 1, -3, out=x)
    assert y[-3:].tolist() == [-3, 7, -3] and y[2**31 - 1] == y[0] == -3


@pytest.mark.parametrize("preset", ["gluoncv", "torchvision"])
@pytest.mark.parametrize("rois", [128, pytest.param(1280, marks=pytest.mark.stress)])
def test_the_standard_form_needs_300_mb_however_many_boxes(preset, rois):
    source = f"""
from benchmarks.measuring import extra_peak_bytes
from tests.helpers.sessions import session
inputs = cases.make_inputs(rois={rois}, masks=1, size=(800, 1216), spill=0)
inputs["gt_masks"] = inputs["gt_masks"].repeat(17, axis=1)
options = dict(num_classes=0, preset="{preset}")
plain, outputs = session(opgraft.graph.mask_target_model(**options), library=False), []
print(extra_peak_bytes(lambda: outputs.extend(plain.run(None, inputs))) - 2 * outputs[0].nbytes)
np.testing.assert_allclose(outputs, opgraft.mask_target(**inputs, **options), atol=cases.TOLERANCE)
"""
    assert int(capped(source)) < 300e6
