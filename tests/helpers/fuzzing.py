"""Fuzz targets for what Python parses. Each may refuse its input with our error, and no other.

Under atheris: python -m tests.helpers.fuzzing TARGET [libFuzzer's arguments]
"""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np

_coverage = contextlib.nullcontext()
if __name__ == "__main__":
    import atheris

    _coverage = atheris.instrument_imports(include=["opgraft", "json"])
with _coverage:
    from opgraft import OpgraftError
    from opgraft.engine import profiles
    from opgraft.engine.plan import parse_manifest
    from opgraft.onnx_model.tensors import TensorSpec, describe_shape

_MANIFEST = (Path(__file__).parents[1] / "formats/v1/model.engine.json").read_bytes()
_SPECS = [
    TensorSpec("x", np.dtype("float32"), ("batch", 3, None)),
    TensorSpec("a:0", np.dtype("int64"), ("batch",)),
]
_VALUES = [None, True, -1, 0, 2**70, 1.5, float("nan"), "", "\0", "\ud800", "int8", [], [[]], {}]


def shape_flags(data):
    try:
        found = profiles.read_profiles(
            profiles.parse_flags(data.decode("utf-8", "surrogateescape").split("\n"))
        )
    except OpgraftError:
        return False
    for profile in found:
        advice = [profiles.write_entry(*entry) for entry in profile.items()]
        assert profiles.parse_flags(advice) == [profile]
        assert all(r.holds(r.opt) and min(r.min, default=0) >= 0 for r in profile.values())
        with contextlib.suppress(OpgraftError):
            profiles.complete_profile(profile, _SPECS, {})
    return True


def _places(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], list | dict):
            yield from _places(value[key])


def _edited_manifest(data):
    """Few random bytes are JSON, so short inputs choose edits to a real manifest instead."""
    document = json.loads(_MANIFEST)
    for place, choice in zip(data[::2], data[1::2], strict=False):
        places = list(_places(document))
        owner, key = places[place % len(places)]
        if choice % 16 < len(_VALUES):
            owner[key] = json.loads(json.dumps(_VALUES[choice % 16]))
        else:
            del owner[key]
    return json.dumps(document).encode()


def manifest(data):
    try:
        found = parse_manifest(_edited_manifest(data) if len(data) <= 8 else data, "m")
    except OpgraftError:
        return False
    assert found.shape_profiles()
    for tensor in (*found.inputs, *found.outputs):
        assert describe_shape(tensor.spec().shape)
    return True


SEEDS = {
    shape_flags: [b"x=1x3x8:2x3x9:4x3x1e2\na:0=1:2:4", b"x=1x3x320.0\nx=2x3x4"],
    manifest: [json.dumps(json.loads(_MANIFEST)).encode(), b"\x01\x02", b"\x40\x03\x90\x0f"],
}

if __name__ == "__main__":
    target = atheris.instrument_func(globals()[sys.argv.pop(1)])
    atheris.Setup(sys.argv, target)
    atheris.Fuzz()
