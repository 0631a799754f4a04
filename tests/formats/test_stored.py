"""Files as each format version wrote them. They must open for good, so never write them again.

The serialised plugin fields are held to the same rule in tests/native/plugin_test.cpp.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from opgraft.engine.manifest import parse_manifest
from opgraft.errors import FileError
from opgraft.ops import reference
from support import cases, models
from support.sessions import session

V1 = Path(__file__).parent / "v1"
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
    cases.assert_same(outputs[2], reference.thresholded_relu(outputs[1], 0.25, -2.0))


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


def test_a_later_manifest():
    document = json.loads((V1 / "model.engine.json").read_text()) | {"added later": 1}
    assert parse_manifest(json.dumps(document).encode(), "m").backend == "rtx"
    with pytest.raises(FileError, match="format version 3.*upgrade opgraft"):
        parse_manifest(json.dumps(document | {"format_version": 3}).encode(), "m")
