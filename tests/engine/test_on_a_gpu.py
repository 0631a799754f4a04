"""The real thing: build, reload in a new process, run and verify."""

import sys

import numpy as np
import pytest

from tests.helpers import cases, models, rigs
from tests.helpers.processes import run


def command(*arguments):
    return run(sys.executable, "-m", "opgraft", *arguments, "--json").json()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "implementation"),
    [
        pytest.param("tensorrt", "TensorRT plugin", id="gpu-engine-tensorrt"),
        pytest.param("rtx", "standard form", id="gpu-engine-rtx"),
    ],
)
def test_an_engine_runs_in_a_new_process(workdir, backend, implementation):
    rigs.require_engines(backend)
    flags = [
        f"--shape={name}={':'.join('x'.join(map(str, shape)) for shape in shapes)}"
        for name, shapes in models.MASK_SHAPES.items()
    ]
    command(
        "build", models.mask_target(), "-o", "m.engine", "--no-tf32", "--backend", backend, *flags
    )
    np.savez("in.npz", **(inputs := cases.make_inputs()))
    report = command("run", "m.engine", "--inputs", "in.npz", "-o", "out.npz")
    assert list(report["implementations"].values()) == [implementation]
    outputs = list(np.load("out.npz").values())
    cases.assert_matches_reference(outputs, inputs, num_classes=3, mask_size=4)
    assert command("verify", "m.engine")["passed"]
