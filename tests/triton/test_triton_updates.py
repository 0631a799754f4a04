"""Writing into a repository that already holds something."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

from opgraft.triton.repository import write_repository
from tests.helpers import models

schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")

CONFIG = Path("r/m/config.pbtxt")
BY_HAND = """\
# Tuned for the shop { do not touch
platform: 'onnxruntime_onnx'
max_batch_size: 32  # measured
input [ { name: "x", data_type: TYPE_FP32, dims: [ 4 ] } ]
output [
  { name: "y" data_type: TYPE_FP32 dims: 4 label_filename: "a}#.txt" }
]
dynamic_batching { preferred_batch_size: [4, 16] };
instance_group [{ count: 4 }]  # one a core
field_of_a_newer_server: true"""


def model(body="y = Neg(x)", signature="(float[n, 4] x) => (float[n, 4] y)", path="m.onnx"):
    return models.save(models.parse(f"{signature} {{ {body} }}", zero=np.int64(0)), path)


def config():
    return text_format.Parse(CONFIG.read_text(), schema.ModelConfig(), allow_unknown_field=True)


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path("r").rglob("*")}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_configuration_that_fits_stays_byte_for_byte(version, newline):
    write_repository(model(), "r")
    CONFIG.write_bytes(edited := BY_HAND.replace("\n", newline).encode() + b" # caf\xe9")
    CONFIG.chmod(0o444)
    result = write_repository(model("y = Abs(x)"), "r", version=version)
    assert CONFIG.read_bytes() == edited and (result.max_batch_size, result.notes) == (32, [])
    assert onnx.load(f"r/m/{version}/model.onnx").graph.node[0].op_type == "Abs"


def test_only_the_fields_that_must_change_do():
    write_repository(model(), "r")
    CONFIG.write_text(BY_HAND)
    write_repository(model("y = opgraft.ThresholdedReluEx(x)"), "r", version=2, max_batch_size=8)
    assert config().model_operations.op_library_filename == ["/models/m/libopgraft_ort.so"]
    assert config().dynamic_batching.preferred_batch_size == [4]
    lost = [line for line in BY_HAND.splitlines() if line not in CONFIG.read_text().splitlines()]
    assert [line.split()[0] for line in lost] == ["max_batch_size:", "dynamic_batching"]
    assert "max_batch_size: 8  # measured" in CONFIG.read_text()

    write_repository("m.onnx", "r", version=3, max_batch_size=0)
    assert config().output[0].dims == [-1, 4] and config().output[0].label_filename == "a}#.txt"
    assert not config().HasField("dynamic_batching") and config().instance_group[0].count == 4


@pytest.mark.parametrize(
    ("signature", "body", "difference"),
    [
        ("(float[n, 4] a) => (float[n, 4] y)", "y = Neg(a)", "input 'x': absent here"),
        ("(float[n, 5] x) => (float[n, 5] y)", "y = Neg(x)", "(?, 5) here, float32 (?, 4) there"),
        ("(double[n, 4] x) => (double[n, 4] y)", "y = Neg(x)", "float64"),
        ("(float[n, 4] x) => (float[n, 4] y, float[n, 4] z)", "y = Neg(x) z = Abs(x)", "'z'"),
        ("(float[n, 4] x) => (float[n, 4] y)", "y = CumSum(x, zero)", "--max-batch-size 0"),
    ],
)
def test_a_version_that_does_not_fit_is_refused(cli, signature, body, difference):
    write_repository(model(), "r")
    before = contents()
    cli("triton", model(body, signature), "-o", "r", "--model-version=2").fails(difference)
    assert contents() == before


def test_a_version_that_cannot_be_read_is_known_by_the_configuration(cli):
    write_repository(model(), "r")
    Path("r/m/1/model.onnx").write_text("written by a newer ONNX")
    other = model(signature="(float[n, 5] x) => (float[n, 5] y)", path="other.onnx")
    cli("triton", other, "-o", "r", "--name=m", "--model-version=2").fails("does not fit", "'x'")
    assert write_repository("m.onnx", "r", version=2).max_batch_size == 8


def test_the_only_version_may_change_its_tensors():
    write_repository(model(), "r")
    CONFIG.write_text(CONFIG.read_text() + "instance_group { count: 4 }\n")
    result = write_repository(model("b = Neg(a)", "(float[n] a) => (float[n] b)"), "r")
    assert [t.name for t in (*config().input, *config().output)] == ["a", "b"]
    assert config().instance_group[0].count == 4 and "check the clients" in result.notes[0]


def test_a_scalar_as_the_first_release_wrote_it_is_mended():
    CONFIG.parent.mkdir(parents=True)
    CONFIG.write_text(
        'name: "m"\ninput { name: "x" data_type: TYPE_FP32 dims: [1] reshape { } }\n'
        'output { name: "y" data_type: TYPE_FP32 dims: [1] reshape { } }\nbackend: "onnxruntime"\n'
    )
    write_repository(model(signature="(float x) => (float y)"), "r")
    assert "reshape" not in CONFIG.read_text() and config().input[0].dims == [1]


@pytest.mark.parametrize("damaged", [b"input {", BY_HAND.encode("utf-16"), b"a {" * 5000])
def test_a_damaged_configuration_is_left_for_its_owner(cli, damaged):
    write_repository(model(), "r")
    CONFIG.write_bytes(damaged)
    before = contents()
    cli("triton", "m.onnx", "-o", "r", "--model-version=2").fails("cannot read", "config.pbtxt")
    assert contents() == before


@pytest.mark.parametrize(
    "stems",
    [("检测", "分割"), ("a b", "a_b", "a;b"), ("v1_检测", "v1_分割"), ("model", "-", "-model")],
)
def test_files_of_different_names_stay_different_models(stems):
    names = [write_repository(model(path=f"{stem}.onnx"), "r").name for stem in stems]
    assert sorted(names) == sorted(path.name for path in Path("r").iterdir())
    assert [write_repository(f"{stem}.onnx", "r", version=2).name for stem in stems] == names


def test_a_served_model_may_be_the_input(cli):
    write_repository(model(), "r")
    before = contents()
    write_repository("r/m/1/model.onnx", "r", name="m")
    assert contents() == before
    models.relu("r/m/1/model.onnx", rank=None)  # which would be served with a rank
    cli("triton", "r/m/1/model.onnx", "-o", "r", "--name=m").fails("would replace an input")


def test_a_replaced_version_loses_its_old_weights():
    for size in (32, 64, 128):
        onnx.save(
            models.linear(size), "m.onnx", save_as_external_data=True, location=f"{size}.data"
        )
        write_repository("m.onnx", "r")
        write_repository("m.onnx", "r")
        assert [p.name for p in Path("r/m/1").glob("*.data")] == [f"{size}.data"]


def test_two_commands_at_once_leave_a_model_with_its_own_configuration():
    gate = threading.Barrier(2)

    def write(width):
        gate.wait()
        write_repository(f"{width}.onnx", "r", name="m")

    for width in (4, 5):
        model(signature=f"(float[2, {width}] x) => (float[2, {width}] y)", path=f"{width}.onnx")
    with ThreadPoolExecutor(2) as pool:
        for _ in range(30):
            list(pool.map(write, (4, 5)))
            served = Path("r/m/1/model.onnx").read_bytes()
            assert served == Path(f"{config().input[0].dims[1]}.onnx").read_bytes()
