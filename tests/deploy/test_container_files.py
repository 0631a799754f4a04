"""The container files agree with each other and with the command line. None needs an engine."""

import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import opgraft
from doubles.machine import plugin_library
from opgraft.deploy import triton
from opgraft.deploy.pins import read_pins
from opgraft.runtime.ort_session import PROVIDER_TENSORRT_MAJOR
from support import models
from support.processes import ROOT, run

DOCKER = ROOT / "docker"
PINS = read_pins(DOCKER / "pins.env")
LOCK = dict(re.findall(r"^(\S+)==(\S+)", (DOCKER / "requirements.lock").read_text(), re.M))
SERVICES = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]


def test_the_lock_follows_the_pins_and_the_project():
    assert LOCK["onnxruntime"] == LOCK["onnxruntime-gpu"] == PINS["ONNXRUNTIME_VERSION"]
    assert LOCK["tensorrt-rtx-cu13"] == PINS["TENSORRT_RTX_VERSION"]
    assert f"TORCH_VERSION={LOCK['torch']}\n" in (DOCKER / "pins.env").read_text()
    assert PINS["TENSORRT_VERSION"].startswith(f"{PROVIDER_TENSORRT_MAJOR}.")
    assert not [name for name in LOCK if name.endswith("-cu12")]
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    groups = [
        settings["project"]["dependencies"],
        *settings["project"]["optional-dependencies"].values(),
        settings["dependency-groups"]["build"],
    ]
    for wanted in (Requirement(line) for group in groups for line in group):
        assert LOCK[canonicalize_name(wanted.name)] in wanted.specifier, "run `make lock`"


def test_the_gpu_target_is_the_cpu_target_and_a_few_steps_more():
    """So `make image-test` speaks for all of it but these."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    cpu, gpu = re.split(r"\n(?=FROM \S+ AS .pu-dependencies)", text)[1:]
    assert gpu.rstrip().split("FROM ")[-1].split("\n")[0].endswith("AS gpu")
    own = [
        line.removeprefix("RUN ").replace("bash /opt/setup/steps.sh ", "")
        for line in gpu.splitlines()
        if not line.startswith(("FROM", "LABEL")) and line.replace("=gpu-", "=cpu-") not in cpu
    ]
    assert own == [
        "tensorrt libnvinfer-headers-dev",
        "python_packages gpu",
        "OPGRAFT_CUDA=ON OPGRAFT_TENSORRT=ON compile",
        "tensorrt_runtime",
        "link_cuda_libraries",
        "check ONNXRUNTIME_VERSION TENSORRT_VERSION",
    ]


def command_of(service):
    def defaults(text):
        return re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", text)

    command = SERVICES[service]["command"]
    return shlex.split(defaults(command)) if isinstance(command, str) else map(defaults, command)


def test_the_compose_jobs_run_in_order_and_the_servers_match_them(cli, machine, monkeypatch):
    monkeypatch.setattr(
        triton,
        "tensorrt_library",
        lambda major, autoload: plugin_library(f"opgraft_trt{major}_autoload"),
    )
    pytest.importorskip("torch")
    pytest.importorskip("tritonclient")
    Path("export").symlink_to(ROOT / "export")
    example = runpy.run_path("export/mask_branch.py")["small"]()[1]
    np.savez("inputs.npz", **{name: tensor.numpy() for name, tensor in example.items()})
    for service in ("export", "build", "verify", "run", "repository"):
        result = cli(*command_of(service))
        assert result.code == 0, result
    assert np.load("out/outputs.npz")["loss"] > 0

    printed = shlex.split(result.out.splitlines()[-1])
    image, *arguments = printed[printed.index(triton.IMAGE) :]
    deployment, _ = yaml.safe_load_all((DOCKER / "triton/kubernetes.yaml").read_text())
    (pod,) = deployment["spec"]["template"]["spec"]["containers"]
    assert (pod["image"], pod["args"]) == (image, arguments)
    assert (SERVICES["triton"]["image"], SERVICES["triton"]["command"]) == (image, arguments)


@pytest.fixture
def server(workdir):
    """Triton's real gRPC schema, in front of one ONNX model."""
    grpc = pytest.importorskip("grpc")
    from tritonclient.grpc import service_pb2, service_pb2_grpc

    model = opgraft.load(models.relu())
    x, y = ({"name": name, "datatype": "FP32", "shape": [-1, -1]} for name in "xy")

    class Service(service_pb2_grpc.GRPCInferenceServiceServicer):
        def ModelMetadata(self, request, context):
            if request.name != "m":
                context.abort(grpc.StatusCode.NOT_FOUND, "unknown model")
            return service_pb2.ModelMetadataResponse(inputs=[x], outputs=[y])

        def ModelInfer(self, request, context):
            given = np.frombuffer(request.raw_input_contents[0], np.float32)
            result = model.run({"x": given.reshape(request.inputs[0].shape)})["y"]
            return service_pb2.ModelInferResponse(
                outputs=[y | {"shape": result.shape}], raw_output_contents=[result.tobytes()]
            )

    double = grpc.server(ThreadPoolExecutor(1))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Service(), double)
    port = double.add_insecure_port("127.0.0.1:0")
    double.start()
    yield f"--url=127.0.0.1:{port}"
    double.stop(None).wait()


def test_the_client_example(server):
    def send(model="m", **arrays):
        np.savez("in.npz", **arrays)
        client = sys.executable, DOCKER / "triton/client.py"
        return run(*client, model, "in.npz", "-o", "out.npz", server, check=False)

    assert "converted x from float64 to float32" in send(x=[[0.5, 2.0]]).out
    assert np.load("out.npz")["y"].tolist() == [[0, 2]]
    send().fails("missing input 'x'")
    send(z=[[1.0]]).fails("no input 'z'")
    send("other", x=[[1.0]]).fails("unknown model", "the model's name")


def test_make_image_says_what_to_install(tmp_path):
    command = [sys.executable, DOCKER / "images.py", "build"]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1 and "apt-get install buildah" in done.stderr
