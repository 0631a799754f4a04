"""Generated inputs, and the user's own samples."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraft
from opgraft.inputs.generated.values import ATTEMPTS
from opgraft.onnx_model.io.storage import load_model
from opgraft.verification import cases
from tests.helpers import models


def zeros(*shape):
    return np.zeros(shape, np.float32)


def generated(proto, shapes=None, attempt=0):
    with opgraft.load(proto, threads=1) as model:
        ((_, inputs),) = cases.CheckInputs(model, load_model(proto)).generated(attempt, shapes)
        return inputs, model.run(inputs)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[1, 1, 3, 3] x, float[4] s", 'y = Resize(x, "", s)'),
        (
            "float[n, 2, h, w] x, int64[2] s",
            'all = Concat<axis = 0>(pair, s) y = Resize(x, "", "", all)',
        ),
        ("float[2, 3, 5] x, int32[2] s", "t = Cast<to = 7>(s) y = Reshape(x, t)"),
        (
            "float[4, 3, 5] x, int64[1] a, int64[1] b",
            "s = Concat<axis = 0>(a, pair, b) y = Reshape(x, s)",
        ),
        ("float[3, 1] x, int64[3] s", "y = Expand(x, s)"),
        ("int64[99] x, int64[99] d", "q = Div(x, d) r = Mod(q, d) y = Cast<to = 1>(r)"),
        ("float[1, 4] x, int64[99] i", "r = Relu(x) y = Gather(r, i)"),
        (
            "float[9, 1] x, int64[99] i",
            "a = Gather(x, i) b = Gather<axis = 1>(x, i) y = MatMul(b, a)",
        ),
        ("float[3, 1, 2] x, int64[50, 2] i", "y = GatherND(x, i)"),
        ("float[2] x, int64[1] k", "y, i = TopK(x, k)"),
        ("float[5] x, int64[2] s", "y, z = Split(x, s)"),
        ("float[5] x, int64 axis", "y = CumSum(x, axis)"),
        ("float[99] x, float[99] z", "a = Log(x) b = Acos(z) y = Add(a, b)"),
        ("string[9] x", "y = Cast<to = 1>(x)"),
        ("float[n, c, h, w] x", "y = Conv(x, window)"),
        ("float[] x", "y = Conv(x, window)"),
        ("float[n, k] x", "y = MatMul(x, matrix)"),
        ("float[n, t] x", "y = Add(x, table)"),
    ],
)
@pytest.mark.parametrize("attempt", [0, 3])
def test_generated_inputs_are_valid(inputs, body, attempt):
    weights = {
        "pair": [2, 2],
        "window": zeros(1, 3, 40, 40),
        "matrix": zeros(7, 2),
        "table": zeros(1, 224),
    }
    proto = models.parse(f"({inputs}) => (float[] y) {{ {body} }}", **weights)
    y = generated(proto, attempt=attempt)[1]["y"]
    assert y.size and np.isfinite(y).all()


def test_a_role_is_found_inside_a_function():
    model = models.parse("(int64[99] x, int64[99] d) => (int64[99] y) { y = acme.Share(x, d) }")
    header = '<domain: "acme", opset_import: ["": 18]>'
    model.functions.append(
        onnx.parser.parse_function(header + "Share (a, b) => (c) { c = Div(a, b) }")
    )
    assert generated(model)[0]["d"].min() >= 1


def test_each_attempt_has_its_own_kind_of_floats():
    proto = models.parse("(float[999] x) => (float[999] y) { y = Neg(x) }")
    first, positive, large, huge = (generated(proto, attempt=n)[0]["x"] for n in range(ATTEMPTS))
    assert 0 < positive.min() < positive.max() <= 1
    assert [x.std() for x in (first, large, huge)] == pytest.approx([1, 16, 1000], rel=0.1)


def test_a_transformers_inputs_are_lifelike():
    text = """(int64[b, t] input_ids, int64[b, t] attention_mask, int64[b, t] token_type_ids,
               int64[b, t] position_ids, int64[b, 16, 16] pixel_mask) => (float[b, t, 1] y) {
        tokens = Gather(words, input_ids)
        places = Gather(positions, position_ids)
        y = Add(tokens, places)
    }"""
    inputs, _ = generated(models.parse(text, words=zeros(5000, 1), positions=zeros(20, 1)))
    assert 4000 < inputs["input_ids"].max() < 5000
    assert inputs["position_ids"][1].tolist() == [*range(20), *[19] * 12]
    assert inputs["token_type_ids"][0].tolist() == [0] * 16 + [1] * 16
    for full, padded in (inputs["attention_mask"], inputs["pixel_mask"]):
        assert full.all() and 0.5 < padded.mean() < 1
        assert all((np.diff(padded, axis=axis) <= 0).all() for axis in range(padded.ndim))


@pytest.mark.parametrize("total", ["past_length + seq", "total_length", "past_length + 1"])
@pytest.mark.parametrize(("shapes", "expected"), [(None, 64), ({"new": (3, 5)}, 37)])
def test_a_total_length_is_the_sum_of_its_parts(total, shapes, expected):
    proto = models.parse("""(float[b, seq] new, float[b, past_length] past, float[b, t] bias)
        => (float[b, n] y) { all = Concat<axis = 1>(past, new) y = Add(all, bias) }""")
    proto.graph.input[2].type.tensor_type.shape.dim[1].dim_param = total
    assert generated(proto, shapes)[1]["y"].shape[1] == expected


def write_samples():
    Path("many").mkdir()
    for rows in (1, 2, 3):
        np.savez(f"many/{rows}.npz", x=zeros(rows, 4))


@pytest.mark.filterwarnings("ignore::opgraft.OpgraftWarning")
def test_samples_are_given_in_every_form():
    write_samples()
    model, one = models.relu(), {"x": zeros(1, 4)}
    for inputs, labels in [
        (one, ["given inputs"]),
        ([one, one], ["sample 0", "sample 1"]),
        (Path("many/1.npz"), ["given inputs"]),
        ("many", ["1.npz", "2.npz", "3.npz"]),
        (["many/3.npz", "many/1.npz"], ["3.npz", "1.npz"]),
    ]:
        assert [case.label for case in opgraft.verify(model, inputs).cases][: len(labels)] == labels
    for wrong in ([], zeros(2), [one, "many"]):
        with pytest.raises(opgraft.ArgumentError, match="inputs must be a dict"):
            opgraft.verify(model, wrong)


def test_bench_takes_turns_over_a_folder(cli):
    write_samples()
    (result,) = cli("bench", models.relu(), "-i", "many", "--seconds", 0.01, "--json").json()[
        "results"
    ]
    assert result["samples"] == 3 and result["runs"] % 3 == 0
    np.savez("many/4.npz", x=zeros(4))
    cli("bench", "m.onnx", "-i", "many").fails("4.npz", "must have shape")


def test_bench_compares_at_equal_shapes_or_warns(cli):
    fixed = models.save(models.parse("(float[5, 7] x) => (float[5, 7] y) { y = Neg(x) }"), "f.onnx")
    equal = cli("bench", fixed, models.relu(), "--seconds", 0, "--json")
    assert [r["shapes"] for r in equal.json()["results"]] == [{"x": [5, 7]}] * 2 and not equal.err
    other = models.save(models.parse("(float[5, 8] x) => (float[5, 8] y) { y = Neg(x) }"), "o.onnx")
    assert "different shapes" in cli("bench", other, fixed, "--seconds", 0).err


def test_bench_asks_for_inputs_when_its_own_fail(cli):
    text = "(float[3] x, int64[1] n) => (float[k] y) { s = Add(n, seven) y = Reshape(x, s) }"
    cli("bench", models.save(models.parse(text, seven=[7]))).fails("were generated", "--inputs")
