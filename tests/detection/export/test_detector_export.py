"""A detector from torchvision to a file, against torchvision, and on to an engine."""

import json
import runpy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import opgraft
from opgraft.detection.models.preprocessing import Sizing
from opgraft.errors import MismatchError
from opgraft.onnx_model.metadata import detector as example_images
from opgraft.torch import Detector
from tests.helpers.processes import ROOT

detection = pytest.importorskip("torchvision.models.detection")

from tests.helpers.detectors import assert_torchvisions, photos, tiny  # noqa: E402

PROFILE = "images=1x3x32x32:1x3x60x80:4x3x270x480"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    model, images = tiny(), [*photos(2, 60, 80), photos(1, 90, 50)[0]]
    report = opgraft.export(Detector(model, class_names=list("-abc")), (images,), folder / "m.onnx")
    assert [case.label for case in report.cases] == ["example", "second shape", "check_inputs[0]"]
    assert report.stored_images == 3 and not report.warnings and report.custom_nodes == 5
    return folder / "m.onnx"


@pytest.mark.parametrize("shape", [(1, 60, 80), (3, 49, 75), (1, 200, 90), (2, 30, 41)])
def test_the_file_gives_torchvisions_detections_with_our_library_and_without(exported, shape):
    images, session = photos(*shape, seed=1), onnxruntime.InferenceSession(exported)
    with opgraft.load(exported, device="cpu") as model:
        found = model.run({"images": images.numpy()})
        assert model.detections.class_names == tuple("-abc")
    plain = dict(zip(found, session.run(None, {"images": images.numpy()}), strict=True))
    assert assert_torchvisions(found, tiny(), images) == assert_torchvisions(plain, tiny(), images)
    assert found["counts"].all()


@pytest.mark.parametrize(
    "bounds", [(800, 1333), (320, 640), (1, 2**18), (600, 600), (2**18, 2**18)]
)
def test_the_resized_size_is_float64s(bounds):
    import onnx_ir as ir
    from onnxscript import evaluator, opset18
    from torch.onnx._internal.exporter import _building, _tensors

    from opgraft.detection.models.preprocessing import resized_size

    given = _tensors.SymbolicTensor(opset18, "x", ir.Shape([2]), ir.TensorType(ir.DataType.INT64))
    with evaluator.default_as(recorder := _building.OpRecorder(opset18, {})):
        result = resized_size(given, *bounds)
    graph = ir.Graph([given], [result], nodes=recorder.nodes, opset_imports={"": 18})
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


def test_verify_pairs_the_detections_of_the_stored_images(exported, cli):
    report = cli("verify", exported, "--json").json()
    boxes = report["cases"][0]["outputs"][0]
    assert report["passed"] and not report["warnings"] and boxes["paired"] > 10


def reordered(exported, order):
    """Return the model with the rows of every image picked by `order`."""
    model = onnx.load(exported)
    model.graph.initializer.append(numpy_helper.from_array(np.array(order), "order"))
    for name in ("boxes", "scores", "labels", "masks"):
        for node in model.graph.node:
            for names in (node.input, node.output):
                names[:] = [f"{name}_before" if own == name else own for own in names]
        model.graph.node.append(
            helper.make_node("Gather", [f"{name}_before", "order"], [name], axis=1)
        )
    return model


def test_verify_names_a_lost_object(exported, cli):
    onnx.save(reordered(exported, [0, 0, *range(2, 30)]), "wrong.onnx")
    failed = cli("verify", "wrong.onnx", "--against", exported)
    assert failed.code == 1 and "is lost" in " ".join((failed.out + failed.err).split())


def test_a_detector_that_finds_nothing_proves_nothing(exported):
    model = onnx.load(exported)
    for attribute in (a for node in model.graph.node for a in node.attribute):
        if attribute.name == "score_threshold" and attribute.f > 0:
            attribute.f = 1.0
    with pytest.warns(opgraft.OpgraftWarning, match="detected nothing"):
        opgraft.verify(model)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_it_builds_with_dynamic_sizes(exported, cli, precision):
    pytest.importorskip("tensorrt_rtx")
    report = cli("convert", exported, "-o", "m.onnx", "--precision", precision, "--json").json()
    boxes = report["cases"][0]["outputs"][0]
    assert boxes["paired"] >= 19 * boxes["unpaired"] and boxes["precision"] == precision
    if precision == "fp16":
        kept = {(node["op_type"], node["module"]) for node in report["kept_fp32"]}
        assert not [one for one in kept if one[0] == "PyramidRoiAlign" or "backbone" in str(one)]
    assert (
        cli("build", "m.onnx", "-o", "m.engine", "--shape", PROFILE, "--backend", "rtx").code == 0
    )


def test_a_model_is_wrapped_and_held_to_torchvisions_own_code(workdir, monkeypatch):
    model = tiny(masks=False, strides=(8,), fixed_size=(64, 64)).train()
    usual = detection.transform.resize_boxes
    monkeypatch.setattr(detection.transform, "resize_boxes", lambda *given: usual(*given) + 1)
    with pytest.raises(MismatchError, match="is lost"):
        opgraft.export(model, photos(1, 60, 80), "m.onnx", dynamic_shapes={})
    assert model.training and not list(workdir.iterdir())


