"""Plain calls skip the dispatcher. Whatever watches or transforms a call must still see it."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import opgraft.torch
from opgraft import ArgumentError
from opgraft.torch import mask_target, project_masks_on_boxes, thresholded_relu
from tests.helpers import cases

X = torch.tensor([[0.0, 2.0, 1.0], [3.0, -1.0, 1.5]])
ABOVE = (X > 1).float()
BATCH = {name: torch.from_numpy(a) for name, a in cases.make_inputs(dtype="float32").items()}
MASKS = BATCH["gt_masks"]

# Each is a function of one tensor, that tensor, and the operator that should be seen.
each_function = pytest.mark.parametrize(
    ("function", "x", "name"),
    [
        (lambda x: thresholded_relu(x, 1, -2), X, "thresholded_relu"),
        (lambda x: mask_target(**BATCH | {"gt_masks": x}, num_classes=2)[0], MASKS, "mask_target"),
        (
            lambda x: project_masks_on_boxes(x, BATCH["rois"][0], BATCH["matches"][0], 4),
            MASKS[0],
            "mask_crops",
        ),
    ],
    ids=["relu", "mask_target", "drop-in"],
)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@each_function
def test_a_plain_call_skips_the_dispatcher(monkeypatch, function, x, name):
    expected = function(x)
    monkeypatch.setattr(torch._ops.OpOverload, "__call__", None)
    assert_equal(function(x), expected)
    y = function(torch.nn.Parameter(x))
    assert y.requires_grad == (name == "thresholded_relu")
    if y.requires_grad:
        y.sum().backward()


@each_function
@pytest.mark.parametrize("mode", [TorchDispatchMode, TorchFunctionMode])
def test_modes_see_the_operator(function, x, name, mode):
    seen = []

    class Watcher(mode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

        __torch_function__ = __torch_dispatch__

    with Watcher():
        y = function(x)
    assert f"opgraft.{name}.default" in seen
    assert_equal(y, function(x))


@each_function
@pytest.mark.filterwarnings("ignore")
def test_tracers_and_the_profiler_see_the_operator(function, x, name):
    class Module(torch.nn.Module):
        def forward(self, x):
            return function(x)

    traces = [torch.jit.trace(function, x), make_fx(function)(x)]
    traces += [torch.export.export(Module(), (x,), strict=s).module() for s in (False, True)]
    for traced in traces:
        text = str(traced.graph).replace("::", ".")
        assert f"opgraft.{name}" in text and "pointwise" not in text
        assert_equal(traced(x * 2), function(x * 2))
    with torch.profiler.profile() as profile:
        function(x)
    assert f"opgraft::{name}" in [event.name for event in profile.events()]


@each_function
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_tensors_that_are_not_plain_memory(function, x, name):
    class Tagged(torch.Tensor):
        pass

    expected, doubled = function(x), function(x * 2)
    assert type(function(x.as_subclass(Tagged))) is Tagged
    pair = function(TwoTensor(x, x * 2))
    assert_equal((pair.a, pair.b), (expected, doubled))
    assert_equal(function(torch._neg_view(-x)), expected)
    assert_equal(function(torch._efficientzerotensor(x.shape)), function(x * 0))
    assert_equal(func.functionalize(function)(x), expected)
    both = func.vmap(function, in_dims=1)(torch.stack([x, x * 2], dim=1))
    assert_equal(both, torch.stack([expected, doubled]))
    with torch.inference_mode():
        assert_equal(function(x.clone()), expected)


@pytest.mark.parametrize("relu", [thresholded_relu, torch.ops.opgraft.thresholded_relu.default])
def test_every_way_to_differentiate(relu):
    def function(x):
        return relu(x, 1.0, -2.0)

    jacobian = ABOVE.flatten().diag().reshape(*X.shape, *X.shape)
    assert_equal(func.jvp(function, (X,), (X,)), (function(X), X * ABOVE))
    with forward_ad.dual_level():
        assert_equal(
            forward_ad.unpack_dual(function(forward_ad.make_dual(X, X))).tangent, X * ABOVE
        )
    assert_equal(func.jacfwd(function)(X), jacobian)
    assert_equal(func.jacrev(function)(X), jacobian)
    assert_equal(torch.autograd.functional.jacobian(function, X, vectorize=True), jacobian)
    assert_equal(func.hessian(lambda x: (function(x) ** 2).sum())(X), 2 * jacobian)
    assert_equal(func.vmap(func.grad(lambda row: function(row).sum()))(X), ABOVE)
    for wrapped in (func.vmap(function), lambda x: checkpoint(function, x, use_reentrant=False)):
        x = X.clone().requires_grad_()
        assert_equal(torch.autograd.grad(wrapped(x).sum(), x)[0], ABOVE)


def test_an_input_changed_before_backward_is_an_error():
    x = X.clone().requires_grad_() * 1
    y = thresholded_relu(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_compiled_code_fuses_and_rounds_as_the_kernel_does(monkeypatch, device, dtype):
    # Each of these types rounds 0.3 up, so x's 0.3 is above the unrounded threshold.
    x = torch.tensor([0.3, 0.31, torch.nan, -torch.inf, 5], dtype=dtype, device=device)
    module, x = opgraft.torch.ThresholdedRelu(0.3, 0.7), x.requires_grad_()
    expected = module(x), torch.tensor([0, 1, 0, 0, 1], dtype=dtype, device=device)
    monkeypatch.setattr(opgraft._native.Node, "run", None)
    y = torch.compile(module, fullgraph=True, dynamic=True)(x)
    assert_equal((y, *torch.autograd.grad(y.sum(), x)), expected)


def test_zeros_keep_their_sign():
    signs = [thresholded_relu(X, 9.0, value).signbit().all().item() for value in (0.0, -0.0, 0.0)]
    assert signs == [False, True, False]


def test_the_quick_way_checks_as_the_operator_does():
    for relu in (thresholded_relu, torch.ops.opgraft.thresholded_relu.default):
        with pytest.raises(ArgumentError, match="threshold must be a number, got NaN"):
            relu(X, torch.nan, 0.0)
    with pytest.raises(ArgumentError, match="matches must have N = 5"):
        project_masks_on_boxes(MASKS[0], BATCH["rois"][0], BATCH["matches"][0, :2], 4)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_a_second_gpu():
    assert_equal(thresholded_relu(X.to("cuda:1")), (X * ABOVE).to("cuda:1"))
    assert torch.cuda.current_device() == 0
