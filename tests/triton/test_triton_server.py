"""Repositories in a real Triton. It has no ONNX Runtime backend, so its Python backend serves."""

import importlib.util
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opgraft
from tests.helpers import cases, models
from tests.helpers.processes import ROOT, run
from tools import local_triton

grpc = pytest.importorskip("tritonclient.grpc")
pytestmark = pytest.mark.skipif(bool(reason := local_triton.why_unavailable()), reason=str(reason))

ROWS = np.arange(12, dtype=np.float32).reshape(3, 4) / 7
GRAPHS = {
    "scalars": (
        """(float[n, 4] x, float gain) => (float total, float[n, 4] y) {
            y = Mul(x, gain)
            total = ReduceSum<keepdims = 0>(y)
        }""",
        {"x": ROWS, "gain": np.float32(3)},
    ),
    "lengths": (
        """(float[n, t] x, int64[n] lengths) => (float[n, t] y, int64[n] doubled) {
            y = Neg(x)
            doubled = Add(lengths, lengths)
        }""",
        {"x": ROWS, "lengths": np.array([4, 2, 3])},
    ),
    "vague": ("(float[n, 4] x) => (float[a, b] y) { y = Concat<axis = 1>(x, x) }", {"x": ROWS}),
    "rankless": ("(float[n, 4] x) => (float[] y) { y = Tanh(x) }", {"x": ROWS}),
    "attention": (
        """(float[time, 4] x) => (float[time, 4] y) {
            k = Transpose(x)
            s = MatMul(x, k)
            a = Softmax(s)
            y = MatMul(a, x)
        }""",
        {"x": ROWS},
    ),
}
# One has a loss for the whole batch, and the other a cache whose batch axis is the third.
UNBATCHED = ("mask_branch", "distilgpt2")
NEED_WEIGHTS = "mask_rcnn", "shapes"  # a small detector is served in their place
INPUTS = {name: feed for name, (_, feed) in GRAPHS.items()} | {"masks": cases.make_inputs()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    for name, (text, _) in GRAPHS.items():
        models.save(models.parse(text), folder / f"{name}.onnx")
    models.mask_target(folder / "masks.onnx")
    for name, feed in INPUTS.items():
        np.savez(folder / f"{name}.npz", **feed)
    return folder


@pytest.fixture
def write(cli):
    return lambda model, *flags: cli("triton", model, "-o", "models", *flags, "--json").json()


@pytest.fixture
def repository(folder, write):
    for name in INPUTS:
        write(folder / f"{name}.onnx")
    return Path("models")


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.syspath_prepend(ROOT / "docker/triton")
    return pytest.importorskip("client")


def assert_same_results(served, local):
    assert sorted(served) == sorted(local)
    for name in local:
        np.testing.assert_allclose(served[name], local[name], rtol=1e-6, atol=1e-6, strict=True)


def test_the_server_accepts_our_configurations_and_can_refuse_one(folder, repository, write):
    write(models.relu(rank=None), "--name=flat")
    write(models.relu("模型 1.onnx"))
    config = Path("models/lengths/config.pbtxt")
    config.write_text(config.read_text() + "instance_group { count: 2 kind: KIND_CPU } # mine\n")
    write(folder / "lengths.onnx", "--model-version=2", "--max-batch-size=0")
    if importlib.util.find_spec("tensorrt_rtx"):
        shapes = {"x": ((1, 4), (2, 4), (4, 4))}
        opgraft.build(folder / "scalars.onnx", "plan.engine", shapes=shapes, backend="rtx")
        write("plan.engine")
    write(folder / "scalars.onnx", "--name=wrong")
    config = Path("models/wrong/config.pbtxt")
    config.write_text(config.read_text().replace("dims: [1]", "dims: [1] reshape {}"))

    complaints = local_triton.validate(Path("models"))
    assert "reshape" in complaints.pop("wrong")
    assert complaints == {p.name: "" for p in Path("models").iterdir() if p.name != "wrong"}


def test_two_servers_give_the_results_of_opgraft_run(folder, repository, cli, client):
    repository = local_triton.as_python_backend(repository, Path("r"))
    config = repository / "lengths/config.pbtxt"
    # The batcher now waits until it has the rows of two callers.
    waiting = "dynamic_batching { preferred_batch_size: 6 max_queue_delay_microseconds: 60000000"
    config.write_text(config.read_text().replace("dynamic_batching {", waiting))
    only = "--model-control-mode=explicit", "--load-model=masks"
    with (
        local_triton.serving(repository) as first,
        local_triton.serving(repository, *only) as second,
    ):
        for name, feed in INPUTS.items():
            assert (
                cli("run", folder / f"{name}.onnx", "-i", folder / f"{name}.npz", "-o", name).code
                == 0
            )
            if name != "lengths":
                assert_same_results(client.infer(first.url, name, feed), np.load(name))

        def program(url, name, given, output):
            script = ROOT / "docker/triton/client.py"
            return run(sys.executable, script, name, given, "-o", output, "--url", url, check=False)

        # Each caller is a process of its own, and gets its own rows of the one batch.
        np.savez("other.npz", x=(ROWS + 1).astype(np.float64), lengths=[[1], [0], [2]])
        with ThreadPoolExecutor() as pool:
            calls = [
                pool.submit(program, first.url, "lengths", given, output)
                for given, output in ((folder / "lengths.npz", "a.npz"), ("other.npz", "b.npz"))
            ]
        assert [call.result().code for call in calls] == [0, 0], calls[0].result().err
        assert "converted x from float64 to float32" in calls[1].result().out
        assert_same_results(np.load("a.npz"), np.load("lengths"))
        assert_same_results(np.load("b.npz"), {"y": -ROWS - 1, "doubled": np.array([2, 0, 4])})
        with grpc.InferenceServerClient(first.url) as connection:
            (counts,) = connection.get_inference_statistics("lengths").model_stats
        assert (counts.inference_count, counts.execution_count) == (6, 1)

        assert_same_results(client.infer(second.url, "masks", INPUTS["masks"]), np.load("masks"))
        program(second.url, "absent", "other.npz", "c.npz").fails("the model's name")
        with pytest.raises(opgraft.OpgraftError, match="missing input 'gain'"):
            client.infer(first.url, "scalars", {"x": ROWS})
        with pytest.raises(opgraft.OpgraftError, match="no input 'z'"):
            client.infer(first.url, "vague", {"z": ROWS})


def recipes():
    """The small Jasper runs always. The others are large, or exported by the compose test."""
    yield "jasper:small"
    for path in sorted((ROOT / "export").glob("*.py")):
        if "\ndef make(" in path.read_text() and path.stem not in ("jasper", *NEED_WEIGHTS):
            yield pytest.param(f"{path.stem}:make", marks=pytest.mark.stress)


@pytest.mark.parametrize("recipe", list(recipes()))
def test_a_recipe_is_accepted_and_served(recipe, cli, client):
    pytest.importorskip("torch")
    name, function = recipe.split(":")
    try:
        made = runpy.run_path(str(ROOT / "export" / f"{name}.py"))[function]()
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {type(error).__name__}")
    if not isinstance(made, dict):
        made = dict(zip(("module", "example_inputs", "dynamic_shapes"), made, strict=False))
    opgraft.export(**made, path="m.onnx", verify=False)
    example = made["example_inputs"]
    del made
    report = cli("triton", "m.onnx", "-o", "models", "--json").json()
    assert bool(report["max_batch_size"]) == (name not in UNBATCHED), report["why_no_batching"]
    assert local_triton.validate(Path("models")) == {"m": ""}
    with opgraft.load("m.onnx", device="cpu") as model:
        if not isinstance(example, dict):
            tensors = example if isinstance(example, tuple | list) else [example]
            example = dict(zip((spec.name for spec in model.inputs), tensors, strict=True))
        feed = {name: np.asarray(tensor) for name, tensor in example.items()}
        expected = model.run(feed)
    with local_triton.serving(local_triton.as_python_backend(Path("models"), Path("r"))) as server:
        assert_same_results(client.infer(server.url, "m", feed), expected)


@pytest.mark.stress
def test_a_detector_is_accepted_and_served(cli, client):
    pytest.importorskip("torchvision")
    from tests.helpers.detectors import assert_torchvisions, photos, tiny

    opgraft.export(model := tiny(), photos(2, 60, 80), "m.onnx")
    report = cli("triton", "m.onnx", "-o", "models", "--json").json()
    assert report["max_batch_size"], report["why_no_batching"]
    assert local_triton.validate(Path("models")) == {"m": ""}
    with local_triton.serving(local_triton.as_python_backend(Path("models"), Path("r"))) as server:
        for images in (photos(1, 60, 80), photos(3, 90, 50, seed=1)):
            found = client.infer(server.url, "m", {"images": images.numpy()})
            assert assert_torchvisions({n: a.copy() for n, a in found.items()}, model, images)
