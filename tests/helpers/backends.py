"""Every way to run the operators, behind one interface, so that one set of tests covers all."""

import functools
import importlib.util
import tempfile
import zlib

import numpy as np
import onnx
import pytest

import opgraft
from opgraft import _native
from opgraft.onnx_model.io import serde
from opgraft.onnx_model.passes import rewrites
from opgraft.operators import records
from opgraft.operators.base import calling, nodes
from opgraft.operators.mask_target.function import INPUT_NAMES, MaskTargetOptions
from opgraft.operators.thresholded_relu.record import relu_attributes
from opgraft.runtime.ort.session import PROVIDERS
from tests.helpers import native, rigs
from tests.helpers.sessions import session
from tools.operator_examples import example_model


class NumPy:
    float_types = ("float16", "bfloat16", "float32", "float64")
    has_gradient = True

    def mask_target(self, inputs, **options):
        return opgraft.mask_target(**inputs, **options, check=False)

    def call(self, op_type, inputs, attributes):
        record = records()[op_type]
        return calling.call(record.description, inputs, attributes)

    relu = staticmethod(opgraft.thresholded_relu)
    relu_grad = staticmethod(opgraft.thresholded_relu_grad)


class Onnx:
    has_gradient = False

    def __init__(self, run, float_types=("float16", "float32", "float64")):
        self.run, self.float_types = run, float_types

    def call(self, op_type, inputs, attributes):
        record = records()[op_type]
        feed = dict(zip(record.description.input_names, inputs, strict=True))
        return self.run(example_model(record, attributes, inputs), feed)

    def mask_target(self, inputs, **options):
        index = inputs["matches"].dtype
        model = opgraft.graph.mask_target_model(
            mask_dtype=inputs["gt_masks"].dtype, index_dtype=index, **options
        )
        return self.run(model, inputs | {"cls_targets": inputs["cls_targets"].astype(index)})

    def relu(self, x, threshold, value):
        model = opgraft.graph.thresholded_relu_model(
            dtype=x.dtype, threshold=threshold, value=value, rank=x.ndim
        )
        return self.run(model, {"x": x})[0]


def in_plain_session(library):
    return lambda model, inputs: session(model, library=library).run(None, inputs)


def inlined(model, inputs):
    rewrites.inline_standard_forms(edited := serde.from_proto(model))
    model = serde.to_proto(edited)
    onnx.checker.check_model(model, full_check=True)
    return session(model, library=False).run(None, inputs)


def loaded(device):
    def run(model, inputs):
        rigs.require_provider(PROVIDERS[device])
        if device == "tensorrt" and not _native.TENSORRT_HEADERS_VERSION.startswith("10."):
            pytest.skip("the plugins for TensorRT 10 were not built")
        with opgraft.load(model, device=device) as runner:
            return list(runner.run(inputs).values())

    return run


def as_engine(backend):
    def run(model, inputs):
        rigs.require_engines(backend)
        shapes = {
            name: (a.shape, *[tuple(max(n, 1) for n in a.shape)] * 2) for name, a in inputs.items()
        }
        for node in model.graph.node:
            for i in records()[node.op_type].description.size_inputs:
                shapes[node.input[i]] = tuple(inputs[node.input[i]].tolist())
        with tempfile.TemporaryDirectory() as folder:
            opgraft.build(model, f"{folder}/m.engine", shapes=shapes, backend=backend, tf32=False)
            with opgraft.load(f"{folder}/m.engine") as runner:
                return list(runner.run(inputs).values())

    return run


class Native:
    """The C++ and CUDA sources in a process of their own. The data's hash misaligns pointers."""

    def __init__(self, backend, **server):
        self.backend, self.server = backend, functools.partial(native.server, **server)
        self.has_gradient = backend != "plugin"
        self.float_types = NumPy.float_types[: 3 if backend == "plugin" else 4]

    def _ask(self, op_type, attributes, inputs, outputs, variant="apart"):
        noise = zlib.crc32(inputs[0].tobytes())
        offsets = (
            (0, 0)
            if self.backend == "plugin" or noise % 3 == 0
            else (noise >> 4 & 3, noise >> 8 & 3)
        )
        variant = variant if noise >> 12 & 1 else "apart"
        return self.server().ask(
            op_type, self.backend, attributes, inputs, outputs, offsets, variant
        )

    def call(self, op_type, inputs, attributes):
        record = records()[op_type]
        planned, _ = record.description.node(attributes).plan(calling.layouts(inputs), False)
        wanted = [(shape, onnx.helper.tensor_dtype_to_np_dtype(code)) for code, shape in planned]
        if self.backend != "plugin":
            return self._ask(op_type, attributes, inputs, wanted)
        # As an engine does it, with the casts of `prepare_for_plugins` on either side.
        model = serde.from_proto(example_model(record, attributes, inputs))
        rewrites.prepare_for_plugins(model)
        (node,) = nodes.custom_nodes(model)
        cast = [value.name.endswith("_float16") for value in (*node.inputs, *node.outputs)]
        given = [a.astype(np.float16) if c else a for a, c in zip(inputs, cast, strict=False)]
        carried = [
            (s, np.float16 if c else d)
            for (s, d), c in zip(wanted, cast[len(inputs) :], strict=True)
        ]
        fields = {n: v for n, v in nodes.attribute_values(node).items() if not isinstance(v, str)}
        outputs = self._ask(op_type, fields, given, carried)
        return [array.astype(dtype) for array, (_, dtype) in zip(outputs, wanted, strict=True)]

    def mask_target(self, inputs, **options):
        resolved = MaskTargetOptions.resolve(**options)
        output = (*inputs["matches"].shape, resolved.channels, *resolved.mask_size), np.float32
        return self._ask(
            "MaskTarget",
            resolved.attributes(),
            [inputs[n] for n in INPUT_NAMES],
            [output] * 2,
            "first-alone",
        )

    def relu(self, x, threshold, value):
        attributes = {"threshold": float(threshold), "value": float(value)}
        if self.backend == "plugin":  # its fields come from a node
            attributes = relu_attributes(x.dtype, threshold, value)
        return self._ask("ThresholdedReluEx", attributes, [x], [(x.shape, x.dtype)], "in-place")[0]

    def relu_grad(self, x, dy, threshold):
        return self._ask(
            "ThresholdedReluGrad",
            {"threshold": float(threshold)},
            [x, dy],
            [(x.shape, x.dtype)],
            "in-place",
        )[0]


