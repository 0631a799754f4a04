import json

import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opgraft import ArgumentError, FileError
from opgraft.onnx_model.metadata.size_limits import KEY, Limits, read_limits, record_limits

# Files hold this text, so it has to stay readable.
VERSION_1 = (
    '{"version": 1, "sizes": {"total": [["mask", 1]], "past": [["k", 0], ["v", 0]], '
    '"new": [["x", 0]]}, "rules": [["==", "total", ["+", "past", "new"]], '
    '["==", ["%", "new", 8], 0], [">=", "new", 301], ["!=", "past", 7]]}'
)


def stored(text):
    return ir.Model(ir.Graph([], [], nodes=[]), ir_version=9, metadata_props={KEY: text})


def shapes(total, past, new):
    return {"mask": (2, total), "k": (past,), "v": (past,), "x": (new,)}


LIMITS = read_limits(stored(VERSION_1))


def test_limits_are_read_described_and_written_again():
    assert LIMITS.describe() == ["total == past + new", "new % 8 == 0", "new >= 301", "past != 7"]
    model = stored("earlier")
    record_limits(model, LIMITS)
    assert model.metadata_props == {KEY: VERSION_1}
    record_limits(model, Limits())
    assert not model.metadata_props and not read_limits(model)


def test_a_refusal_names_the_size_and_the_limit():
    LIMITS.check(shapes(309, 5, 304))
    LIMITS.check({"x": (304,)})
    with pytest.raises(ArgumentError, match=r"new is 305 \(axis 0 of 'x'\).*new % 8 == 0"):
        LIMITS.check(shapes(310, 5, 305))


@given(*[st.integers(1, 2000)] * 3)
def test_made_up_shapes_move_to_allowed_ones(total, past, new):
    moved = LIMITS.nearest(shapes(total, past, new))
    assert LIMITS.allows(moved) and moved["k"] == moved["v"] and LIMITS.nearest(moved) == moved


def test_the_users_own_shapes_do_not_move():
    assert LIMITS.nearest(shapes(400, 5, 304), keep=["mask", "x"]) == shapes(400, 96, 304)
    assert LIMITS.nearest(shapes(9, 5, 4), keep=["x"]) == shapes(9, 5, 4)


@pytest.mark.parametrize(
    "change",
    [
        {"version": None},
        {"sizes": []},
        {"sizes": {"new": [["x", -1]]}},
        {"rules": ["new > 1"]},
        {"rules": [["**", "new", 9]]},
        {"rules": [["==", "other", 1]]},
        {"rules": [["==", "new", 1.5]]},
        {"rules": [["==", "new", 1]] * 5000},
        {"rules": [json.loads('["==", "new", ' * 99 + "1" + "]" * 99)]},
    ],
)
def test_damaged_limits(change):
    with pytest.raises(FileError, match=r"size limits in m\.onnx is damaged"):
        read_limits(stored(json.dumps(json.loads(VERSION_1) | change)), "m.onnx")


@pytest.mark.parametrize(
    ("text", "message"), [("[" * 9999, "not JSON"), ('{"version": 2}', "upgrade")]
)
def test_unreadable_limits(text, message):
    with pytest.raises(FileError, match=message):
        read_limits(stored(text))
