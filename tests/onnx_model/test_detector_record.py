"""What a detector's file says about itself."""

import numpy as np
import pytest

from opgraft.errors import FileError
from opgraft.onnx_model.metadata import detector


def test_the_notes_of_format_version_1_stay_readable():
    stored = (
        '{"format_version":1,"boxes":"b","scores":"s","labels":"l","counts":"n","masks":"m",'
        '"mask_kind":"binary","mask_size":28,"score_threshold":0.05,"class_names":["none","cat"]}'
    )
    declared = detector.read_detections({detector.KEY: stored}, set("bslnm"))
    assert declared.outputs == list("bslmn") and declared.class_names[1] == "cat"
    assert detector.read_detections({detector.KEY: stored}, set("bsl")) is None
    for key, read in (
        (detector.KEY, lambda notes: detector.read_detections(notes, set("bslnm"))),
        (detector.IMAGES_KEY, detector.read_images),
    ):
        for text, words in ((stored.replace(":1,", ":9,"), "upgrade opgraft"), ("{", "damaged")):
            with pytest.raises(FileError, match=words):
                read({key: text})


@pytest.mark.parametrize("white", [1, 255])
def test_a_photograph_is_stored_exactly_and_a_large_one_smaller(white):
    photo = np.random.default_rng(0).integers(0, 250, (3, 20, 30)).astype("f4") / 255 * white
    stored = detector.describe_images("x", [photo, np.ones((3, 100, 4096), "f4")])
    small, large = detector.read_images({detector.IMAGES_KEY: stored})["x"]
    assert np.array_equal(small, photo) and large.shape == (3, 25, 1024)
