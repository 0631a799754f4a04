"""Model repositories, read back with Triton's own schema."""

import csv
import json
import os
import resource
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from PIL import Image

import opgraft
from opgraft import _native, graph
from tests.helpers import cases, colour_detector, models
from tests.helpers.sessions import session

schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")


def write(cli, model, *flags, repository="models"):
    report = cli("triton", model, "-o", repository, *flags, "--json").json()
    text = Path(repository, report["name"], "config.pbtxt").read_text()
    return text_format.Parse(text, schema.ModelConfig()), report


def test_an_onnx_model_gets_its_library_and_batching(cli):
    config, report = write(cli, models.mask_target())
    assert (config.backend, config.max_batch_size) == ("onnxruntime", 8)
    assert config.HasField("dynamic_batching")
    assert [(t.name, t.data_type, t.dims) for t in config.input[:2]] == [
        ("rois", schema.TYPE_FP32, [-1, 4]),
        ("gt_masks", schema.TYPE_UINT8, [-1, -1, -1]),
    ]
    assert config.model_operations.op_library_filename == ["/models/m/libopgraft_ort.so"]
    assert (
        Path("models/m/libopgraft_ort.so").read_bytes() == Path(opgraft.ort_library()).read_bytes()
    )
    assert opgraft.load("models/m/1/model.onnx").run(cases.make_inputs())
    assert report["command"].endswith("tritonserver --model-repository=/models")


@pytest.mark.parametrize(
    "signature",
    [
        "(float[n, 2] x) => (float[2, n] y)",
        "(float[n, n] x) => (float[n, n] y)",
        "(float[2, 2] x) => (float[2, 2] y)",
    ],
)
def test_no_batching_unless_every_tensor_allows_it(cli, signature):
    config, _ = write(cli, models.save(models.parse(f"{signature} {{ y = Transpose(x) }}")))
    assert config.max_batch_size == 0 and not config.HasField("dynamic_batching")
    assert len(config.input[0].dims) == 2 and not config.HasField("model_operations")
    cli("triton", "m.onnx", "-o", "r", "--max-batch-size=4").fails("batch axis first")


def test_scalars_and_tensors_of_any_rank(cli):
    config, _ = write(cli, models.relu(rank=1))
    assert config.input[0].dims == [1] and config.input[0].HasField("reshape")
    config, report = write(cli, models.relu(rank=None))
    assert config.output[0].dims == [-1] and "served flat" in report["notes"][0]
    served = session(onnx.load("models/m/1/model.onnx"), library=True)
    assert served.get_inputs()[0].shape == [None]


def test_names_stay_text(cli):
    name, folder = 'x" }\nbackend: "python', 'a b,c:"$(d)"'
    models.save(models.rename(graph.thresholded_relu_model(rank=2), "x", name), "my model;.onnx")
    config, report = write(cli, "my model;.onnx", repository=folder)
    assert (config.name, config.input[0].name, config.backend) == ("my_model_", name, "onnxruntime")
    words = shlex.split(report["command"])
    (mount,) = csv.reader([words[words.index("--mount") + 1]])
    assert mount[1] == f"source={Path(folder).resolve()}"
    cli("triton", "my model;.onnx", "-o", "r", "--name", "../up").fails("may hold only")


def test_external_data_and_other_versions_are_kept(cli):
    onnx.save(models.linear(), "m.onnx", save_as_external_data=True, location="w.bin")
    for version in (1, 2):
        write(cli, "m.onnx", "--model-version", version)
    assert all(opgraft.verify(f"models/m/{version}/model.onnx").passed for version in (1, 2))


def test_an_engine_gets_its_plugins_and_profiles(cli, machine):
    if not (version := _native.TENSORRT_HEADERS_VERSION.partition(",")[0]):
        pytest.skip("the plugins for TensorRT were not built")
    machine.restart(version)
    library = Path(opgraft.tensorrt_library(int(version.partition(".")[0]), autoload=True))
    ranges = [((1, 8), (2, 8), (4, 8)), ((5, 8), (6, 8), (16, 8)), ((64, 8),) * 3]
    opgraft.build(models.relu(), "m.engine", shapes=[{"x": shapes} for shapes in ranges])
    config, report = write(cli, "m.engine")
    assert (config.backend, config.max_batch_size) == ("tensorrt", 16)
    assert config.instance_group[0].profile == ["0", "1", "2"]
    assert report["command"].endswith(f"tensorrt,plugins=/models/m/{library.name}")
    assert Path("models/m/1/model.plan").read_bytes() == Path("m.engine").read_bytes()
    Path("m.engine.json").unlink()
    cli("triton", "m.engine", "-o", "models").fails("has no manifest")


