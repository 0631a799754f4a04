"""PasteMasks' standard form in ONNX Runtime. Its results are tested with the kernels'."""

import onnx
import pytest

from opgraft import graph
from tests.helpers import pasting
from tests.helpers.processes import ROOT, python
from tests.helpers.sessions import session

each_kind = pytest.mark.parametrize("binarize", [None, 0.5])


@each_kind
@pytest.mark.parametrize("opset", [16, 21])
def test_it_is_valid_in_old_and_new_opsets(binarize, opset):
    model = graph.paste_masks_model(binarize=binarize)
    model.opset_import[0].version = opset
    onnx.checker.check_model(graph.add_standard_forms(model), full_check=True)
    inputs = pasting.random_inputs((2, 3), (20, 30))
    feed = dict(zip(("masks", "boxes", "size"), inputs, strict=True))
    (pasted,) = session(model, library=False).run(None, feed)
    pasting.assert_matches_reference(pasted, inputs, binarize=binarize)


@pytest.mark.stress
@each_kind
def test_it_needs_under_a_gigabyte_beyond_its_output(binarize):
    """ONNX Runtime lays its memory out anew in the second run."""
    source = f"""
        from benchmarks.measuring import extra_peak_bytes
        from opgraft.graph import paste_masks_model
        from tests.helpers.pasting import random_inputs
        from tests.helpers.sessions import session

        runner = session(paste_masks_model(binarize={binarize}), library=False)
        inputs = random_inputs((1, 100), (1080, 1920), cells=(28, 28))
        feed, sizes = dict(zip(("masks", "boxes", "size"), inputs)), []
        peak = extra_peak_bytes(
            lambda: sizes.extend(runner.run(None, feed)[0].nbytes for _ in range(3))
        )
        print(peak - sizes[0])
    """
    assert int(python(source, env={"PYTHONPATH": str(ROOT)}).out) < 1e9
