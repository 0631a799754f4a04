"""An export is right at each size that it takes."""

import math
import runpy
import warnings

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.nn.functional import pad

import opgraft
from tests.helpers.export_zoo import Lambda, Pair
from tests.helpers.processes import ROOT

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
ROWS = [{0: "n"}]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.stress)


def export(module, example, axes, **options):
    """Return the limits, and our warnings."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        result = opgraft.export(module, example, "m.onnx", dynamic_shapes=axes, **options)
    return result.limits, [str(w.message) for w in seen if w.category is opgraft.OpgraftWarning]


@pytest.mark.parametrize(
    ("function", "limits", "warned_at"),
    [
        (lambda x: x * 1 if x.shape[0] == 1 else x - x.mean(0), ["n != 1"], 1),
        (lambda x: pad(x, (0, 0, 0, 1)) if x.shape[0] % 8 else x, ["n % 8 != 0"], 8),
        (lambda x: x[:300] * 2, [], None),
        slow(lambda x: x[:300] * 2 if x.shape[0] > 300 else x * 2, ["n <= 300"], 301),
        slow(lambda x: x * 2 if x.shape[0] > 3 else -x, ["n >= 4"], 3),
        slow(lambda x: x * 2 if x.shape[0] == 70 else -x, ["n != 70"], 70),
        slow(lambda x: -x if math.sqrt(x.shape[0]) > 10 else x * 2, ["n <= 100"], 101),
        slow(lambda x: x.new_ones(8) if x.shape[0] == 0 else x.sum(0), ["n >= 1"], 0),
        slow(lambda x: x + x if x.shape[0] > 10 else x * 2, [], None),
        slow(
            lambda x: x * 2 if x.shape[0] < 10 or x.shape[0] != 99 else -x,
            ["n != 99"],
            99,
        ),
        slow(lambda x: x + torch.ones(20, 8)[: x.shape[0]], ["n <= 20"], None),
        slow(lambda x: x.view(-1, 2, 8).sum(1), ["n % 2 == 0"], None),
        slow(lambda x: -x if x.shape[0] > 10**9 else x * 2, ["n <= 1000000000"], None),
    ],
)
def test_every_size_is_right_or_refused(function, limits, warned_at):
    found, notes = export(Lambda(function), X, ROWS)
    assert found == limits
    assert [note.split(" the ")[0] for note in notes] == [f"at n = {warned_at}"] * (
        warned_at is not None
    )
    with opgraft.load("m.onnx") as model:
        for size in range(1, 320):
            x = torch.randn(size, 8)
            if model.limits.allows({"x": x.shape}):
                np.testing.assert_allclose(
                    model.run({"x": x.numpy()})["output"], function(x), atol=1e-4
                )
            else:
                with pytest.raises(opgraft.ArgumentError, match=f"n is {size} "):
                    model.run({"x": x.numpy()})


@pytest.mark.stress
@pytest.mark.parametrize(
    ("function", "limit"),
    [
        (lambda x: -x if x.numel() > 1000 else x * 2, "b * t <= 1000"),
        (lambda x: -x if x.shape[0] / x.shape[1] > 2.5 else x * 2, "2 * b <= 5 * t"),
        (lambda x: -x if x.shape[0] == 1 and x.shape[1] > 99 else x * 2, "b != 1 or t <= 99"),
    ],
)
def test_a_branch_on_two_sizes(function, limit):
    limits, notes = export(Lambda(function), X, [{0: "b", 1: "t"}])
    assert limits == [limit] and len(notes) == 1


@pytest.mark.stress
def test_sizes_that_must_be_equal_may_still_broadcast():
    found = export(Pair(torch.add), (X, X), [{0: "n"}, {0: "m"}])
    assert found == (["m == n or m == 1 or n == 1"], [])


def test_a_blank_example_hides_no_branch_and_a_declared_bound_is_no_surprise():
    module = Lambda(lambda x: x * 2 if x.shape[0] > 3 else -x)
    assert export(module, X * 0, [{0: Dim("n", min=4, max=64)}]) == (["n >= 4"], [])


@pytest.mark.stress
def test_an_example_on_a_path_of_its_own_cannot_be_dynamic():
    module = Lambda(lambda x: x * 1 if x.shape[0] == 1 else x - x.mean(0))
    with pytest.raises(opgraft.OpgraftError, match=r"n \(axis 0 of 'x'\).*fixes it to 1"):
        export(module, X[:1], ROWS)


def test_check_inputs_catch_what_the_example_does_not():
    module = Lambda(lambda x: x.clamp(max=9) if torch.compiler.is_exporting() else x * 1)
    with pytest.raises(opgraft.OpgraftError, match=r"differs.*check_inputs\[1\]"):
        export(module, X, None, check_inputs=[X * 2, X * 99])


@pytest.mark.stress
def test_a_stock_decoder_takes_and_returns_its_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)
    net, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 6))
    with torch.no_grad():
        cache = net(ids[:, :5]).past_key_values
    example = {
        "input_ids": ids[:, 5:],
        "attention_mask": torch.ones_like(ids),
        "past_key_values": cache,
    }
    axes = {"input_ids": {1: "new"}, "attention_mask": {1: "total"}, "past_key_values": {2: "past"}}
    assert export(net, example, axes) == (["total == new + past"], [])
    assert cache.get_seq_length() == 5 and opgraft.verify("m.onnx").passed


@pytest.mark.stress
def test_distilgpt2_generates_as_pytorch_does_and_builds():
    pytest.importorskip("transformers")
    recipe = runpy.run_path(str(ROOT / "export/distilgpt2.py"))
    try:
        step, example, axes, checks = recipe["make"]()
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {type(error).__name__}")
    assert export(step, example, axes, check_inputs=checks) == (["total == new + past"], [])
    prompt = [464, 2068, 7586, 21831]
    expected = step.model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
    assert recipe["generate"]("m.onnx", prompt, 20) == expected[0, len(prompt) :].tolist()

    pytest.importorskip("tensorrt_rtx", reason="exported and run, but not built")
    ends = (1, 1, 0), (1, 1, 64), (4, 128, 512)
    shapes = {
        "input_ids": [(batch, new) for batch, new, _ in ends],
        "attention_mask": [(batch, new + past) for batch, new, past in ends],
        "past": [(6, 2, batch, 12, past, 64) for batch, _, past in ends],
    }
    assert opgraft.build("m.onnx", "m.engine", shapes=shapes, backend="rtx").precision == "fp32"
