"""PyramidRoiAlign in PyTorch, and against torchvision's MultiScaleRoIAlign."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import opgraft
import opgraft.torch
from opgraft.graph import pyramid_roi_align_model
from tests.helpers import pyramids
from tests.helpers.pyramids import SCALES
from tests.helpers.sessions import session

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
IMAGE = 512, 640


def make_inputs(device="cpu", dtype="float32", batch=2, count=40, image=IMAGE, channels=16):
    rng = np.random.default_rng(0)
    levels = pyramids.make_levels(rng, (batch, channels, image[0] // 4, image[1] // 4), dtype=dtype)
    rois = pyramids.make_rois(rng, batch, count, image)
    return [torch.from_numpy(a).to(device) for a in levels], torch.from_numpy(rois).to(device)


def pool(levels, rois, **options):
    return opgraft.torch.pyramid_roi_align(levels, rois, scales=SCALES, **options)


def in_standard_form(levels, rois, **options):
    feed = {f"features_{i}": level.numpy() for i, level in enumerate(levels)}
    model = pyramid_roi_align_model(scales=SCALES, **options)
    return torch.from_numpy(
        session(model, library=False).run(None, feed | {"rois": rois.numpy()})[0]
    )


def torchvisions(levels, rois, output_size=7, sample_ratio=2, canonical_size=224):
    pooler = pytest.importorskip("torchvision.ops").MultiScaleRoIAlign(
        list("0123"), output_size, sample_ratio, canonical_scale=canonical_size
    )
    image = tuple(4 * side for side in levels[0].shape[2:])
    pooled = pooler(dict(zip("0123", levels, strict=True)), list(rois), [image])
    return pooled.unflatten(0, rois.shape[:2])


each_way = pytest.mark.parametrize("ours", [pool, in_standard_form])


@each_way
@pytest.mark.parametrize("options", [{}, {"output_size": (14, 9), "sample_ratio": 0}], ids=str)
@pytest.mark.parametrize("count", [40, 0])
def test_it_equals_torchvision(ours, count, options):
    levels, rois = make_inputs(count=count)
    if count:
        outside = [[-90, -70, -20, -30], [700, 20, 900, 300], [-300, -300, 900, 900], [9, 9, 9, 9]]
        rois[0, :4] = torch.tensor(outside)
    expected = torchvisions(levels, rois, **options)
    torch.testing.assert_close(ours(levels, rois, **options), expected, rtol=0, atol=1e-4)


@each_way
@pytest.mark.parametrize("size", [224, 150])
def test_boxes_on_level_boundaries_read_torchvisions_level(ours, size):
    levels = list(map(torch.from_numpy, pyramids.numbered_levels()))
    rois, options = (
        torch.from_numpy(pyramids.boundary_rois(size)),
        {"output_size": 2, "canonical_size": size},
    )
    expected = torchvisions(levels, rois, **options)[..., 0, 0].round()
    assert expected.unique().tolist() == [0, 1, 2, 3]
    assert torch.equal(ours(levels, rois, **options)[..., 0, 0].round(), expected)


def test_a_box_that_is_not_finite_gives_zeros_beside_torchvisions_results():
    levels, rois = make_inputs()
    expected = torchvisions(levels, rois)
    rois[0, 1, 0], rois[1, 2, 3], rois[1, 3, 0] = torch.nan, torch.inf, -torch.inf
    expected[0, 1] = expected[1, 2:4] = 0
    torch.testing.assert_close(pool(levels, rois), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("ratio", [0, 2])
def test_aligned_boxes_equal_torchvisions_roi_align(ratio):
    (level, *_), rois = make_inputs()
    expected = pytest.importorskip("torchvision.ops").roi_align(
        level, list(rois), 7, 0.25, ratio, True
    )
    pooled = opgraft.torch.pyramid_roi_align(
        [level], rois, scales=[0.25], sample_ratio=ratio, aligned=True
    )
    torch.testing.assert_close(pooled.flatten(0, 1), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_channels_last_features_are_pooled_in_place(device, dtype):
    levels, rois = make_inputs(device, dtype)
    last = [level.contiguous(memory_format=torch.channels_last) for level in levels]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        pooled = pool(last, rois)
    called = {event.name for event in profile.events()}
    assert "opgraft::pyramid_roi_align" in called and "aten::copy_" not in called
    assert pooled.is_contiguous() and torch.equal(pooled, pool(levels, rois))


def test_strided_features_and_boxes():
    levels, rois = make_inputs()
    views = [level.contiguous(memory_format=torch.channels_last)[:, ::2] for level in levels]
    assert torch.equal(pool(views, rois[:, ::3]), pool(levels, rois)[:, ::3, ::2])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_under_autocast_the_boxes_stay_in_float32(device, dtype):
    levels, rois = make_inputs(device)
    narrow = [level.to(dtype) for level in levels]
    expected = pool([level.float() for level in narrow], rois).to(dtype)
    with torch.autocast(device, dtype):
        torch.testing.assert_close(pool(narrow, rois), expected, rtol=0, atol=0)
        mixed = pool([narrow[0], *(level.float() for level in narrow[1:])], rois)
        torch.testing.assert_close(mixed, expected, rtol=0, atol=0)


class Pooling(torch.nn.Module):
    """A pyramid of one convolution, as a detector would hold it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = torch.nn.Conv2d(16, 16, 3, 2, 1)

    def forward(self, x, rois):
        levels = [x]
        for _ in SCALES[1:]:
            levels.append(self.conv(levels[-1]))
        return pool(levels, rois, output_size=(3, 4), canonical_size=32)


