"""`opgraft.torch.paste_masks` against PyTorch's own ways to paste, and under its tracers."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torchvision.models.detection.roi_heads import paste_masks_in_image

import opgraft
from opgraft.torch import paste_masks
from tests.helpers import pasting


def tensors(inputs):
    masks, boxes, size = inputs
    return torch.from_numpy(masks), torch.from_numpy(boxes), tuple(size.tolist())


def check_against_torchvision(inputs):
    masks, boxes, size = tensors(inputs)
    expected = paste_masks_in_image(masks[0, :, None], boxes[0], size)[None, :, 0].numpy()
    for binarize in (None, 0.5):
        pasted = paste_masks(masks, boxes, size, binarize=binarize)
        pasting.assert_matches(pasted.numpy(), expected, binarize)
    pasting.assert_matches_reference(expected, inputs)


@pytest.mark.parametrize("cells", [(28, 28), (14, 28), (9, 4), (1, 1)], ids=str)
def test_it_equals_torchvision(cells):
    boxes = pasting.random_inputs((1, 60), (40, 50))[1][0]
    # torchvision fails on a box that lies wholly outside the image.
    boxes = boxes[(boxes[:, 2:] > 0).all(1) & (boxes[:, :2] < (50, 40)).all(1)]
    odd = pasting.ODD_BOXES if cells != (1, 1) else pasting.ODD_BOXES[2:]
    check_against_torchvision(pasting.with_masks([*boxes, *odd], (40, 50), cells))


def test_boxes_that_end_on_whole_pixels_equal_torchvision():
    """Growing by 30 / 28 takes these sides to whole numbers, give or take a rounding."""
    boxes = [
        [start, start + 1, start + side, start + 1 + side]
        for side in (14, 28, 56, 84)
        for start in np.arange(0, 30, 0.5)
    ]
    check_against_torchvision(pasting.with_masks(boxes, (100, 90), (28, 28)))


def test_long_boxes_and_no_boxes_equal_torchvision():
    check_against_torchvision(pasting.with_masks([[-4e4, 3, 6e4, 9], [3, -5e4, 9, 2e4]], (20, 30)))
    check_against_torchvision(pasting.random_inputs((1, 0), (20, 30)))


def test_boxes_that_torchvision_cannot_paste_give_zeros():
    inputs = pasting.with_masks(pasting.NOT_FINITE + pasting.FAR_BOXES[:3], (40, 50))
    assert not paste_masks(*tensors(inputs)).any()


def test_the_detectron2_preset_equals_grid_sample():
    boxes = [*pasting.random_inputs((1, 20), (40, 50))[1][0], *pasting.ODD_BOXES[:2]]
    masks, boxes, size = tensors(pasting.with_masks(boxes, (40, 50), (9, 14)))
    ends = boxes[0].double()[:, None, None]
    centres = (
        torch.stack(torch.meshgrid(torch.arange(50), torch.arange(40), indexing="xy"), 2) + 0.5
    )
    grid = (centres - ends[..., :2]) / (ends[..., 2:] - ends[..., :2]) * 2 - 1
    expected = functional.grid_sample(masks[0, :, None].double(), grid, align_corners=False)
    pasted = paste_masks(masks, boxes, size, preset="detectron2")
    pasting.assert_matches(pasted.numpy(), expected[None, :, 0].numpy())


class IntoImages(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, masks, boxes, images):
        return paste_masks(masks, boxes, images.shape[2:], **self.options)


def with_images(counts, size):
    inputs = pasting.random_inputs(counts, size)
    return inputs, (*tensors(inputs)[:2], torch.zeros(counts[0], 3, *size))


@pytest.mark.parametrize("options", [{}, {"preset": "detectron2", "binarize": 0.3}], ids=str)
def test_one_compiled_graph_serves_every_size(options):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(IntoImages(**options), backend=backend, fullgraph=True, dynamic=True)
    for counts, size in [((2, 5), (30, 41)), ((6, 9), (52, 17))]:
        inputs, arguments = with_images(counts, size)
        pasting.assert_matches_reference(compiled(*arguments).numpy(), inputs, **options)
    assert len(graphs) == 1


@pytest.mark.parametrize(("precision", "binarize"), [("fp32", None), ("fp32", 0.5), ("fp16", None)])
def test_an_export_takes_its_size_from_the_images(tmp_path, precision, binarize):
    free, path = torch.export.Dim.DYNAMIC, tmp_path / "m.onnx"
    opgraft.export(
        IntoImages(binarize=binarize),
        with_images((2, 5), (30, 41))[1],
        path,
        dynamic_shapes=[{1: free}, {1: free}, {2: free, 3: free}],
        precision=precision,
    )
    inputs, arguments = with_images((2, 3), (52, 17))
    inputs[0][...] = inputs[0].astype(np.float16)
    with opgraft.load(path, device="cpu") as model:
        assert len(model.implementations) == 1
        feed = {spec.name: t.numpy() for spec, t in zip(model.inputs, arguments, strict=True)}
        (pasted,) = model.run(feed).values()
    pasting.assert_matches_reference(pasted, inputs, binarize=binarize)


TRACERS = {
    "eager": lambda module, _: module,
    "compile": lambda module, _: torch.compile(module, backend="aot_eager", fullgraph=True),
    "jit.trace": lambda module, arguments: torch.jit.trace(module, arguments, check_trace=False),
    "make_fx": lambda module, arguments: make_fx(module)(*arguments),
}


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize(("binarize", "count"), [(None, 9), (0.5, 33)])
def test_a_result_on_fresh_pages_is_an_ordinary_tensor(tracer, binarize, count):
    """From 32 MB on, the zeros around the boxes are not written."""
    torch.compiler.reset()
    inputs, arguments = with_images((1, count), (1024, 1024))
    paste = TRACERS[tracer](IntoImages(binarize=binarize), arguments)
    paste(*arguments).fill_(1)  # which the next result must not show
    inputs[1][...] *= 0.5
    pasted = paste(*arguments)
    expected = np.ones(pasted.shape, pasted.numpy().dtype)
    opgraft.paste_masks(*inputs, binarize=binarize, out=expected)
    assert pasted.nbytes >= 32 << 20 and np.array_equal(pasted.numpy(), expected)
    assert torch.equal(pasted.clone(), pasted.share_memory_())


def test_torch_fx_records_one_call():
    inputs, arguments = with_images((1, 2), (20, 30))
    traced = torch.fx.symbolic_trace(IntoImages(binarize=0.5))
    pasting.assert_matches_reference(traced(*arguments).numpy(), inputs, binarize=0.5)


def test_other_types_and_layouts_are_converted():
    masks, boxes, size = tensors(pasting.random_inputs((2, 3), (20, 30)))
    masks, boxes = masks.bfloat16().mT, boxes.half()
    expected = paste_masks(masks.float().contiguous(), boxes.float(), size)
    assert torch.equal(paste_masks(masks, boxes, torch.tensor(size)), expected)


def test_asking_for_a_gradient_is_an_error():
    masks, boxes, size = tensors(pasting.random_inputs((1, 2), (20, 30)))
    with pytest.raises(opgraft.OpgraftError, match="gradient"):
        paste_masks(masks.requires_grad_(), boxes, size).sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"masks": np.zeros((1, 2, 7, 7))}, "masks must be a torch.Tensor"),
        ({"masks": torch.zeros(2, 7, 7)}, "add a batch axis"),
        ({"masks": torch.zeros(1, 2, 7, 7, dtype=torch.complex64)}, "masks must be float16 or"),
        ({"boxes": torch.zeros(1, 2, 4, dtype=torch.bool)}, "boxes must be float32"),
        ({"boxes": torch.zeros(1, 2, 4, device="meta")}, "move them to one device"),
        ({"size": torch.Size([3, 20, 30])}, r"\(height, width\)"),
        ({"size": (20, -1)}, "must not be negative"),
        ({"size": (20, 2**70)}, "must fit in 64 bits"),
        ({"size": (10**6, 10**6)}, "MiB of memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(change, message):
    given = {"masks": torch.zeros(1, 2, 7, 7), "boxes": torch.zeros(1, 2, 4), "size": (20, 30)}
    with pytest.raises(opgraft.ArgumentError, match=message):
        paste_masks(**given | change)
