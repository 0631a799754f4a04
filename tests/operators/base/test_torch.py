"""The PyTorch operators among PyTorch's own machinery."""

import sys

import pytest
import torch
from torch import nn

import opgraft
from opgraft import ArgumentError
from opgraft.torch import MaskTarget, ThresholdedRelu, mask_target, thresholded_relu
from tests.helpers import cases
from tests.helpers.processes import ROOT, run

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def tensors(device="cpu", **sizes):
    return {n: torch.from_numpy(a).to(device) for n, a in cases.make_inputs(**sizes).items()}


def sample(*shape, **options):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(**options)


@on_each_device
def test_opcheck(device):
    x = sample(2, 3, 4, 5, device=device).requires_grad_()
    for layout in (x, x.transpose(1, 3), x[..., ::2]):
        layout = layout.detach().requires_grad_()
        torch.library.opcheck(torch.ops.opgraft.thresholded_relu.default, (layout, 0.2, -1.0))
        torch.library.opcheck(
            torch.ops.opgraft.thresholded_relu_grad.default, (layout, layout.detach() * 2, 0.2)
        )
    options = 3, 28, 28, 0, True, True, 0.5, 0  # as saved programs hold them
    inputs = tensors(device, dtype="float32")
    inputs["rois"].requires_grad_()
    for operator in (torch.ops.opgraft.mask_target.default, torch.ops.opgraft.mask_crops.default):
        torch.library.opcheck(operator, (*inputs.values(), *options, False))


def test_outputs_large_enough_for_huge_pages_are_whole():
    x = sample(2**23 + 3).requires_grad_()
    y = opgraft.torch.thresholded_relu(x)
    y.sum().backward()
    assert torch.equal(y, torch.where(x > 1, x, 0)) and torch.equal(x.grad, (x > 1).float())


@on_each_device
def test_gradcheck_and_gradgradcheck(device):
    x = sample(3, 5, dtype=torch.float64, device=device).requires_grad_()
    assert torch.autograd.gradcheck(ThresholdedRelu(0.2, -3), x)
    assert torch.autograd.gradgradcheck(lambda x: thresholded_relu(x, 0.2, -3) ** 2, x)


def test_targets_carry_no_gradient():
    inputs = tensors(dtype="float32")
    inputs["rois"].requires_grad_(), inputs["gt_masks"].requires_grad_()
    assert not any(t.requires_grad for t in mask_target(**inputs, num_classes=2))


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.relu = nn.Linear(4, 16), ThresholdedRelu(0.1, -0.5)
        self.targets = MaskTarget(num_classes=2, mask_size=4)

    def forward(self, rois, gt_masks, matches, cls_targets):
        targets, weights = self.targets(rois, gt_masks, matches, cls_targets)
        compact, _ = mask_target(rois, gt_masks, matches, cls_targets, num_classes=0, mask_size=4)
        logits = self.relu(self.head(rois / 30)).unflatten(2, (1, 4, 4))
        return ((logits - targets - compact) ** 2 * weights).mean()


def loss_and_gradient(function, model, inputs):
    loss = function(**inputs)
    return loss, torch.autograd.grad(loss, model.head.weight)


@on_each_device
def test_compile_as_one_graph(device):
    model = Loss().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rois in (5, 9):
        inputs = tensors(device, rois=rois)
        torch.testing.assert_close(
            *(loss_and_gradient(f, model, inputs) for f in (compiled, model))
        )


@on_each_device
def test_autocast_keeps_targets_in_float32(device):
    inputs, model = tensors(device), Loss().to(device)
    with torch.autocast(device, torch.bfloat16):
        assert model.relu(model.head(inputs["rois"])).dtype == torch.bfloat16
        targets = model.targets(**inputs)
        loss = model(**inputs)
    torch.testing.assert_close(targets, model.targets(**inputs), rtol=0, atol=0)
    torch.testing.assert_close(loss, model(**inputs), rtol=0.03, atol=0)
    halves = inputs | {name: inputs[name].bfloat16() for name in ("rois", "gt_masks")}
    assert model.targets(**halves)[0].dtype == torch.float32