def small_inputs(batch=2, count=5, image=(96, 128)):
    levels, rois = make_inputs(batch=batch, count=count, image=image)
    return levels[0], rois


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.stress)]
)
def test_it_compiles_as_one_graph_for_all_sizes(backend):
    torch.compiler.reset()
    module = Pooling().to(memory_format=torch.channels_last)
    compiled = torch.compile(module, backend=backend, fullgraph=True, dynamic=True)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for x, rois in (small_inputs(), small_inputs(3, 7, (160, 112))):
            x = x.contiguous(memory_format=torch.channels_last)
            torch.testing.assert_close(compiled(x, rois), module(x, rois))
    total = compiled(x, rois).sum()
    with pytest.raises(opgraft.ArgumentError, match="has no gradient"):
        total.backward()


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_it_can_be_traced():
    module, inputs = Pooling(), small_inputs(3, 7, (160, 112))
    for traced in (torch.fx.symbolic_trace(module), torch.jit.trace(module, small_inputs())):
        assert torch.equal(traced(*inputs), module(*inputs))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_export_keeps_sizes_dynamic_and_boxes_in_float32(tmp_path, precision):
    module, free = Pooling().eval(), torch.export.Dim.DYNAMIC
    shapes = {"x": {0: free, 2: free, 3: free}, "rois": {0: free, 1: free}}
    report = opgraft.export(
        module, small_inputs(), tmp_path / "m.onnx", dynamic_shapes=shapes, precision=precision
    )
    assert report.custom_nodes == 1
    x, rois = small_inputs(3, 7, (640, 112))
    with opgraft.load(tmp_path / "m.onnx", device="cpu") as model, torch.no_grad():
        (pooled,) = model.run({"x": x.numpy(), "rois": rois.numpy()}).values()
        np.testing.assert_allclose(
            pooled, module(x, rois), 0, 1e-5 if precision == "fp32" else 2e-3
        )


def _in_forward_mode(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("of", ["features", "rois"])
@pytest.mark.parametrize(
    "ask",
    [
        lambda function, x: function(x.requires_grad_()).backward(),
        lambda function, x: torch.func.grad(function)(x),
        lambda function, x: torch.func.jvp(function, (x,), (x,)),
        _in_forward_mode,
    ],
    ids=["backward", "grad", "jvp", "dual"],
)
def test_asking_for_a_gradient_is_an_error(ask, of):
    (first, *rest), rois = make_inputs(count=2)
    with pytest.raises(opgraft.ArgumentError, match="pyramid_roi_align .* has no gradient"):
        if of == "rois":
            ask(lambda x: pool([first, *rest], x).sum(), rois)
        else:
            ask(lambda x: pool([x, *rest], rois).sum(), first)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda levels, rois: ([a.bfloat16() for a in levels], rois), "float32 or float16, got"),
        (lambda levels, rois: (levels, rois.numpy()), "rois must be a torch.Tensor"),
        (lambda levels, rois: (levels, list(rois)), "rois must be a torch.Tensor"),
        (lambda levels, rois: ([a.numpy() for a in levels], rois), "features_0 must be a torch"),
        (lambda levels, rois: (levels, rois.to("meta")), "move them to one device"),
        (lambda levels, rois: ([a[0] for a in levels], rois), "add a batch axis"),
        (lambda levels, rois: (levels[::-1], rois), "finest first"),
        (lambda levels, rois: (levels[:3], rois), "each of the 3 level"),
    ],
)
def test_a_refusal_names_the_cause(change, message):
    with pytest.raises(opgraft.ArgumentError, match=message):
        pool(*change(*make_inputs(count=2)))
