"""`convert` and `verify` come to one verdict on a real detector's graph, in every precision."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import opgraft
from tests.helpers import coco, damage

pytest.importorskip("torchvision")
from tests.helpers.detectors import photos, tiny

pytestmark = pytest.mark.filterwarnings("error::opgraft.OpgraftWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A detector in each precision, and the photographs that it was converted on."""
    (images := (folder := tmp_path_factory.mktemp("detector")) / "photos").mkdir()
    for number, image in enumerate(photos(8, 64, 64)):
        pixels = (image.permute(1, 2, 0) * 255).byte().numpy()
        Image.fromarray(pixels).save(images / f"{number}.png")
    model = tiny(masks=False, strides=(8,), box_detections_per_img=8)
    opgraft.export(model, photos(1, 64, 64), source := folder / "fp32.onnx", verify=False)
    for precision in ("fp16", "int8"):
        opgraft.convert(source, folder / f"{precision}.onnx", precision=precision, inputs=images)
    return folder


def verified(folder, model, count=2):
    """Check a changed copy that lies beside its original, which `verify` must find by itself."""
    onnx.save(model, path := folder / "changed.onnx")
    named = (
        {} if "opgraft.source" in str(model.metadata_props) else {"against": folder / "fp32.onnx"}
    )
    return opgraft.verify(path, sorted((folder / "photos").iterdir())[:count], **named)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_what_convert_accepts_verify_accepts_on_the_same_images(folder, precision):
    report = opgraft.verify(folder / f"{precision}.onnx", folder / "photos")
    assert report.passed and "fp32.onnx" in report.reference
    assert {output.precision for output in report.cases[0].outputs} == {precision}
    assert len({case.shapes["images"] for case in report.cases}) == 3


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize(
    ("output", "op_type", "constant"),
    [
        ("labels", "Add", 7 * np.eye(1, 8, 0, np.int64)),  # the best detection's class
        ("labels", "Add", 7 * np.eye(1, 8, 7, np.int64)),  # that of a full list's last row
        ("boxes", "Add", np.float32([1.9, 0, 1.9, 0])),
        ("scores", "Mul", np.float32(0.75)),
    ],
)
def test_a_small_fault_in_every_image_fails(folder, precision, output, op_type, constant):
    damage.apply(model := onnx.load(folder / f"{precision}.onnx"), output, op_type, constant)
    assert not verified(folder, model).passed


def test_without_inputs_int8_is_held_to_its_original(folder):
    damage.apply(model := onnx.load(folder / "int8.onnx"), "boxes", "Mul", np.float32(0))
    onnx.save(model, folder / "changed.onnx")
    report = opgraft.verify(folder / "changed.onnx")
    assert not report.passed and "is lost" in report.cases[0].failures[0].problem


@pytest.mark.parametrize(("axis", "blind_if"), [(0, "Greater"), (2, "Greater"), (3, "Less")])
def test_a_detector_that_is_blind_at_other_sizes_fails(folder, axis, blind_if):
    damage.apply(model := onnx.load(folder / "fp32.onnx"), "images", "Mul", np.float32(1))
    usual = numpy_helper.from_array(np.array([(1, 3, 64, 64)[axis]]), "usual")
    model.graph.initializer.append(usual)
    model.graph.node[0].input[1] = "gain"
    for node in (
        helper.make_node("Cast", ["sees"], ["gain"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Not", ["blind"], ["sees"]),
        helper.make_node(blind_if, ["extent", "usual"], ["blind"]),
        helper.make_node("Shape", ["images"], ["extent"], start=axis, end=axis + 1),
    ):
        model.graph.node.insert(0, node)
    report = verified(folder, model, count=1)
    assert not report.passed and not report.cases[0].failures


@pytest.fixture
def converted(folder, cli):
    """Convert with the original's own detections as the annotations."""
    source, paths = folder / "fp32.onnx", sorted((folder / "photos").iterdir())
    objects = [
        {"image_id": number, "category_id": int(label), "bbox": [x, y, right - x, bottom - y]}
        for number, found in enumerate(opgraft.predict(source, paths, min_score=0), 1)
        for (x, y, right, bottom), label in zip(found.boxes.tolist(), found.labels, strict=True)
    ]
    sizes, names = {path.name: (64, 64) for path in paths}, {1: "a", 2: "b", 3: "c"}
    truth = coco.write_annotations("truth.json", sizes, objects, names)

    def run(*flags):
        common = "-i", folder / "photos", "--annotations", truth, "--json"
        result = cli("convert", source, "-o", "q.onnx", *common, *flags).json()
        before, after = (opgraft.evaluate(m, truth, folder / "photos") for m in (source, "q.onnx"))
        assert result["ap_drop"] == pytest.approx(before.box_ap - after.box_ap, abs=2e-3)
        return result

    return run


def test_the_drop_in_ap_is_measured(converted):
    assert converted("--precision=fp16", "--max-drop=0.2")["ap_drop"] <= 0.2


@pytest.mark.stress
def test_int8_gives_up_layers_to_keep_its_ap(converted):
    loose, strict = converted("--precision=int8", "--max-drop=1"), converted("--precision=int8")
    assert strict["ap_drop"] <= 0.01 < loose["ap_drop"]
    assert strict["calibration"]["layers"] < loose["calibration"]["layers"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": 0.1}, "need `annotations`"),
        ({"annotations": "a.json"}, "folder of their images"),
        ({"annotations": "a.json", "images": ".", "max_drop": 2}, "from 0 to 1"),
        ({"annotations": "a.json", "verify": False}, "give only one"),
    ],
)
def test_annotations_are_never_ignored(folder, options, message):
    with pytest.raises(opgraft.ArgumentError, match=message):
        opgraft.convert(folder / "fp32.onnx", "h.onnx", precision="fp16", **options)