@functools.cache
def described_in_torch(record):
    """The operator as its description alone gives it, beside any that its folder defines."""
    from opgraft.operators.base.torch_kernels import define_from

    return define_from(f"described_{record.description.op_type.lower()}", record.description)


def to_numpy(tensor):
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float().numpy().astype("bfloat16")
    return tensor.numpy()


class Torch(NumPy):
    def __init__(self, device):
        self.device = device

    def _tensor(self, array):
        torch = pytest.importorskip("torch")
        if self.device == "cuda" and not torch.cuda.is_available():
            pytest.skip("this torch has no CUDA")
        if array.dtype.name == "bfloat16":
            return (
                torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16).to(self.device)
            )
        return torch.from_numpy(array.copy()).to(self.device)

    def call(self, op_type, inputs, attributes):
        record = records()[op_type]
        rules = zip(inputs, record.description.inputs, strict=True)
        given = [array.tolist() if rule.sizes else self._tensor(array) for array, rule in rules]
        return [t.cpu().numpy() for t in described_in_torch(record)(given, **attributes)]

    def mask_target(self, inputs, **options):
        tensors = {name: self._tensor(array) for name, array in inputs.items()}
        return [t.cpu().numpy() for t in opgraft.torch.mask_target(**tensors, **options)]

    def relu(self, x, threshold, value):
        return to_numpy(opgraft.torch.thresholded_relu(self._tensor(x), threshold, value))

    def relu_grad(self, x, dy, threshold):
        x = self._tensor(x).requires_grad_()
        opgraft.torch.thresholded_relu(x, threshold).backward(self._tensor(dy))
        return to_numpy(x.grad)


def _all():
    yield "numpy", NumPy(), ()
    yield "ort-kernels", Onnx(in_plain_session(library=True)), ()
    yield "ort-functions", Onnx(in_plain_session(library=False)), ()
    yield "ort-inlined", Onnx(inlined), ()
    yield "load", Onnx(loaded("cpu"), NumPy.float_types), ()
    no_torch = pytest.mark.skipif(
        not importlib.util.find_spec("torch"), reason="torch is not installed"
    )
    yield "torch", Torch("cpu"), no_torch
    for level in ("portable", "avx2", "avx512"):
        lacking = pytest.mark.skipif(
            level not in _native.cpu_levels(), reason=f"this CPU has no {level}"
        )
        yield f"sanitized-{level}", Native("cpu", level=level), lacking
    yield "emulated-aarch64", Native("cpu", configuration="aarch64"), ()
    yield "emulated-cuda", Native("cuda"), ()
    yield "emulated-cuda-reversed", Native("cuda-reversed"), ()
    headers = native.tensorrt_headers()
    for index in range(len(headers) or 1):
        missing = pytest.mark.skipif(not headers, reason=native.NO_HEADERS)
        yield f"emulated-plugin-{index}", Native("plugin", name=f"plugin_server_{index}"), missing
    gpu_types = ("float16", "float32")
    yield "gpu-torch", Torch("cuda"), [pytest.mark.gpu, no_torch]
    yield (
        "gpu-plugin-host",
        Native("plugin", name="card_server", configuration="card"),
        pytest.mark.gpu,
    )
    yield "gpu-ort-cuda", Onnx(loaded("cuda")), pytest.mark.gpu
    yield "gpu-ort-tensorrt", Onnx(loaded("tensorrt"), gpu_types), pytest.mark.gpu
    yield "gpu-engine-tensorrt", Onnx(as_engine("tensorrt"), gpu_types), pytest.mark.gpu
    yield "gpu-engine-rtx", Onnx(as_engine("rtx"), gpu_types), pytest.mark.gpu


BACKENDS = [pytest.param(backend, id=name, marks=marks) for name, backend, marks in _all()]
WITH_GRADIENT = [param for param in BACKENDS if param.values[0].has_gradient]