def test_an_rtx_engine_comes_with_a_warning(cli):
    pytest.importorskip("tensorrt_rtx")
    opgraft.build(models.relu(), "m.engine", shapes=models.RELU_SHAPES, backend="rtx")
    assert "cannot load" in write(cli, "m.engine")[1]["notes"][0]


def test_an_engine_with_a_scalar_is_refused(cli, machine):
    text = "(float[n, 2] x) => (float loss) { loss = ReduceSum<keepdims = 0>(x) }"
    opgraft.build(models.save(models.parse(text)), "m.engine", shapes={"x": ((1, 2),) * 3})
    cli("triton", "m.engine", "-o", "models").fails("scalar 'loss'", "serve the ONNX model")
    assert not Path("models").exists()
    config, _ = write(cli, "m.onnx")
    assert config.output[0].dims == [1] and not config.output[0].HasField("reshape")


def test_an_engine_is_batched_only_if_its_source_can_be_run(cli):
    pytest.importorskip("tensorrt_rtx")
    opgraft.build(models.relu(), "m.engine", shapes=models.RELU_SHAPES, backend="rtx")
    assert write(cli, "m.engine")[0].max_batch_size == 4
    Path("m.onnx").unlink()
    config, report = write(cli, "m.engine")
    assert config.max_batch_size == 0 and "cannot find the ONNX" in report["why_no_batching"]


@pytest.mark.parametrize(
    ("signature", "body", "message"),
    [
        ("(float[2] x) => (seq(float) y)", "y = SequenceConstruct(x)", "not a tensor"),
        ("(float[] x) => (float[] y)", "y = Neg(x)", "known rank"),
        ("(float[n, 0] x) => (float[n, 0] y)", "y = Neg(x)", "always empty"),
    ],
)
def test_what_triton_cannot_serve_is_refused(cli, signature, body, message):
    models.save(models.parse(f"{signature} {{ {body} }}"))
    cli("triton", "m.onnx", "-o", "models").fails(message)
    assert not Path("models").exists()


def test_a_model_that_cannot_run_here_is_written_as_declared(cli):
    text = "(float[n, 2] x) => (float[n, k] y) { y = acme.Magic(x) }"
    config, report = write(cli, models.save(models.parse(text)))
    assert config.output[0].dims == [-1, -1] and "unchecked" in report["notes"][0]
    assert "no run could show" in report["why_no_batching"]