@pytest.mark.stress
@pytest.mark.parametrize(
    ("settings", "masks"),
    [
        ({"v2": True}, "binary"),
        ({"strides": (4, 16), "fixed_size": (80, 48)}, "crops"),
        (
            {"masks": False, "min_size": 160, "max_size": 200, "rpn_pre_nms_top_n_test": 4000},
            "soft",
        ),
    ],
)
def test_other_kinds_export_and_build(cli, settings, masks):
    detector = Detector(tiny(**settings), masks=masks)
    report = opgraft.export(
        detector, photos(2, 60, 80), "m.onnx", precision="fp16", store_images=False
    )
    assert not report.warnings and report.cases[0].outputs[0].paired
    assert example_images.IMAGES_KEY not in {
        entry.key for entry in onnx.load("m.onnx").metadata_props
    }
    pytest.importorskip("tensorrt_rtx")
    assert (
        cli("build", "m.onnx", "-o", "m.engine", "--shape", PROFILE, "--backend", "rtx").code == 0
    )


@pytest.mark.stress
def test_a_whole_resnet50_gives_torchvisions_detections_by_winograd(workdir, monkeypatch):
    from benchmarks.detector import busy_model, photograph

    monkeypatch.setenv("OPGRAFT_WINOGRAD", "1")  # the default, except with the portable kernels
    model, images = busy_model(), photograph()
    assert not opgraft.export(model, images, "m.onnx").warnings
    with opgraft.load("m.onnx", device="cpu") as loaded:
        assert list(loaded.implementations.values()).count("Winograd convolution") == 26
        assert assert_torchvisions(loaded.run({"images": images.numpy()}), model, images) == 100


class Holder(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, images):
        return self.inner(images.float() / 255)


@pytest.mark.stress
def test_a_module_of_ones_own_may_hold_a_detector(workdir):
    images, sizes = (photos(2, 60, 80) * 255).byte(), {"images": {0: "b", 2: "h", 3: "w"}}
    with pytest.raises(opgraft.OpgraftError, match="wrap that in opgraft.torch.Detector"):
        opgraft.export(Holder(tiny()), images, "m.onnx", dynamic_shapes=sizes)
    opgraft.export(Holder(Detector(tiny())), images, "m.onnx", dynamic_shapes=sizes)
    other = (photos(1, 49, 75) * 255).byte()
    with opgraft.load("m.onnx") as model:
        assert assert_torchvisions(model.run({"images": other.numpy()}), tiny(), other / 255)


def test_other_detectors_and_images_are_refused_at_once(workdir):
    images = photos(1, 60, 80)
    for name, model in (
        ("RetinaNet", detection.RetinaNet(tiny().backbone, 3)),
        ("KeypointRCNN", detection.KeypointRCNN(tiny().backbone, 2)),
    ):
        with pytest.raises(opgraft.ArgumentError, match=f"{name} .*not supported"):
            opgraft.export(model, images, "m.onnx")
    for wrong, remedy in ((images.byte(), "/ 255"), (images[:0], "no images"), ([], "got list")):
        with pytest.raises(opgraft.ArgumentError, match=remedy):
            opgraft.export(tiny(), wrong, "m.onnx")


def test_the_recipe_draws_and_writes_coco_results(exported, workdir, capsys, monkeypatch):
    from PIL import Image
    from pycocotools import mask

    pixels = (photos(1, 70, 90)[0] * 255).byte()
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save("000000000139.png")
    monkeypatch.syspath_prepend(ROOT / "export")
    main = runpy.run_path(str(ROOT / "export/mask_rcnn.py"))["main"]
    main(
        [
            str(exported),
            "000000000139.png",
            "-o",
            "out.png",
            "--json",
            "out.json",
            "--min-score",
            "0",
        ]
    )
    results, expected = json.loads((workdir / "out.json").read_text()), tiny()([pixels / 255])[0]
    assert [r["category_id"] for r in results] == expected["labels"].tolist() != []
    x, y, width, height = results[0]["bbox"]
    assert [x, y, x + width, y + height] == pytest.approx(expected["boxes"][0].tolist(), abs=0.01)
    decoded = mask.decode([result["segmentation"] for result in results]).transpose(2, 0, 1)
    assert decoded.any() and (decoded != (expected["masks"][:, 0] >= 0.5).numpy()).sum() <= 2
    assert results[0]["image_id"] == 139
    drawn = np.asarray(Image.open("out.png"))
    assert drawn.shape == (70, 90, 3) and (drawn != pixels.permute(1, 2, 0).numpy()).any()
    main([str(exported), "000000000139.png", "--json"])
    assert json.loads(capsys.readouterr().out) == results
    with pytest.raises(opgraft.OpgraftError, match="000000000139.png"):
        main([str(exported), "000000000139.png", "-o", "000000000139.png"])
