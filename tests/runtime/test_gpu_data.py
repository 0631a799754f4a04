"""Tensors on a GPU: engines and ONNX models behave alike, on the doubles and on a card."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opgraft
from opgraft import ArgumentError, OpgraftError, OpgraftWarning
from tests.helpers import cases, models, rigs

X = np.arange(-3, 5, 0.5, dtype=np.float32).reshape(2, 8)
LARGE = np.random.default_rng(0).normal(1, 1, (520, 520)).astype(np.float32)
SHAPES = {"x": ((0, 1), (2, 8), (600, 600))}

rig, double = rigs.fixture(rigs.DOUBLES + rigs.CARDS), rigs.fixture(rigs.DOUBLES)
with_and_without_graph = pytest.mark.parametrize("cuda_graph", [False, True], ids=["", "graph"])


def relu(x):
    return np.where(x > 1, x, np.float32(0))


def load(rig, **options):
    return rig.load(models.relu(), SHAPES, **options)


@with_and_without_graph
def test_device_arrays_in_and_out(rig, cuda_graph):
    given = [X, X + 1, X[:1], X[:0], LARGE, X * 2, X - 1]
    with load(rig, cuda_graph=cuda_graph) as model:
        kept = [model.run({"x": rig.upload(x)}, device_outputs=True)["y"] for x in given]
        again = model.run({"x": kept[1]})["y"]
    for x, y in zip(given, kept, strict=True):
        cases.assert_same(y.numpy(), relu(x))
        cases.assert_same(rig.download(y), relu(x))
    cases.assert_same(again, relu(X + 1))


@with_and_without_graph
def test_host_results_stay_the_callers(rig, cuda_graph):
    given = [x + step for x in (X, LARGE) for step in range(6)]
    with load(rig, cuda_graph=cuda_graph) as model:
        kept = [model.run({"x": x})["y"][1:] for x in given]  # only a view survives
    del model
    gc.collect()
    for x, y in zip(given, kept, strict=True):
        cases.assert_same(y, relu(x)[1:])
        assert y.flags.writeable


@with_and_without_graph
@pytest.mark.parametrize("x", [X, LARGE], ids=["small", "large"])
def test_out_is_filled_and_returned(rig, cuda_graph, x):
    with load(rig, cuda_graph=cuda_graph) as model:
        earlier = model.run({"x": -x})["y"]
        for out in (np.empty_like(x), np.empty_like(x, order="F"), earlier):
            assert model.run({"x": x}, out={"y": out}, device_outputs=True)["y"] is out
            cases.assert_same(out, relu(x))
        itself = rig.upload(x)
        for out in (rig.upload(x * 0), rig.upload(x * 0, offset=4), itself):
            assert model.run({"x": itself}, out={"y": out})["y"] is out
            cases.assert_same(rig.download(out), relu(x))


def test_a_model_knows_its_precision(double):
    with double.load(models.relu(dtype="float16"), SHAPES) as model:
        assert model.precision == "fp16"


def test_inputs_are_staged_while_the_model_runs(rig):
    frames = [LARGE + step for step in range(8)]
    with load(rig) as model, ThreadPoolExecutor(1) as pool:
        for x, staged in zip(frames, pool.map(model.stage, frames), strict=True):
            cases.assert_same(model.run({"x": staged})["y"], relu(x))
        cases.assert_same(model.stage(X.T).numpy(), X.T)
    with pytest.raises(OpgraftError, match="closed"):
        model.stage(X)
    assert opgraft.load(models.relu(), device="cpu").stage(X) is X


def test_staging_waits_for_no_other_stream_and_reuses_its_memory(double):
    card, finished = double.card, []
    with load(double) as model:
        model.stage(LARGE)
        before = card.counts["alloc"], card.counts["pinned"]
        card.enqueue(card.new_stream(), lambda: finished.append("a run"))
        cases.assert_same(double.download(model.stage(LARGE + 1)), LARGE + 1)
        assert not finished and (card.counts["alloc"], card.counts["pinned"]) == before


def test_a_view_downloads_only_its_rows_and_keeps_their_memory(rig):
    with load(rig) as model:
        y = model.run({"x": X}, device_outputs=True)["y"]
        indices = [1, -1, np.s_[1:], np.s_[1, 2:5], np.s_[0, :0], np.s_[1, 3], np.s_[1, :99]]
        views = [y[index] for index in indices]
        for wrong in (np.s_[::2], np.s_[:, 0]):
            with pytest.raises(ArgumentError, match="must be contiguous"):
                y[wrong]
        with pytest.raises(IndexError):
            y[2]
        del y
        model.run({"x": X + 9}, device_outputs=True)
    for index, view in zip(indices, views, strict=True):
        cases.assert_same(view.numpy(), np.asarray(relu(X)[index]))


def test_a_wrong_out_is_refused_and_left_alone(rig):
    small, frozen = rig.upload(X[:1]), np.broadcast_to(np.float32(0), X.shape)
    with load(rig) as model:
        for out, message in [
            ({"y": small}, r"out\['y'\] must have shape \(2, 8\), got \(1, 8\)"),
            ({"y": rig.upload(X.astype(np.int32))}, r"out\['y'\] must be float32, got int32"),
            ({"y": X[:1].copy()}, r"out\['y'\] must be a writable float32 array of shape \(2, 8\)"),
            ({"y": frozen}, "read-only"),
            ({"y": [1]}, "got list"),
            ({"yy": X}, "no output 'yy'; did you mean 'y'"),
            (X, "out must be a dict"),
        ]:
            with pytest.raises(ArgumentError, match=message):
                model.run({"x": X}, out=out)
        with pytest.raises(ArgumentError, match="stream must be a torch, CuPy or pycuda stream"):
            model.run({"x": X}, stream="main")
        cases.assert_same(model.run({"x": X})["y"], relu(X))
    cases.assert_same(rig.download(small), X[:1])


@with_and_without_graph
def test_mask_target_with_inputs_on_both_sides(rig, cuda_graph):
    if cuda_graph and rig.backend == "rtx":
        pytest.skip("the standard form has a loop")
    with rig.load(models.mask_target(), models.MASK_SHAPES, cuda_graph=cuda_graph) as model:
        for seed, rois in enumerate([5, 5, 9, 0, 5, 9]):
            inputs = cases.make_inputs(seed, rois=rois)
            mixed = inputs | {"gt_masks": rig.upload(inputs["gt_masks"], offset=seed % 2)}
            outputs = model.run(mixed)
            pair = outputs["mask_targets"], outputs["mask_weights"]
            cases.assert_matches_reference(pair, inputs, num_classes=3, mask_size=4)


@with_and_without_graph
def test_eight_threads(rig, cuda_graph):
    def work(seed):
        x = np.random.default_rng(seed).normal(1, 1, (1 + seed % 3, 8)).astype(np.float32)
        model = both[seed % 2]
        y = model.run({"x": x}, device_outputs=True)["y"]
        cases.assert_same(model.run({"x": y})["y"], relu(x))

    both = [load(rig, cuda_graph=cuda_graph) for _ in range(2)]
    for _ in range(2):  # the second time, the threads that captured are gone
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(100)))


def test_a_size_that_depends_on_the_data_cannot_be_captured(rig):
    path = models.save(models.parse("(float[a, b] x) => (int64[2, n] y) { y = NonZero(x) }"))
    with pytest.raises(OpgraftError, match="cannot be captured.*depends on the data; leave out"):
        rig.load(path, SHAPES, cuda_graph=True).run({"x": X})


def test_bench_replays_a_graph(rig, cli):
    np.savez("in.npz", x=X)
    path = rig.prepare(models.relu(), SHAPES)
    report = cli("bench", path, "-i", "in.npz", "--runs", 5, "--cuda-graph", "--json").json()
    assert report["results"][0]["compute_ms"] > 0 and report["results"][0]["copies_ms"] > 0
    assert not rig.card or rig.card.counts["replays"] > 5


def test_a_loop_allocates_and_pins_nothing(double):
    counts = double.card.counts
    with load(double) as model:
        for turn in range(6):
            held = model.run({"x": LARGE}), model.run({"x": X}, device_outputs=True)
            if turn == 1:
                before = counts["alloc"], counts["pinned"]
        assert (counts["alloc"], counts["pinned"]) == before
        # A large result is the memory that the card wrote, with no copy on the host.
        assert double.card.is_pinned(held[0]["y"].ctypes.data, LARGE.nbytes)
        hoard = [model.run({"x": LARGE}) for _ in range(10)]
        assert len(double.card.pinned) <= 5 < len(hoard)
    del held
    assert not double.card.pinned and not double.card.blocks


def test_device_arrays_are_read_and_written_in_place(double):
    with load(double) as model:
        model.run({"x": double.upload(X)}, out={"y": double.upload(X)})
    assert not any(double.card.counts[kind] for kind in ("to device", "to host", "on device"))


@pytest.mark.parametrize("named_by", ["interface", "dlpack", "argument", None])
def test_a_run_waits_for_the_producer_and_if_it_can_for_no_other_stream(double, named_by):
    card, finished = double.card, []
    producer, other = card.new_stream(), card.new_stream()
    naming = {"interface": {"stream": producer}, "dlpack": {"dlpack_stream": producer}}
    x = double.upload(X * 0, **naming.get(named_by, {}))
    with load(double) as model:
        card.enqueue(producer, lambda: np.copyto(double.download(x), X))
        card.enqueue(other, lambda: finished.append(other))
        y = model.run({"x": x}, stream=producer if named_by == "argument" else None)["y"]
    cases.assert_same(y, relu(X))
    assert bool(finished) == (named_by is None)


def test_a_dropped_result_is_not_overwritten_while_its_reader_is_queued(double):
    card, seen = double.card, []
    with load(double) as model:
        memory = double.download(model.run({"x": X}, device_outputs=True)["y"])
        card.enqueue(card.new_stream(), lambda: seen.append(memory.copy()))
        model.run({"x": X + 5}, device_outputs=True)
    cases.assert_same(seen[0], relu(X))


def test_memory_of_another_gpu_is_refused(double):
    x = double.upload(X, data=(1 << 20, False))
    with load(double) as model, pytest.raises(ArgumentError, match="'x' is not on GPU 0"):
        model.run({"x": x})


def test_a_shape_is_captured_once(double):
    with load(double, cuda_graph=True) as model:
        for x, captures, replays in [(X, 1, 0), (X + 1, 1, 1), (X[:1], 2, 1), (X[1:], 2, 2)]:
            cases.assert_same(model.run({"x": double.upload(x)})["y"], relu(x))
            counts = double.card.counts
            assert (counts["captures"], counts["replays"]) == (captures, replays)


onnx_rig = rigs.fixture([rig for rig in rigs.DOUBLES + rigs.CARDS if "ort" in rig.id])


def test_onnx_runtime_keeps_a_bounded_number_of_graphs(onnx_rig):
    with load(onnx_rig, cuda_graph=True) as model:
        for rows in range(64, 0, -1):
            model.run({"x": LARGE[:rows, :8]})
        with pytest.warns(OpgraftWarning, match="captured 64 times"):
            cases.assert_same(model.run({"x": X[:, :5]})["y"], relu(X[:, :5]))
        cases.assert_same(model.run({"x": X + 1})["y"], relu(X + 1))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(float[n] x) => (float[n] y) { y = RandomUniformLike(x) }", "same numbers"),
        ("(string[n] x) => (string[n] y) { y = Identity(x) }", "'x' is of type string"),
        (
            "(float[n] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }",
            "the host reads input 'shape'",
        ),
    ],
)
def test_an_onnx_model_that_a_replay_would_get_wrong(onnx_rig, text, reason):
    with pytest.raises(OpgraftError, match=f"cannot be captured.*{reason}"):
        onnx_rig.load(models.parse(text), cuda_graph=True)


def test_text_and_shapes_still_run_on_cuda(onnx_rig):
    model = onnx_rig.load(models.parse("(string[n] x) => (string[n] y) { y = Identity(x) }"))
    assert model.run({"x": ["é"]})["y"].tolist() == ["é"]
    text = """(float[n] x, int64[2] shape) => (float[a, b] y, int64[2] s) {
        y = Reshape(x, shape)
        s = Shape(y)
    }"""
    model = onnx_rig.load(models.parse(text))
    for shape in ([2, 8], [4, 4], [16, 1]):
        outputs = model.run({"x": X.ravel(), "shape": shape})
        cases.assert_same(outputs["y"], X.reshape(shape))
        assert outputs["s"].tolist() == shape


def test_the_cpu_takes_out_and_refuses_the_rest(workdir):
    with opgraft.load(models.relu(), device="cpu") as model:
        out = np.empty_like(X)
        assert model.run({"x": X}, out={"y": out})["y"] is out
        cases.assert_same(out, relu(X))
        with pytest.raises(ArgumentError, match="shape"):
            model.run({"x": X[:1]}, out={"y": out})
        with pytest.raises(ArgumentError, match="for tensors on a GPU.*runs on the CPU"):
            model.run({"x": X}, device_outputs=True)
    with pytest.raises(OpgraftError, match="cannot be captured.*runs on the CPU"):
        opgraft.load("m.onnx", device="cpu", cuda_graph=True)


@pytest.mark.parametrize(("copies", "advised"), [(0.2, False), (0.9, True)])
def test_bench_says_when_copies_take_most_of_a_run(cli, monkeypatch, copies, advised):
    model = opgraft.load(models.relu())
    timing = type(model.time({"x": X}))(1, 1 - copies, copies)
    monkeypatch.setattr(type(model), "time", lambda *_: timing)
    text = " ".join(cli("bench", models.relu(), "--runs", 3, "--seconds", 0).out.split())
    assert ("take 90% of a run; pass torch or CuPy arrays" in text) == advised
