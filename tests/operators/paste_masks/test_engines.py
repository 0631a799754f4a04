"""PasteMasks on TensorRT: its size is a shape input, and its bools travel as float16."""

import onnx
import pytest
from onnx import TensorProto

import opgraft
from opgraft import graph
from tests.helpers import models, pasting, rigs
from tests.helpers.activations import activation_bytes

rig = rigs.fixture(rigs.DOUBLES + rigs.CARDS)
each_kind = pytest.mark.parametrize("binarize", [None, 0.5])

NAMES = "masks", "boxes", "size"


def profile(images=2, masks=5, size=(60, 80)):
    return {
        "masks": ((1, 0, 28, 28), (1, masks, 28, 28), (images, masks, 28, 28)),
        "boxes": ((1, 0, 4), (1, masks, 4), (images, masks, 4)),
        "size": ((1, 1), (20, 30), size),
    }


@each_kind
def test_the_size_changes_from_run_to_run(rig, binarize):
    with rig.load(graph.paste_masks_model(binarize=binarize), profile()) as model:
        for counts, size in [((2, 5), (60, 80)), ((2, 5), (33, 7)), ((1, 2), (9, 41))]:
            inputs = pasting.random_inputs(counts, size, cells=(28, 28))
            pasted = model.run(dict(zip(NAMES, inputs, strict=True)))["pasted"]
            pasting.assert_matches_reference(pasted, inputs, binarize=binarize)


@pytest.mark.parametrize(("binarize", "casts"), [(None, []), (0.5, [TensorProto.BOOL])])
def test_the_command_builds_a_plugin_with_a_cast_after_it(machine, cli, binarize, casts):
    path = models.save(graph.paste_masks_model(binarize=binarize))
    shapes = "masks=1x5x28x28", "boxes=1x5x4", "size=1x1:20x30:60x80"
    result = cli("build", path, "-o", "m.engine", *(w for s in shapes for w in ("--shape", s)))
    assert result.code == 0 and "plugin" in result.out
    network, config = machine.card.built
    plugin, *after = network._model.graph.node
    assert plugin.op_type == "PasteMasks" and [node.attribute[0].i for node in after] == casts
    assert list(config._profiles[0]._values) == ["size"]


@each_kind
def test_the_standard_form_builds_with_a_size_that_changes(binarize):
    pytest.importorskip("tensorrt_rtx")
    model = graph.paste_masks_model(mask_dtype="float16", binarize=binarize)
    (output,) = opgraft.build(model, "m.engine", shapes=profile(), backend="rtx").outputs
    assert output.dtype == ("float32" if binarize is None else "bool")


@each_kind
@pytest.mark.parametrize("inlined", [False, True])
def test_the_standard_form_needs_under_a_gigabyte_per_image(binarize, inlined):
    model = graph.paste_masks_model(binarize=binarize)
    if inlined:
        opgraft.convert(model, "plain.onnx", ops="standard", verify=False)
        model = onnx.load("plain.onnx")
    assert activation_bytes(model, profile(4, 100, (1080, 1920))) / 4 < 1e9
