"""`Detector` in PyTorch, against the torchvision model that it wraps."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import opgraft
import opgraft.torch
from opgraft.torch import Detector

detection = pytest.importorskip("torchvision.models.detection")

from opgraft.detection.models.detector import deployed  # noqa: E402
from tests.helpers.detectors import (  # noqa: E402
    CLASSES,
    FAMILIES,
    WIDTH,
    assert_torchvisions,
    livened,
    photos,
    tiny,
)

KINDS = {
    "Mask R-CNN": {},
    "Faster R-CNN": {"masks": False},
    "v2": {"v2": True},
    "one level": {"strides": (8,), "box_score_thresh": 0.2},
    "two levels of one scale": {"strides": (16, 16)},
    "a pyramid with a gap": {"strides": (4, 16)},
    "six levels": {"strides": (1, 2, 4, 8, 16, 32)},
    "a fixed size": {"fixed_size": (80, 48)},
    "other thresholds": {"rpn_score_thresh": 0.5, "rpn_nms_thresh": 0.4, "box_nms_thresh": 0.2},
    "more candidates than TensorRT sorts": {"min_size": 160, "max_size": 200}
    | {"rpn_pre_nms_top_n_test": 4000, "rpn_post_nms_top_n_test": 50},
    "more rows than candidates": {"box_detections_per_img": 150, "box_score_thresh": 0.0},
    "other statistics": {"image_mean": [0.5], "image_std": [0.2], "size_divisible": 64},
}


@pytest.fixture(scope="module")
def model():
    return tiny()


@pytest.mark.parametrize("kind", KINDS)
def test_it_finds_what_torchvision_finds(kind):
    model = tiny(**KINDS[kind])
    detector = Detector(model)
    for shape in ((2, 60, 80), (1, 131, 77)):
        images = photos(*shape)
        assert assert_torchvisions(detector(images), model, images) > 3


def test_torchvisions_mobilenet():
    torch.manual_seed(0)
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=3, min_size=128, rpn_post_nms_top_n_test=20
    )
    images = photos(1, 100, 150)
    assert assert_torchvisions(Detector(livened(model))(images), model, images) > 3


def test_the_three_kinds_of_mask(model):
    images = photos(2, 60, 80)
    soft, binary, crops = (Detector(model, masks=m)(images) for m in ("soft", "binary", "crops"))
    assert binary["masks"].any() and torch.equal(binary["masks"], soft["masks"] >= 0.5)
    assert crops["masks"].shape == (2, 30, 8, 8)
    assert torch.equal(
        opgraft.torch.paste_masks(crops["masks"], soft["boxes"], (60, 80)), soft["masks"]
    )


def test_no_detections_and_no_images():
    model = tiny()
    detector, images = Detector(model), photos(2, 60, 80)
    model.roi_heads.score_thresh = 1.0
    assert assert_torchvisions(detector(images), model, images) == 0
    assert detector(images[:0])["masks"].shape == (0, 30, 60, 80)


def test_it_shares_the_weights_and_changes_nothing():
    model, images = tiny(v2=True).train(), photos(2, 60, 80)
    model.rpn.eval()
    before = copy.deepcopy(model)
    detector = Detector(model)
    found = detector(images)
    assert list(map(id, detector.parameters())) == list(map(id, model.parameters()))
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert all(map(torch.equal, model.state_dict().values(), before.state_dict().values()))
    assert model.roi_heads.box_roi_pool.scales is None and not found["scores"].requires_grad
    assert assert_torchvisions(found, before.eval(), images)
    assert torch.equal(pickle.loads(pickle.dumps(detector))(images)["masks"], found["masks"])


def test_threads_share_a_model_that_is_in_training_mode():
    model, images = tiny(masks=False, strides=(8,), v2=True).train(), photos(1, 60, 80)
    detector, before, modes = Detector(model), copy.deepcopy(model.state_dict()), []
    expected = detector(images)["scores"]
    model.rpn.head.register_forward_hook(lambda *_: modes.append(model.backbone.training))
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(detector, [images] * 40))
    finally:
        sys.setswitchinterval(usual)
    assert all(torch.equal(found["scores"], expected) for found in results)
    assert all(map(torch.equal, model.state_dict().values(), before.values()))
    assert modes == [True] * 40


def test_uint8_frames(model):
    frames, detector = (photos(2, 60, 80) * 255).byte(), Detector(model, pixels="uint8")
    assert assert_torchvisions(detector(frames.permute(0, 2, 3, 1)), model, frames / 255)
    for wrong, remedy in ((frames, r"permute\(0, 2, 3, 1\)"), (frames / 255, "must be uint8")):
        with pytest.raises(opgraft.ArgumentError, match=remedy):
            detector(wrong)


def test_class_names_are_indexed_by_label(model):
    assert Detector(model, class_names=list("abc")).class_names == ("__background__", *"abc")
    assert Detector(model, class_names=list("-abc")).class_names == tuple("-abc")
    for wrong in (list("ab"), list("abcde"), ["background", "a", "b"]):
        with pytest.raises(opgraft.ArgumentError, match="has 3 classes and the background"):
            Detector(model, class_names=wrong)


def test_on_a_cpu_the_heads_see_only_real_rows():
    model, rows = tiny(box_detections_per_img=150, rpn_post_nms_top_n_test=900), []
    detector = Detector(model)
    for head in (model.roi_heads.box_head, model.roi_heads.mask_head):
        head.register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    count = assert_torchvisions(detector(photos(2, 60, 80)), model, photos(2, 60, 80))
    assert rows[:2] == rows[2:] and rows[0] < 900 and rows[1] == count < 300


def test_a_mask_predictor_of_ones_own():
    model, images = tiny(), photos(1, 60, 80)
    model.roi_heads.mask_predictor.append(nn.Conv2d(CLASSES, CLASSES, 3, padding=1))
    assert assert_torchvisions(Detector(model)(images), model, images)


def paired_share(found, expected):
    apart = (expected["boxes"][:, :, None] - found["boxes"][:, None]).abs().amax(3)
    near = (apart <= 2) & (expected["labels"][:, :, None] == found["labels"][:, None])
    return near.any(2)[expected["labels"] > 0].float().mean()


@pytest.mark.parametrize("way", ["half", "autocast", "deployed"])
def test_float16_keeps_the_boxes_in_float32(way):
    model, images = tiny(), photos(4, 60, 80)
    expected, detector = Detector(model)(images), Detector(model)
    detector = {"half": detector.half, "deployed": lambda: deployed(detector, "fp16")}.get(
        way, lambda: detector
    )()
    seen = []
    detector.model.roi_heads.box_head.fc6.register_forward_hook(lambda *a: seen.append(a[2].dtype))
    with torch.autocast("cpu", torch.float16, enabled=way == "autocast"):
        found = detector(images)
    assert seen == [torch.float16] and paired_share(found, expected) >= 0.95
    assert {found[name].dtype for name in ("boxes", "scores", "masks")} == {torch.float32}


@pytest.mark.parametrize("v2", [False, True])
def test_the_deployed_copy_has_no_normalisation_left(v2):
    model, images = tiny(v2=v2), photos(1, 60, 80)
    frozen = deployed(Detector(model), "fp32")
    assert not [layer for layer in frozen.modules() if hasattr(layer, "running_var")]
    assert assert_torchvisions(frozen(images), model, images)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls.append((function, args, getattr(result, "shape", None)))
        return result


@pytest.mark.parametrize("family", ["MaskRCNN", *FAMILIES])
def test_off_the_cpu_no_shape_and_no_branch_depends_on_the_data(family):
    """Tensors on the meta device have no data."""
    detector = Detector(FAMILIES.get(family, tiny)()).to("meta")
    images = torch.empty(1, 3, 60, 80, device="meta")
    detector(images)
    with Recorder() as recorder:
        assert detector(images)["boxes"].shape == (1, 30, 4)
    functions = {function for function, _, _ in recorder.calls}
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert {str(function) for function in functions if waiting & set(function.tags)} == set()
    assert torch.ops.aten.lift_fresh.default not in functions  # a copy from the host


def test_channels_last_features_are_pooled_where_they_lie(model):
    frozen, made = deployed(Detector(model), "fp16"), []
    frozen.model.backbone.register_forward_hook(lambda *a: made.append(a[2]["0"]))
    with Recorder() as recorder:
        frozen(photos(1, 60, 80).contiguous(memory_format=torch.channels_last))
    pooled = [args for function, args, _ in recorder.calls if "pyramid" in str(function)]
    assert made[0].is_contiguous(memory_format=torch.channels_last) and len(pooled) == 2
    assert all(any(given is made[0] for given in args) for args in pooled)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.stress)])
def test_it_compiles_as_one_graph(model, backend):
    torch.compiler.reset()
    compiled = torch.compile(
        Detector(copy.deepcopy(model).train()), fullgraph=True, backend=backend
    )
    # The second size makes the graph dynamic, and the third is one that float32 gets wrong.
    for shape in ((2, 60, 80), (2, 70, 90), (2, 49, 75))[: 1 + 2 * (backend == "inductor")]:
        images = photos(*shape)
        assert assert_torchvisions(compiled(images), model, images)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_captured_graph_replays_on_new_images(precision):
    model, (first, second) = tiny(), photos(8, 60, 80).split(4)
    expected = Detector(model)(second)
    replay = Detector(model.cuda()).capture(first.cuda(), precision=precision)
    torch.cuda.set_sync_debug_mode("error")
    try:
        kept = replay(second.cuda(non_blocking=True))
        replay(first.cuda(non_blocking=True))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert paired_share({name: value.cpu() for name, value in kept.items()}, expected) >= 0.95
    with pytest.raises(opgraft.ArgumentError, match="capture one for each shape"):
        replay(first[:1].cuda())


def test_capturing_needs_a_gpu(model):
    with pytest.raises(opgraft.ArgumentError, match=r"these are on cpu; pass images.cuda"):
        Detector(model).capture(photos(1, 60, 80))


class Mixing(nn.Module):
    def forward(self, crops):
        return (crops - crops.mean(0)).flatten(1)[:, :16]


def subclassed(part, method):
    own = {method: lambda self, *a, **k: getattr(type(self).__base__, method)(self, *a, **k)}
    part.__class__ = type("Mine", (type(part),), own)


CHANGES = {
    r"the model \(Mine\): it overrides `forward": lambda m: subclassed(m, "forward"),
    r"roi_heads \(Mine\): it overrides `postprocess": lambda m: subclassed(
        m.roi_heads, "postprocess_detections"
    ),
    r"rpn \(Region\w+\): it overrides `filter_proposals": lambda m: setattr(
        m.rpn, "filter_proposals", lambda *a: None
    ),
    r"transform \(Mine\): it overrides `resize": lambda m: subclassed(m.transform, "resize"),
    r"rpn.box_coder \(Mine\)": lambda m: subclassed(m.rpn.box_coder, "decode_single"),
    r"mask_roi_pool \(Identity\)": lambda m: setattr(m.roi_heads, "mask_roi_pool", nn.Identity()),
    "it has a hook": lambda m: m.roi_heads.register_forward_hook(lambda *a: None),
    r"box_head \(Mixing\): its result for one box depends": lambda m: setattr(
        m.roi_heads, "box_head", Mixing()
    ),
    "not scores and four offsets for each class": lambda m: setattr(
        m.roi_heads.box_predictor, "bbox_pred", nn.Linear(16, 4)
    ),
    "not one square mask for each class": lambda m: setattr(
        m.roi_heads, "mask_predictor", nn.Conv2d(WIDTH, CLASSES - 1, 1)
    ),
    r"it reads \['p2'\]": lambda m: setattr(m.roi_heads.box_roi_pool, "featmap_names", ["p2"]),
    r"keypoint_roi_pool \(Identity\)": lambda m: [
        setattr(m.roi_heads, f"keypoint_{part}", nn.Identity())
        for part in ("roi_pool", "head", "predictor")
    ],
}


@pytest.mark.parametrize("message", CHANGES)
def test_what_it_cannot_follow_is_refused_by_name(message):
    CHANGES[message](model := tiny())
    with pytest.raises(opgraft.ArgumentError, match=message):
        Detector(model)


def test_a_change_to_training_alone_is_followed():
    model, images = tiny(), photos(1, 60, 80)
    subclassed(model.roi_heads, "select_training_samples")
    assert assert_torchvisions(Detector(model)(images), model, images)


@pytest.mark.parametrize(
    ("images", "remedy"),
    [
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), r"images.float\(\) / 255"),
        (torch.zeros(3, 8, 8), r"images\[None\]"),
        (torch.zeros(1, 8, 8, 3), "permute"),
        (torch.zeros(1, 1, 8, 8), r"\(batch, 3, height, width\)"),
        (torch.zeros(1, 3, 0, 8), "no pixels"),
        ([torch.zeros(3, 8, 8)], "torch.stack"),
        (torch.zeros(1, 3, 8, 8).numpy(), "torch.as_tensor"),
    ],
)
def test_wrong_images(model, images, remedy):
    with pytest.raises(opgraft.ArgumentError, match=remedy):
        Detector(model)(images)


def test_wrong_arguments(model):
    with pytest.raises(opgraft.ArgumentError, match="did you mean 'binary'"):
        Detector(model, masks="binry")
    with pytest.raises(opgraft.ArgumentError, match="load the weights into the model"):
        Detector(model.state_dict())
    with pytest.raises(opgraft.ArgumentError, match="list of strings"):
        Detector(model, class_names="cat")


@pytest.mark.parametrize(
    "bounds", [(800, 1333), (320, 640), (1, 2**18), (600, 600), (2**18, 2**18)]
)
def test_the_resized_size_is_float64s(bounds):
    import onnx_ir as ir

    from opgraft.detection.models.preprocessing import Sizing, resized_size
    from opgraft.operators.base.writer import INT64, Writer

    op = Writer("")
    given = op.input("x", INT64, 1)
    sides = resized_size(op, [given[0], given[1]], *bounds)
    graph = op.finish([op.Concat(*(side.unsqueeze(0) for side in sides), axis=0)], ["y"])
    session = onnxruntime.InferenceSession(
        ir.to_proto(ir.Model(graph, ir_version=9)).SerializeToString()
    )
    ratios = [(1, 1), (3, 4), (2, 3), (16, 9), (2, 1), (1, 5)]
    sizes = [(a * k, b * k) for a, b in ratios for k in range(1, 400)]
    sizes += [(334, 500), *np.random.default_rng(0).integers(1, 9000, (1500, 2)).tolist()]
    sizing = Sizing(*bounds, 32)
    for size in sizes:
        scale = min(bounds[0] / min(size), bounds[1] / max(size))
        expected = [max(int(side * scale), 1) for side in size]
        assert session.run(None, {"x": np.array(size)})[0].tolist() == expected, size
        assert list(sizing.resized(*size)) == expected
    assert Sizing(800, 1333, 32).resized(334, 500) == (799, 1197)
