"""PyramidRoiAlign's standard form: its opsets, its chunks and its memory."""

import numpy as np
import onnx
import pytest

from opgraft.graph import add_standard_forms, pyramid_roi_align_model
from tests.helpers import pyramids
from tests.helpers.activations import activation_bytes
from tests.helpers.processes import ROOT, python
from tests.helpers.pyramids import SCALES
from tests.helpers.sessions import session


@pytest.mark.parametrize(("opset", "ratio"), [(16, 0), (21, 2)])
def test_it_is_valid_in_old_and_new_opsets(opset, ratio):
    options = {"scales": SCALES, "sample_ratio": ratio, "canonical_size": 40}
    model = pyramid_roi_align_model(**options)
    model.opset_import[0].version = opset
    onnx.checker.check_model(add_standard_forms(model), full_check=True)
    # Enough for several chunks, the last of which is not full.
    rng = np.random.default_rng(0)
    levels, rois = (
        pyramids.make_levels(rng, (1, 64, 24, 37)),
        pyramids.make_rois(rng, 1, 173, (96, 148)),
    )
    feed = {"rois": rois} | {f"features_{i}": level for i, level in enumerate(levels)}
    (pooled,) = session(model, library=False).run(None, feed)
    pyramids.assert_matches_reference(pooled, levels, rois, pyramids.STANDARD_FORM_SLACK, **options)


@pytest.mark.parametrize(("dtype", "ratio"), [("float32", 0), ("float16", 2)])
def test_the_function_builds_on_tensorrt_rtx_in_under_half_a_gigabyte_per_image(dtype, ratio):
    shapes = {"rois": ((1, 0, 4), (1, 1000, 4), (4, 1000, 4))}
    for i in range(len(SCALES)):
        ends = (1, 8), (1, 200), (4, 336)
        shapes[f"features_{i}"] = [(batch, 256, side >> i, side >> i) for batch, side in ends]
    model = pyramid_roi_align_model(scales=SCALES, dtype=dtype, sample_ratio=ratio)
    assert activation_bytes(model, shapes) / 4 < 0.5e9


@pytest.mark.stress
@pytest.mark.parametrize("ratio", [2, 0])
def test_it_needs_under_half_a_gigabyte_in_onnx_runtime(ratio):
    source = f"""
        import numpy as np
        from benchmarks.measuring import extra_peak_bytes
        from opgraft.graph import pyramid_roi_align_model
        from tests.helpers import pyramids
        from tests.helpers.sessions import session

        rng = np.random.default_rng(0)
        levels = pyramids.make_levels(rng, (1, 256, 200, 304))
        feed = {{f"features_{{i}}": level for i, level in enumerate(levels)}}
        feed["rois"] = pyramids.make_rois(rng, 1, 1000, (800, 1216))
        feed["rois"][0, 0] = -1e4, -1e4, 1e4, 1e4
        model = pyramid_roi_align_model(scales={SCALES}, sample_ratio={ratio})
        runner = session(model, library=False)
        print(extra_peak_bytes(lambda: [runner.run(None, feed)[0].size for _ in range(3)]))
    """
    assert int(python(source, env={"PYTHONPATH": str(ROOT)}).out) < 0.5e9
