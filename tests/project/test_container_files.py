"""The container files agree with each other and with the command line. None needs an engine."""

import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from opgraft.doctor.report import read_pins
from opgraft.runtime.ort.session import PROVIDER_TENSORRT_MAJOR
from opgraft.triton import repository
from tests.helpers.processes import ROOT
from tools import local_triton

DOCKER = ROOT / "docker"
PINS = read_pins(DOCKER / "pins.env")
LOCK = dict(re.findall(r"^(\S+)==(\S+)", (DOCKER / "requirements.lock").read_text(), re.M))
SERVICES = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
DEPLOYMENT, _ = yaml.safe_load_all((DOCKER / "triton/kubernetes.yaml").read_text())
(POD,) = DEPLOYMENT["spec"]["template"]["spec"]["containers"]


def test_the_lock_follows_the_pins_and_the_project():
    assert LOCK["onnxruntime"] == LOCK["onnxruntime-gpu"] == PINS["ONNXRUNTIME_VERSION"]
    assert LOCK["tensorrt-rtx-cu13"] == PINS["TENSORRT_RTX_VERSION"]
    for name in ("torch", "torchvision"):
        assert f"{name.upper()}_VERSION={LOCK[name]}\n" in (DOCKER / "pins.env").read_text()
    assert PINS["TENSORRT_VERSION"].startswith(f"{PROVIDER_TENSORRT_MAJOR}.")
    assert not [name for name in LOCK if name.endswith("-cu12")]
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    del settings["project"]["optional-dependencies"]["tensorrt"]  # the image has it from apt
    groups = [
        settings["project"]["dependencies"],
        *settings["project"]["optional-dependencies"].values(),
        settings["dependency-groups"]["build"],
    ]
    for wanted in (Requirement(line) for group in groups for line in group):
        if wanted.name != "opgraft":  # an extra that includes another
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
        "python_packages gpu pycuda",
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


@pytest.mark.stress
def test_the_compose_jobs_run_in_order_and_the_servers_match_them(cli, request):
    pytest.importorskip("torch")
    pytest.importorskip("tritonclient")
    request.getfixturevalue("machine")  # after torch, which must import the real CUDA bindings
    Path("export").symlink_to(ROOT / "export")
    example = runpy.run_path("export/mask_branch.py")["small"]()[1]
    np.savez("inputs.npz", **{name: tensor.numpy() for name, tensor in example.items()})
    for service in ("export", "build", "verify", "run", "repository"):
        result = cli(*command_of(service))
        assert result.code == 0, result
    assert np.load("out/outputs.npz")["loss"] > 0

    printed = shlex.split(result.out.splitlines()[-1])
    image, *arguments = printed[printed.index(repository.IMAGE) :]
    assert (POD["image"], POD["args"]) == (image, arguments)
    assert (SERVICES["triton"]["image"], SERVICES["triton"]["command"]) == (image, arguments)
    if reason := local_triton.why_unavailable():
        pytest.skip(f"the jobs ran, but no Triton has checked their repository: {reason}")
    assert local_triton.validate(Path("out/models")) == {"model": ""}


def test_every_container_turns_telemetry_off():
    stages = (ROOT / "Dockerfile").read_text().split("\nFROM ")
    images = [stage for stage in stages if "ENTRYPOINT" in stage]
    assert len(images) == 2 and all("ENV ORT_DISABLE_TELEMETRY=1\n" in image for image in images)
    for service in SERVICES.values():
        assert service["environment"]["ORT_DISABLE_TELEMETRY"] == "${ORT_DISABLE_TELEMETRY:-1}"
    assert {"name": "ORT_DISABLE_TELEMETRY", "value": "1"} in POD["env"]


def test_make_image_says_what_to_install(tmp_path):
    command = [sys.executable, DOCKER / "images.py", "build"]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1 and "apt-get install buildah" in done.stderr
