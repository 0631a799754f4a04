import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opgraft import ArgumentError
from opgraft.engine.profiles import (
    Range,
    make_range,
    parse_flags,
    read_profiles,
    shape_text,
    write_entry,
)
from tests.helpers import fuzzing

extents = st.lists(st.integers(0, 2**31 - 1), min_size=3, max_size=3).map(sorted)


@given(st.text(min_size=1), st.lists(extents, min_size=1, max_size=8))
def test_any_name_and_range_can_be_written_as_a_flag(name, axes):
    shapes = Range(*zip(*axes, strict=True))
    assert parse_flags([f"{name}={shapes}"]) == [{name: shapes}]


@pytest.mark.parametrize("text", ["2x320", "2X320", "2×320", " 2 x 320 ", "2x320.0", "2x3.2e2"])
def test_shapes_as_people_type_them(text):
    assert parse_flags([f"x={text}"]) == [{"x": ((2, 320),) * 3}]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a=2x3,b=4", {"a": "2x3", "b": "4"}),
        ("a:2x3,b:4", {"a": "2x3", "b": "4"}),
        ("a:2x3, b=4,", {"a": "2x3", "b": "4"}),
        ("a:1x3:2x3:4x3,b:1:2:4", {"a": "1x3:2x3:4x3", "b": "1:2:4"}),
        ("a=1x3:2x3:4x3,b=0:2:4", {"a": "1x3:2x3:4x3", "b": "0:2:4"}),
        ("in:0:2x3,in:1:5,a:0:1:2x3", {"in:0": "2x3", "in:1": "5", "a:0:1": "2x3"}),
        ("in:0:1x3:2x3:4x3,in:1:1:2:4", {"in:0": "1x3:2x3:4x3", "in:1": "1:2:4"}),
        ("in:0=2x3,onnx::Add_1:2x3", {"in:0": "2x3", "onnx::Add_1": "2x3"}),
        ("'in:0':2x3,\"a=b\":4,'a:1:2'=3", {"in:0": "2x3", "a=b": "4", "a:1:2": "3"}),
        ("a,b=2x3,c,d:4,'e,f':1", {"a,b": "2x3", "c,d": "4", "e,f": "1"}),
        ("a:[2,3],in:0:[4, 5],b=(6,7)", {"a": "2x3", "in:0": "4x5", "b": "6x7"}),
        ("a:scalar,b=,c:[],d:0:", {"a": "", "b": "", "c": "", "d:0": ""}),
    ],
)
def test_shapes_as_trtexec_and_polygraphy_write_them(text, expected):
    (found,) = parse_flags([text])
    assert {
        n: shape_text(r.min) if r.min == r.max else str(r) for n, r in found.items()
    } == expected
    assert read_profiles(text) == [found]


@pytest.mark.parametrize("name", ["x", "in:0", "a,b", "a b", "'x'", '"x"', '""""', "'a':b", "it's"])
def test_a_suggested_flag_reads_back_with_its_name(name):
    shapes = make_range(name, [[1, 3], [2, 3], [4, 3]])
    assert parse_flags([write_entry(name, shapes)]) == [{name: shapes}]


def test_naming_an_input_again_starts_another_profile():
    first, second = parse_flags(["x=1", "y=5", "x=2"])
    assert [str(r) for r in (*first.values(), *second.values())] == [
        "1:1:1",
        "5:5:5",
        "2:2:2",
        "5:5:5",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1x3", "write NAME=1x3x224x224"),
        (":2x3", "write NAME=1x3x224x224"),
        ("a=2x3,b=Nx3", "write NAME=1x3x224x224"),
        ("x=1x3,8x3", "write NAME=1x3x224x224"),
        ("x:1x3:2x3", "one shape or three"),
        ("a:1,b:4:4:2", "of 'b', the minimum 4"),
        ("x=1,3", "write NAME=1x3x224x224"),
        ("x=1x320.5", "dimension 1 of 'x' must be a whole number, got 320.5"),
        ("x=-1x3", "must be from 0 to"),
        ("x=1e999", "whole number"),
        ("x=1:2", "one shape or three"),
        ("x=1:2x2:3", "one rank"),
        ("x=4:4:2", "the minimum 4 is above the maximum 2"),
        ("x=" + "1x" * 9 + "1", "up to 8 numbers"),
    ],
)
def test_a_bad_flag_is_named(text, message):
    with pytest.raises(ArgumentError, match=message):
        parse_flags([text])


@pytest.mark.parametrize("target", fuzzing.SEEDS, ids=lambda target: target.__name__)
def test_seeded_fuzzing(target):
    rng, accepted = random.Random(0), set()
    for _ in range(3000):
        data = bytearray(rng.choice(fuzzing.SEEDS[target]))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            new = rng.choice(
                [rng.randbytes(1), bytes(rng.choices(b'0129x:=.e-"[]{},\n', k=2)), b""]
            )
            data[at : at + rng.randint(0, 2)] = new
        accepted.add(target(bytes(data)))
    assert accepted == {True, False}
