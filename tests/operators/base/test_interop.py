"""Our modules and functions go wherever PyTorch's own go."""

import copy
import io
import pickle

import onnxruntime
import pytest
import torch
from torch import Tensor, func, fx, nn

import opgraft.torch
from opgraft import ArgumentError
from opgraft.torch import (
    MaskTarget,
    ThresholdedRelu,
    mask_target,
    project_masks_on_boxes,
    thresholded_relu,
)
from tests.helpers import cases

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.tensor([[0.0, 2.0, 1.0], [3.0, -1.0, 1.5]])
BATCH = tuple(map(torch.from_numpy, cases.make_inputs().values()))
LOGITS = torch.zeros(5, 4, 4)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu = ThresholdedRelu(0.3, -1)
        self.targets = MaskTarget(num_classes=3, mask_size=(4, 5), preset="mmdet")

    def forward(self, rois, masks, matches, classes, logits):
        targets, weights = self.targets(rois.double(), masks.long(), matches, classes)
        size = logits.shape[-1]
        hard = mask_target(rois, masks, matches, classes, num_classes=0, preset="detectron2")[0]
        soft = opgraft.torch.mask_target(
            rois, masks, matches, classes,
            num_classes=0, mask_size=size, preset="detectron2", binarize=None, aligned=False,
        )[0]  # fmt: skip
        listed = mask_target(
            [rois[0], rois[1, :2]], [masks[0], masks[1, :, :9]], [matches[0], matches[1, :2]],
            [classes[0], classes[1, :2]], num_classes=2, mask_size=(2, 3), binarize=0.25,
        )[0]  # fmt: skip
        return self.relu(targets), thresholded_relu(weights, value=2.0), hard, soft, listed


def reloaded(scripted):
    return torch.jit.load(io.BytesIO(scripted.save_to_buffer()))


WAYS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "fx": fx.symbolic_trace,
    "fx, pickled": lambda module: pickle.loads(pickle.dumps(fx.symbolic_trace(module))),
    "fx, scripted": lambda module: torch.jit.script(fx.symbolic_trace(module)),
    "script": lambda module: reloaded(torch.jit.script(module)),
    "script, frozen": lambda module: torch.jit.freeze(torch.jit.script(module.eval())),
    "trace": lambda module: reloaded(torch.jit.trace(module, (*BATCH, LOGITS))),
    "export": lambda module: torch.export.export(module, (*BATCH, LOGITS)).module(),
    "compile": lambda module: torch.compile(module, fullgraph=True, backend="eager"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_module_with_every_function(way):
    inputs = (*map(torch.from_numpy, cases.make_inputs(seed=3).values()), LOGITS)
    expected = Everything()(*inputs)
    assert 0 < expected[2].mean() < 1 and len(expected[3].unique()) > 2
    assert_equal(WAYS[way](Everything())(*inputs), expected)


def test_scripting_takes_the_options_as_they_are_then():
    module = MaskTarget(num_classes=3)
    torch.jit.script(module)
    module.options = MaskTarget(num_classes=1, mask_size=2).options
    assert torch.jit.script(module)(*BATCH)[0].shape == (2, 5, 1, 2, 2)


def project(masks: Tensor, rois: Tensor, matches: Tensor, logits: Tensor):
    return project_masks_on_boxes(masks, rois, matches, logits.shape[-1])


@pytest.mark.parametrize("way", ["fx", "script", "trace"])
def test_the_drop_in_with_a_size_from_the_logits(way):
    pytest.importorskip("torchvision")
    inputs = BATCH[1][0], BATCH[0][0], BATCH[2][0], LOGITS
    made = {
        "fx": lambda: fx.symbolic_trace(project),
        "script": lambda: torch.jit.script(project),
        "trace": lambda: torch.jit.trace(project, inputs),
    }[way]()
    torch.testing.assert_close(made(*inputs), project(*inputs), atol=cases.TOLERANCE, rtol=0)


def test_a_scripted_mask_rcnn_needs_none_of_our_operators(monkeypatch):
    detection = pytest.importorskip("torchvision.models.detection")
    monkeypatch.setattr(detection.roi_heads, "project_masks_on_boxes", project_masks_on_boxes)
    graph = str(torch.jit.script(detection.roi_heads.maskrcnn_loss).inlined_graph)
    assert "aten::column_stack" in graph and "opgraft::" not in graph
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.jit.script(project_masks_on_boxes)(BATCH[1][0], BATCH[0][0], BATCH[2][0] + 9, 4)


@pytest.mark.parametrize("way", [torch.jit.script, fx.symbolic_trace])
def test_gradients_pass_through(way):
    module, x = way(ThresholdedRelu()), X.clone().requires_grad_()
    assert_equal(torch.autograd.grad(module(x).sum(), x)[0], (X > 1).float())
    assert_equal(func.jvp(module, (X,), (X,))[1], X * (X > 1))


def test_forward_mode_in_every_combination():
    module, x = ThresholdedRelu(0.7, -2), X.double().requires_grad_()
    assert torch.autograd.gradcheck(
        module, x, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True
    )
    assert torch.autograd.gradgradcheck(lambda x: module(x) ** 2, x, check_fwd_over_rev=True)
    tangent = X * (X > 0.7)
    assert_equal(func.jvp(func.vmap(module), (X,), (X,))[1], tangent)
    assert_equal(func.linearize(module, X)[1](X), tangent)
    assert_equal(func.vmap(func.jacfwd(module))(X), (X > 0.7).float().diag_embed())


def test_jagged_tensors():
    x = torch.nested.nested_tensor([X, X[:1]], layout=torch.jagged, requires_grad=True)
    y = thresholded_relu(x, 1.0, -2.0).values()
    y.sum().backward()
    assert_equal(y, thresholded_relu(x.values(), 1.0, -2.0))
    assert_equal(x.grad.values(), (x.values() > 1).float())


def test_distributed_tensors(request):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    x = distribute_tensor(X, init_device_mesh("cpu", (1,)), [Shard(0)])
    assert_equal(thresholded_relu(x, 1.0, -2.0).full_tensor(), thresholded_relu(X, 1.0, -2.0))


@pytest.mark.parametrize("dynamo", [True, False])
def test_pytorchs_own_onnx_exporters(tmp_path, dynamo):
    module, path = ThresholdedRelu(1.0, -2.0).eval(), tmp_path / "m.onnx"
    torch.onnx.export(module, (X,), path, dynamo=dynamo, input_names=["in"], verbose=False)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"in": X.numpy()})
    assert_equal(torch.from_numpy(y), module(X))


def test_an_option_may_be_a_tensor_but_not_a_learned_one():
    assert_equal(thresholded_relu(X, torch.tensor(1.5)), thresholded_relu(X, 1.5))
    with pytest.raises(ArgumentError, match="threshold must be a number"):
        thresholded_relu(X, nn.Parameter(torch.tensor(1.5)))
