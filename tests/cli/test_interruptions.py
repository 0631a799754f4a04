"""A kill or a full disk, during every command that writes."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import cases, models
from tests.helpers.processes import python, run

# `{}` is a or b: two jobs whose results differ and have the same names.
COMMANDS = {
    "demo": "demo --inputs masks_{}.npz -o out",
    "export": "export factory.py:{} -o out/m.onnx --no-verify",
    "convert": "convert {}.onnx -o out/m.onnx --ops standard",
    "build": "build {}.onnx -o out/m.engine --shape x=2x64 --backend rtx",
    "run": "run {}.onnx --inputs x.npy -o out/y.npz",
    "bench": "bench {}.onnx --runs 1 --seconds 0 --plot out/plot.png",
    "triton": "triton {}.onnx -o out --name m",
}
NEEDS = {"export": "torch", "build": "tensorrt_rtx", "triton": "tritonclient"}
FACTORY = """
import torch
def a(): return torch.nn.Linear(64, 64), torch.ones(1, 64)
def b(): return torch.nn.Linear(64, 65), torch.ones(1, 64)
"""
# Past this limit a write fails as it does on a full disk or, with SIGXFSZ restored, kills.
WITH_FAULT = """
import os, resource, signal, sys
fault, *arguments = sys.argv[1:]
sys.dont_write_bytecode = True
if fault.isdecimal():
    renames = iter(range(100))
    def kill_at_rename(event, details):
        if event == "os.rename" and "/out/" in str(details[1]) and next(renames) == int(fault):
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(kill_at_rename)
else:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (700, 700))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "kill" else signal.SIG_IGN)
from opgraft.cli import main
main(arguments)
"""


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


@pytest.fixture
def second_job(cli, name):
    """Run the first job, and return the arguments of the one that would replace its files."""
    pytest.importorskip(NEEDS.get(name, "opgraft"))
    for seed, job in enumerate("ab"):
        model = models.linear()
        model.graph.node[1].attribute[0].f += seed
        models.save(model, f"{job}.onnx")
        np.savez(f"masks_{job}.npz", **cases.make_inputs(seed, dtype=("uint8", "bool")[seed]))
    np.save("x.npy", np.ones((8, 64), np.float32))
    Path("factory.py").write_text(FACTORY)
    assert cli(*COMMANDS[name].format("a").split()).code == 0
    return COMMANDS[name].format("b").split()


# An export writes as a conversion does, and takes ten times as long to get there.
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.stress] * (n == "export")) for n in COMMANDS]
)
def test_in_the_middle_of_a_write(second_job):
    earlier = contents()
    python(WITH_FAULT, "full", *second_job, check=False).fails("cannot write", "free some space")
    assert contents() == earlier
    assert python(WITH_FAULT, "kill", *second_job, check=False).code == -signal.SIGXFSZ
    assert contents() == earlier


@pytest.mark.parametrize("name", ["build"])
def test_a_kill_between_the_manifest_and_the_plan_is_detected(second_job, cli):
    earlier, plan = contents(), Path("out/m.engine")
    assert python(WITH_FAULT, 0, *second_job, check=False).code == -signal.SIGKILL
    assert contents().items() >= earlier.items() and cli("inspect", plan).code == 0
    assert python(WITH_FAULT, 1, *second_job, check=False).code == -signal.SIGKILL
    assert plan.read_bytes() == earlier[plan]
    cli("inspect", plan).fails("belongs to another plan")


@pytest.mark.parametrize("name", ["triton"])
def test_a_kill_between_a_repositorys_files_leaves_each_whole(second_job):
    earlier = contents()
    assert python(WITH_FAULT, 1, *second_job, check=False).code == -signal.SIGKILL
    left = contents()
    python(WITH_FAULT, 99, *second_job)
    assert earlier != (later := contents())
    assert all(left[path] in (earlier[path], later[path]) for path in earlier)


@pytest.mark.stress
@pytest.mark.parametrize("name", COMMANDS)
def test_a_disk_that_is_really_full(second_job, cli):
    earlier = contents()
    Path("out").rename("earlier")
    Path("out").mkdir()
    if run("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", "out", check=False).code:
        pytest.skip("mounting a small file system needs root")
    try:
        shutil.copytree("earlier", "out", dirs_exist_ok=True)
        with Path("out/ballast").open("wb") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage("out").free)
        cli(*second_job).fails("No space left on device", "free some space")
        Path("out/ballast").unlink()
        assert contents() == earlier
    finally:
        run("umount", "out")
