"""Every operator's examples, on every backend. A new operator needs no line here.

These are also the few tests of the operators that need inner names.
"""

import re

import numpy as np
import pytest
from onnx import helper, numpy_helper

import opgraft
from opgraft.operators import records
from opgraft.operators.base import calling
from opgraft.operators.base.writer import Writer
from tests.helpers import nms_cases
from tests.helpers.backends import BACKENDS, described_in_torch
from tests.helpers.sessions import session
from tools.operator_examples import example_model, reference_of

EXAMPLES = [
    pytest.param(record, example, id=f"{op_type}-{number}")
    for op_type, record in records().items()
    for number, example in enumerate(reference_of(record).EXAMPLES)
]
each_example = pytest.mark.parametrize(("record", "example"), EXAMPLES)
each_pytorch_example = pytest.mark.parametrize(
    ("record", "example"), [param for param in EXAMPLES if not param.values[0].cpu_only]
)


def check(record, example, inputs, outputs):
    expected = reference_of(record).of_node(inputs, record.options(example.attributes))
    for actual, wanted in zip(outputs, expected, strict=True):
        assert actual.shape == wanted.shape
        assert wanted.dtype in (actual.dtype, np.float64)
        np.testing.assert_allclose(actual.astype(float), wanted.astype(float), 0, record.tolerance)


@pytest.mark.parametrize(
    ("backend", "record", "example"),
    [
        pytest.param(
            *backend.values, *case.values, id=f"{backend.id}-{case.id}", marks=backend.marks
        )
        for backend in BACKENDS
        for case in EXAMPLES
        if not (case.values[0].cpu_only and re.search("emulated-cuda|plugin|torch", backend.id))
    ],
)
def test_a_backend_gives_the_reference(backend, record, example):
    inputs = example.make_inputs(record)
    check(
        record,
        example,
        inputs,
        backend.call(record.description.op_type, inputs, example.attributes),
    )


@each_pytorch_example
def test_pytorch_exports_the_node(tmp_path, record, example):
    torch = pytest.importorskip("torch")
    function, inputs = described_in_torch(record), example.make_inputs(record)
    sizes = [inputs[i].tolist() for i in record.description.size_inputs]
    tensors = tuple(map(torch.from_numpy, inputs[: len(inputs) - len(sizes)]))

    class Module(torch.nn.Module):
        def forward(self, *given):
            return function([*given, *sizes], **example.attributes)

    assert opgraft.export(Module(), tensors, tmp_path / "m.onnx").custom_nodes == 1
    with opgraft.load(tmp_path / "m.onnx", device="cpu") as model:
        feed = {spec.name: array for spec, array in zip(model.inputs, inputs, strict=False)}
        check(record, example, inputs, list(model.run(feed).values()))


@each_pytorch_example
def test_pytorch_keeps_sizes_symbolic(record, example):
    torch = pytest.importorskip("torch")
    function, inputs = described_in_torch(record), example.make_inputs(record)
    given = [
        array.tolist() if rule.sizes else torch.from_numpy(array)
        for array, rule in zip(inputs, record.description.inputs, strict=True)
    ]
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *given: function(given, **example.attributes),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    check(record, example, inputs, [tensor.numpy() for tensor in compiled(*given)])


@each_example
def test_the_standard_form_builds_on_tensorrt_rtx(tmp_path, record, example):
    pytest.importorskip("tensorrt_rtx")
    inputs = example.make_inputs(record)
    shapes = {
        rule.name: tuple(array.tolist()) if rule.sizes else array.shape
        for rule, array in zip(record.description.inputs, inputs, strict=True)
    }
    model = example_model(record, example.attributes, inputs)
    # TensorRT takes a convolution's weights only as constants, which is what they always are.
    for name, array in zip(record.description.input_names, inputs, strict=True):
        if name in ("weights", "bias"):
            model.graph.initializer.append(numpy_helper.from_array(array, name))
            del shapes[name]
    manifest = opgraft.build(model, tmp_path / "m.engine", shapes=shapes, backend="rtx")
    outputs = calling.call(record.description, inputs, example.attributes)
    assert [t.dtype for t in manifest.outputs] == [array.dtype.name for array in outputs]


@each_example
def test_a_node_inside_a_graph_gives_onnx_runtime_its_types(record, example):
    inputs = example.make_inputs(record)
    model = example_model(record, example.attributes, inputs)
    (node,) = model.graph.node
    for slot, name in enumerate(list(node.output)):
        node.output[slot] = f"inner_{name}"
        model.graph.node.append(helper.make_node("Identity", [f"inner_{name}"], [name]))
    feed = dict(zip(record.description.input_names, inputs, strict=True))
    check(record, example, inputs, session(model, library=True).run(None, feed))


def test_the_workspace_of_fixed_nms_does_for_every_smaller_shape():
    node = records()["FixedNms"].description.node({"iou_threshold": 0.5, "max_outputs": 100})

    def needed(*shape):
        return node.plan([(1, (*shape, 4), 0), (1, shape, 0), (7, shape, 0)], False)[1]

    table = [[needed(b, n) for n in (0, 1, 99, 100, 101, 1025, 2**30)] for b in (0, 1, 2, 9)]
    assert (np.diff(table, axis=0) >= 0).all() and (np.diff(table, axis=1) >= 0).all()
    assert table[1][-1] > 2**34


@pytest.mark.parametrize("name", ["tied scores", "all scores equal", "odd scores"])
def test_fixed_nms_needs_no_order_among_ties_from_top_k(monkeypatch, name):
    several = Writer.several

    def latest_first(op, count, op_type, *inputs, **attributes):
        if op_type != "TopK":
            return several(op, count, op_type, *inputs, **attributes)
        mirrored = op.Slice(inputs[0], [-1], [-(2**31)], [1], [-1])
        values, indices = several(op, count, op_type, mirrored, inputs[1], **attributes)
        return values, op.Shape(mirrored)[1] - 1 - indices

    monkeypatch.setattr(Writer, "several", latest_first)
    inputs, options, expected = nms_cases.case(name)
    feed = dict(zip(("boxes", "scores", "groups"), inputs, strict=True))
    model = opgraft.graph.fixed_nms_model(**options)
    nms_cases.assert_equal(session(model, library=False).run(None, feed), expected)