def test_data_loader_workers():
    def crop(seed):
        return mask_target(**tensors(seed=seed[0], rois=64), num_classes=4)[0]

    expected = [crop([seed]) for seed in range(4)]  # starts the pool before the fork
    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, collate_fn=crop, multiprocessing_context="fork", timeout=120
    )
    torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)


@pytest.mark.stress
def test_distributed_data_parallel(tmp_path):
    run(sys.executable, __file__, tmp_path, env={"PYTHONPATH": str(ROOT)}, timeout=300)
    model = Loss()
    mean = sum(loss_and_gradient(model, model, tensors(seed=rank))[1][0] for rank in (0, 1)) / 2
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), mean)


def train_one_step(rank, folder):
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(Loss())
    model(**tensors(seed=rank)).backward()
    torch.save(model.module.head.weight.grad, f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


@on_each_device
@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.transpose(0, 3),
        lambda x: x[:, 1:, :, ::2],
        lambda x: x[:1].expand_as(x),
        lambda x: torch._neg_view(x),
    ],
    ids=["channels last", "transposed", "sliced", "expanded", "lazily negated"],
)
def test_any_layout(device, arrange):
    x = arrange(sample(2, 3, 4, 5, device=device).requires_grad_())
    ours, theirs = thresholded_relu(x, 0.2, 7), nn.functional.threshold(x, 0.2, 7)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)
    dy = sample(*x.shape, device=device)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y in (ours, theirs)))

    inputs = tensors(device)
    strided = {n: t.transpose(0, -1).contiguous().transpose(0, -1) for n, t in inputs.items()}
    torch.testing.assert_close(*(mask_target(**i, num_classes=2) for i in (strided, inputs)))


def test_the_kernels_use_torchs_threads_and_memory(monkeypatch):
    calls, x = [], torch.ones(8)
    monkeypatch.setattr(opgraft._native.Node, "run", lambda _, *given: calls.append(given))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    y = thresholded_relu(x)
    assert calls == [(((1, (8,), x.data_ptr()),), (y.data_ptr(),), 0, False, 7, None, (), False)]


@pytest.mark.gpu
def test_cuda_calls_use_the_current_stream_and_never_wait():
    inputs, graph = tensors("cuda"), torch.cuda.CUDAGraph()
    expected = mask_target(**inputs, num_classes=2)[0]
    # Capture fails on any wait, and records nothing that goes to another stream.
    with torch.cuda.graph(graph):
        y = thresholded_relu(mask_target(**inputs, num_classes=2, check=True)[0], 0.3)
    y.fill_(-1)
    graph.replay()
    torch.testing.assert_close(y, nn.functional.threshold(expected, 0.3, 0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda i: {"matches": i["matches"].to("meta")}, "on cpu but matches is on meta; move"),
        (lambda i: {"matches": i["matches"].float()}, "matches must be int32 or int64.*cast it"),
        (lambda i: {"rois": i["rois"].numpy()}, "rois must be a torch.Tensor"),
        (lambda i: {"rois": i["rois"][0]}, "rois must have shape"),
        (lambda i: {"matches": i["matches"] + 9, "check": True}, "must be below M = 3"),
        (lambda i: {"preset": "torch"}, "unknown preset"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ArgumentError, match=message):
        mask_target(**tensors() | change(tensors()), num_classes=2)


def test_modules_check_their_options_at_once():
    with pytest.raises(ArgumentError, match="mask_size must be from 1"):
        MaskTarget(num_classes=1, mask_size=0)
    with pytest.raises(ArgumentError, match="x must be float16.*torch.int64"):
        ThresholdedRelu()(torch.arange(3))


if __name__ == "__main__":
    torch.multiprocessing.spawn(train_one_step, (sys.argv[1],), nprocs=2)