def test_more_data_files_than_descriptors(cli):
    steps = "\n".join(f"v{i + 1} = Add(v{i}, w{i})" for i in range(300))
    weights = {f"w{i}": np.full(300, i, np.float32) for i in range(300)}
    model = models.parse(f"(float[n, 300] v0) => (float[n, 300] v300) {{ {steps} }}", **weights)
    onnx.save(model, "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))  # noqa: PTH208
    try:
        write(cli, "m.onnx")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    served = opgraft.load("models/m/1/model.onnx").run({"v0": np.zeros((1, 300), np.float32)})
    assert (served["v300"] == sum(range(300))).all()


MIXING = {
    "attention": ("k = Transpose(x) s = MatMul(x, k) y = MatMul(s, x)", "change another row"),
    "causal": ("y = CumSum(x, zero)", "change another row"),
    "faint": (
        "m = ReduceMax(x) s = Mul(m, tiny) y = Add(x, s)",
        "change another row",
    ),
    "size": ("s = Size(x) f = Cast<to = 1>(s) y = Div(x, f)", "batch's size or its place"),
    "position": (
        "o = IsNaN(x) p = Not(o) f = Cast<to = 1>(p) c = CumSum(f, zero) y = Add(x, c)",
        "batch's size or its place",
    ),
    "random": ("r = RandomUniformLike(x) y = Add(x, r)", "varies from run to run"),
    "constant": ("y = Sub(x, x)", "shows nothing"),
}


@pytest.mark.parametrize("kind", MIXING)
def test_batching_stays_off_unless_rows_prove_independent(cli, kind):
    body, reason = MIXING[kind]
    text = f"(float[n, 4] x) => (float[n, 4] y) {{ {body} }}"
    models.save(models.parse(text, zero=np.int64(0), tiny=np.float32(1e-6)))
    config, report = write(cli, "m.onnx")
    assert config.max_batch_size == 0 and not config.HasField("dynamic_batching")
    assert report["notes"] == [] and reason in cli("triton", "m.onnx", "-o", "models").out
    config, report = write(cli, "m.onnx", "--max-batch-size", 4)
    assert config.max_batch_size == 4 and "may change another's answer" in report["notes"][0]


def test_size_limits_bound_the_batch_and_are_passed_on(cli):
    model = models.linear()
    limits = {"version": 1, "sizes": {"batch": [["x", 0]]}, "rules": [["<=", "batch", 3]]}
    model.metadata_props.add(key="opgraft.size_limits", value=json.dumps(limits))
    config, report = write(cli, models.save(model))
    assert config.max_batch_size == 3 and "batch <= 3" in report["notes"][-1]
    cli("triton", "m.onnx", "-o", "models", "--max-batch-size=4").fails("a batch of 4")


def test_a_detector_is_batched_once_it_has_found_something(cli):
    config, report = write(cli, colour_detector.save(keypoints=True, masks=None))
    assert (config.max_batch_size, report["notes"]) == (8, [])
    assert (config.input[0].data_type, config.input[0].dims) == (schema.TYPE_UINT8, [-1, -1, 3])
    assert {t.name: t.dims for t in config.output}["keypoints"] == [3, 2, 3]
    Image.new("RGB", (60, 40)).save("black.png")
    config, report = write(cli, "m.onnx", "-i", "black.png")
    assert config.max_batch_size == 0 and "finds nothing" in report["why_no_batching"]
    cli("triton", models.relu(), "-o", "r", "-i", "black.png").fails("only for a detector")


def test_a_detector_that_mixes_its_images_is_not_batched(cli):
    model = onnx.load(colour_detector.save())
    nodes = list(model.graph.node)
    place = next(number for number, node in enumerate(nodes) if node.output == ["x"])
    nodes[place].output[0] = "own"
    model.graph.node.insert(place + 1, onnx.helper.make_node("CumSum", ["own", "zero"], ["x"]))
    config, report = write(cli, models.save(model))
    assert config.max_batch_size == 0 and "depends on the batch" in report["why_no_batching"]


def test_a_quantised_model_is_taken(cli):
    text = """(float[n, 4] x) => (float[n, 4] y) {
        q = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(q, scale, zero)
    }"""
    models.save(models.parse(text, scale=np.float32(0.1), zero=np.int8(0)))
    assert write(cli, "m.onnx")[0].max_batch_size == 8


def test_a_cpu_server_gets_the_graph_that_is_fastest_there(cli, workdir):
    text = "(float[n, 128, 32, 32] x) => (float[n, 128, 32, 32] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }"  # noqa: E501
    weight = np.random.default_rng(0).normal(0, 0.03, (128, 128, 3, 3)).astype(np.float32)
    path = models.save(models.parse(text, w=weight))
    opgraft.convert(path, "cpu.onnx", target="cpu")
    served = Path("models/m/1/model.onnx")

    config, report = write(cli, path, "--target", "cpu")
    assert onnx.load(served).graph == onnx.load("cpu.onnx").graph != onnx.load(path).graph
    assert [group.kind for group in config.instance_group] == [schema.ModelInstanceGroup.KIND_CPU]
    assert config.max_batch_size == 8 and config.model_operations.op_library_filename
    assert "--gpus" not in report["command"] and not report["notes"]
    assert workdir.name.encode() not in served.read_bytes()

    write(cli, path, "--model-version", 2)  # the configuration now says that it is for a CPU
    assert Path("models/m/2/model.onnx").read_bytes() == served.read_bytes()
    config, report = write(cli, path, "--name", "plain")
    assert Path("models/plain/1/model.onnx").read_bytes() == Path(path).read_bytes()
    assert "--gpus all" in report["command"] and not config.instance_group


def test_an_engine_is_not_served_on_a_cpu(cli, machine):
    opgraft.build(models.relu(), "m.engine", shapes=models.RELU_SHAPES)
    cli("triton", "m.engine", "-o", "models", "--target", "cpu").fails("only on a GPU")
    assert not Path("models").exists()
