"""Large results on the CPU: the caller's own, and yet not copied."""

import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

import opgraft
from tests.helpers import models, pasting

LARGE = 300_000  # floats, which is over a megabyte


def twice_negated(outputs="float[n] y", more="", inputs="float[n] x", **weights):
    text = f"({inputs}) => ({outputs}) {{ t = Neg(x) \n y = Neg(t) \n {more} }}"
    return opgraft.load(models.parse(text, **weights), device="cpu", threads=1)


def ramp(count=LARGE, start=1):
    return np.arange(start, start + count, dtype=np.float32)


@pytest.fixture
def work(monkeypatch):
    """Lists the runs. Only a plain one copies its results."""
    done = []

    def note(owner, name, label):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (done.append(label), real(*given))[1])

    note(ort.InferenceSession, "run", "plain")
    note(ort.InferenceSession, "run_with_iobinding", "bound")
    return done


def test_a_declared_shape_is_never_copied(work, monkeypatch):
    addresses, bind = [], ort.IOBinding.bind_output
    monkeypatch.setattr(
        ort.IOBinding, "bind_output", lambda *a: (addresses.append(a[-1]), bind(*a))
    )
    with twice_negated() as model:
        for count in (LARGE, 3 * LARGE, LARGE + 1):
            y = model.run({"x": ramp(count)})["y"]
            np.testing.assert_array_equal(y, ramp(count))
            assert y.ctypes.data == addresses[-1]
    assert work == ["bound"] * 3


def test_small_results_take_the_plain_way(work):
    with twice_negated() as model:
        assert all(model.run({"x": ramp(9)})["y"].flags.owndata for _ in range(2))
    assert work == ["plain"] * 2


def test_an_undeclared_shape_is_copied_once_for_each_size(work):
    proto = models.parse(
        """(float[b, n, h, w] x, float[b, n, 4] boxes, int64[2] size) => (bool[b, n, H, W] y) {
            masks = Abs(x)
            y = opgraft.PasteMasks<output_type = 9>(masks, boxes, size)
        }"""
    )
    with opgraft.load(proto, device="cpu", threads=1) as model:
        for seed, size in enumerate([(600, 700)] * 2 + [(700, 600)] * 2):
            inputs = pasting.random_inputs((1, 3), size, seed)
            (y,) = model.run(dict(zip(("x", "boxes", "size"), inputs, strict=True))).values()
            np.testing.assert_array_equal(y, opgraft.paste_masks(*inputs, binarize=0.5))
    assert work == ["plain", "bound"] * 2


@pytest.mark.parametrize("declared", ["k", "n"])
def test_a_shape_that_depends_on_the_data_is_tried_once(work, declared):
    more = "keep = Greater(x, zero) \n kept = Compress(x, keep)"
    with twice_negated(f"float[n] y, float[{declared}] kept", more, zero=np.float32(0)) as model:
        for start in (-1, -2, -3, -3):
            x = ramp(start=start)
            results = model.run({"x": x})
            np.testing.assert_array_equal(results["y"], x)
            np.testing.assert_array_equal(results["kept"], x[x > 0])
    assert work.count("plain") == 1


def test_outputs_that_no_node_writes(work):
    outputs = f"float[n] x, float[{LARGE}] table, float[n] y, float total"
    more = "total = ReduceMax<keepdims = 0>(x)"
    with twice_negated(outputs, more, "float[n] x, float unused", table=ramp(start=7)) as model:
        for _ in range(2):
            x = ramp()
            results = model.run({"x": x, "unused": np.float32(1)})
            np.testing.assert_array_equal(results["x"], x)
            np.testing.assert_array_equal(results["table"], ramp(start=7))
            assert results["total"] == LARGE and not np.shares_memory(results["x"], x)
            results["table"][:] = 0
    assert "plain" not in work


def test_a_model_with_a_sequence_still_gives_large_results_of_their_own():
    with twice_negated("float[n] y, seq(float[n]) both", "both = SequenceConstruct(t, y)") as model:
        first, _ = (model.run({"x": ramp(start=start)}) for start in (1, 2))
    np.testing.assert_array_equal([first["y"], *first["both"]], [ramp(), -ramp(), ramp()])


def test_memory_is_used_again_only_when_no_view_of_it_is_left():
    with twice_negated() as model:
        view = model.run({"x": ramp()})["y"][:5]
        address = view.ctypes.data
        held = [model.run({"x": ramp(start=-9)})["y"]]
        assert view.tolist() == [1, 2, 3, 4, 5] and held[0].ctypes.data != address
        del view
        assert model.run({"x": ramp()})["y"].ctypes.data == address


def test_closing_frees_the_spare_memory_and_spares_the_results(monkeypatch):
    sessions, bind = weakref.WeakSet(), ort.InferenceSession.io_binding
    monkeypatch.setattr(ort.InferenceSession, "io_binding", lambda s: (sessions.add(s), bind(s))[1])
    with twice_negated() as model:
        kept, dropped = (model.run({"x": ramp()})["y"] for _ in range(2))
        pages = weakref.ref(dropped.base.base.obj)
        del dropped
        assert pages() is not None and sessions and len(pickle.dumps(model)) < 10_000
    assert pages() is None and not sessions
    kept += 1
    np.testing.assert_array_equal(kept, ramp(start=2))


def test_threads_never_share_a_result():
    with twice_negated() as model, ThreadPoolExecutor(4) as pool:

        def is_right(start):
            x = ramp(LARGE + start % 3, start)
            return np.array_equal(model.run({"x": x})["y"], x)

        assert all(pool.map(is_right, range(60)))


def test_a_failure_is_reported_and_changes_nothing(work):
    inputs = "float[n] x, int64[1] at"
    with twice_negated("float[n] y, float[1] z", "z = Gather(y, at)", inputs) as model:
        with pytest.raises(opgraft.OpgraftError, match="out of data bounds"):
            model.run({"x": ramp(), "at": [LARGE]})
        work.clear()
        assert model.run({"x": ramp(), "at": [4]})["z"] == 5
    assert work == ["bound"]
