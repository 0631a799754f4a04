"""Files as each format version wrote them. They must open for good, so never write them again.

The serialised plugin fields are held to the same rule in tests/native/plugin_test.cpp.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from opgraft import FileError
from opgraft.engine.plan import parse_manifest
from tests.helpers import cases, models
from tests.helpers.sessions import session

V1 = Path(__file__).parent / "v1"
V2 = Path(__file__).parent / "v2"
OPTIONS = {
    "num_classes": 3,
    "mask_size": (4, 5),
    "sample_ratio": 3,
    "aligned": True,
    "clip": True,
    "binarize": 0.4,
    "first_class": 2,
}


@pytest.mark.parametrize("how", ["load", "library", "functions"])
def test_a_model_of_version_1(how):
    inputs = cases.make_inputs()
    if how == "load":
        outputs = list(opgraft.load(V1 / "model.onnx", device="cpu").run(inputs).values())
    else:
        outputs = session(onnx.load(V1 / "model.onnx"), library=how == "library").run(None, inputs)
    cases.assert_matches_reference(outputs[:2], inputs, **OPTIONS)
    cases.assert_same(outputs[2], np.where(outputs[1] > 0.25, outputs[1], np.float32(-2)))


def test_a_model_of_version_1_builds(machine):
    manifest = opgraft.build(V1 / "model.onnx", "m.engine", shapes=models.MASK_SHAPES)
    assert [node.implementation for node in manifest.nodes] == ["plugin", "plugin"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_manifest_of_version_1_is_read_whole(encoding):
    text = (V1 / "model.engine.json").read_text()
    manifest = parse_manifest(text.replace("\n", "\r\n").encode(encoding), "m")
    assert manifest.model_dump() == json.loads(text)
    assert manifest.shape_profiles()[0]["rois"].max == (2, 9, 4)
    assert manifest.inputs[1].spec().dtype == np.uint8


def test_a_manifest_of_version_2_is_read_whole():
    data = (V2 / "model.engine.json").read_bytes()
    manifest = parse_manifest(data, "m")
    assert manifest.encode() == data and manifest.precision == "int8"
    assert manifest.limits().describe() == ["batch >= 2", "batch % 8 != 0"]


def test_a_model_of_version_2_builds_to_the_same_manifest(workdir):
    pytest.importorskip("tensorrt_rtx")
    stored = parse_manifest((V2 / "model.engine.json").read_bytes(), "m")
    built = opgraft.build(V2 / "model.onnx", "e", shapes=stored.shape_profiles(), backend="rtx")
    particular = {"plan", "source", "versions", "recipe"}
    assert built.model_dump(exclude=particular) == stored.model_dump(exclude=particular)


def test_version_1_moves_to_version_2_with_nothing_lost():
    old = json.loads((V1 / "model.engine.json").read_text())
    manifest = parse_manifest(json.dumps(old).encode(), "m")
    assert not manifest.limits() and json.loads(manifest.encode()) == old
    moved = manifest.model_copy(update={"format_version": 2}).encode()
    assert parse_manifest(moved, "m").model_dump() == old | {
        "format_version": 2,
        "size_limits": None,
    }


def test_version_2_holds_fp8_and_lists_of_floats():
    document = json.loads((V2 / "model.engine.json").read_text()) | {"precision": "fp8"}
    document["nodes"][0]["options"]["scales"] = [1.0, 0.5]
    again = parse_manifest(json.dumps(document).encode(), "m").encode()
    assert again.decode().strip() == json.dumps(document, indent=2)


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 2}, "upgrade opgraft"), ({"rules": [7]}, "damaged")]
)
def test_limits_that_cannot_be_enforced_are_not_ignored(change, message):
    document = json.loads((V2 / "model.engine.json").read_text())
    document["size_limits"] |= change
    with pytest.raises(FileError, match=message):
        parse_manifest(json.dumps(document).encode(), "m")


def test_a_later_manifest():
    document = json.loads((V1 / "model.engine.json").read_text()) | {"added later": 1}
    assert parse_manifest(json.dumps(document).encode(), "m").backend == "rtx"
    with pytest.raises(FileError, match="format version 3.*upgrade opgraft"):
        parse_manifest(json.dumps(document | {"format_version": 3}).encode(), "m")
