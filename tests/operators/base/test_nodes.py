"""Our nodes as other tools see them, and hand-made ones in a plain session."""

import numpy as np
import onnx
import pytest
from onnx import helper

import opgraft
from opgraft import graph
from tests.helpers import cases, models
from tests.helpers.sessions import session
from tests.operators.mask_target.reference import PRESETS
from tests.operators.thresholded_relu import reference as relu_reference

with_and_without = pytest.mark.parametrize("library", [True, False], ids=["kernels", "functions"])


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("dtype", cases.MASK_TYPES)
def test_mask_target_models_pass_the_checker(preset, dtype):
    model = graph.mask_target_model(num_classes=3, preset=preset, mask_dtype=dtype)
    onnx.checker.check_model(model, full_check=True)
    (node,) = model.graph.node
    strings = {a.name: a.s for a in node.attribute if a.s}
    assert strings == {"plugin_namespace": b"opgraft", "plugin_version": b"1"}
    assert (node.domain, node.op_type) == ("opgraft", "MaskTarget")


@pytest.mark.parametrize("rank", [None, 0, 3])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_relu_models_pass_the_checker(dtype, rank):
    model = graph.thresholded_relu_model(dtype=dtype, threshold=0.1, rank=rank)
    onnx.checker.check_model(model, full_check=True)
    assert model.graph.node[0].op_type == "ThresholdedReluEx"


@with_and_without
@pytest.mark.parametrize("shape", [(), (3,), (2, 0, 4), (1, 2, 3, 2, 2)])
def test_the_default_relu_model_takes_any_rank(library, shape):
    x = np.asarray(np.random.default_rng(0).normal(1, 1, shape), np.float32)
    (y,) = session(graph.thresholded_relu_model(), library=library).run(None, {"x": x})
    cases.assert_same(y, relu_reference.thresholded_relu(x, 1.0, 0.0))


@with_and_without
def test_nodes_with_different_options_share_a_model(library):
    first = {"num_classes": 2, "mask_size": 5}
    second = {"num_classes": 0, "mask_size": (3, 4), "preset": "mmdet"}
    body = [
        graph.mask_target_node(outputs=["a", "b"], **first),
        graph.mask_target_node(outputs=["c", "d"], **second),
        graph.thresholded_relu_node("rois", "e", threshold=5, value=-1),
        graph.thresholded_relu_node("rois", "f", threshold=20, value=2),
    ]
    model = graph.mask_target_model(num_classes=0)
    del model.graph.node[:], model.graph.output[:]
    model.graph.node.extend(body)
    for name in "abcdef":
        shape = [None] * (3 if name in "ef" else 5)
        model.graph.output.append(
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        )
    graph.add_standard_forms(model)
    onnx.checker.check_model(model, full_check=True)
    inputs = cases.make_inputs()
    results = session(model, library=library).run(None, inputs)
    cases.assert_matches_reference(results[:2], inputs, **first)
    cases.assert_matches_reference(results[2:4], inputs, **second)
    cases.assert_same(results[4], relu_reference.thresholded_relu(inputs["rois"], 5, -1))
    cases.assert_same(results[5], relu_reference.thresholded_relu(inputs["rois"], 20, 2))


def hand_made(**attributes):
    """A node with no function and no declared shapes, so that only the C++ can check it."""
    model = graph.mask_target_model(num_classes=0)
    del model.functions[:], model.graph.node[0].attribute[:]
    for name, value in attributes.items():
        model.graph.node[0].attribute.append(helper.make_attribute(name, value))
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    return model


def test_the_library_infers_shapes_and_fills_in_defaults():
    plain = session(hand_made(num_classes=3), library=True)
    assert [output.shape for output in plain.get_outputs()] == [["B", "N", 3, 28, 28]] * 2
    inputs = cases.make_inputs()
    cases.assert_matches_reference(plain.run(None, inputs), inputs, num_classes=3)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({}, "num_classes is required"),
        ({"num_classes": -2}, "num_classes must be from 0 to 1048576, got -2"),
        ({"num_classes": 2.5}, "num_classes must be one integer"),
        ({"num_classes": 1, "mask_size": [0, 3]}, "mask_size must be from 1 to 1024, got 0"),
        ({"num_classes": 1, "mask_size": [1, 2, 3]}, "mask_size must be 1 to 2 integers"),
        ({"num_classes": 1, "sample_ratio": 2**40}, "sample_ratio must be from"),
        ({"num_classes": 1, "aligned": "yes"}, "aligned must be one integer"),
        ({"num_classes": 1, "plugin_version": "2"}, "upgrade opgraft"),
        ({"num_classes": 1, "sampling_ratio": 1}, "unknown attribute 'sampling_ratio'"),
    ],
)
def test_bad_attributes_are_errors_in_any_session(attributes, message):
    with pytest.raises(Exception, match=message):
        session(hand_made(**attributes), library=True)
    with pytest.raises(opgraft.ArgumentError, match=f"node 'MaskTarget_mask_targets'.*{message}"):
        opgraft.load(hand_made(**attributes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rois": np.zeros((5, 4), np.float32)}, "rois must have shape"),
        ({"matches": np.zeros((2, 4), np.int64)}, "matches must have N = 5"),
        ({"gt_masks": np.zeros((1, 3, 4, 4), np.uint8)}, "gt_masks must have B = 2"),
        ({"gt_masks": np.zeros((2, 3, 4, 4))}, "gt_masks must be .*float64"),
    ],
)
def test_bad_tensors_are_errors_in_a_plain_session(changes, message):
    model, inputs = hand_made(num_classes=1), cases.make_inputs() | changes
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
        value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(inputs[value.name].dtype)
    with pytest.raises(Exception, match=message):
        session(model, library=True).run(None, inputs)


def test_an_output_too_large_for_memory_is_refused():
    with opgraft.load(graph.mask_target_model(num_classes=2**20, mask_size=1024)) as model:
        with pytest.raises(opgraft.ArgumentError, match="MiB is available"):
            model.run(cases.make_inputs())


@with_and_without
def test_a_node_inside_a_branch(library):
    model = models.parse("""(bool c, float[2] x) => (float[2] y) {
        y = If(c) <
            then_branch = a () => (float[2] p) { p = opgraft.ThresholdedReluEx<value = 9.0>(x) },
            else_branch = b () => (float[2] q) { q = Neg(x) }>
    }""")
    feed = {"c": np.array(True), "x": np.array([0, 2], np.float32)}
    assert session(model, library=library).run(None, feed)[0].tolist() == [9, 2]
