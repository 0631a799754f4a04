"""A loaded model in the user's process: copies, forks, memory, cores, signals, the environment."""

import copy
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import opgraft
import opgraft.runtime.interruption as interruption
from opgraft import OpgraftError
from tests.helpers import models, rigs
from tests.helpers.processes import python

rig = rigs.fixture(rigs.DOUBLES)

X = {"x": np.ones((1, 64), np.float32)}
ENDLESS = models.parse(
    """(float[2] x) => (float[2] y) {
        y = Loop(n, on, x) <body = b(int64 i, bool c, float[2] v) => (bool d, float[2] u) {
            d = Identity(c)
            u = Sin(v)
        }>
    }""",
    n=2**62,
    on=True,
)
COPIERS = [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_is_independent(copier, workdir):
    onnx.save(models.linear(), "m.onnx", save_as_external_data=True, location="w.bin")
    with opgraft.load("m.onnx") as model:
        expected, twin, spare = model.run(X), copier(model), copier(model)
    (workdir / "elsewhere").mkdir()
    os.chdir("elsewhere")
    np.testing.assert_equal(twin.run(X), expected)
    with pytest.raises(OpgraftError, match="closed"):
        copier(model).run(X)
    os.truncate(workdir / "w.bin", 10)
    with pytest.raises(OpgraftError, match="w.bin has changed .* call opgraft.load"):
        spare.run(X)


def test_a_model_on_a_gpu_is_pickled(rig):
    with rig.load(models.linear(), {"x": (1, 64)}) as model:
        expected, stored = model.run(X), pickle.dumps(model)
    with pickle.loads(stored) as twin:
        np.testing.assert_equal(twin.run(X), expected)


def test_workers_run_close_and_drop_a_model():
    script = """
        import gc, multiprocessing, os, signal, sys, numpy as np, opgraft
        model, x = opgraft.load("m.onnx", threads=2), {"x": np.ones((64, 64), np.float32)}
        expected = model.run(x)
        for ending in ("model.close()", "del model; gc.collect()", "pass"):
            for runs in (False, True):
                if not (child := os.fork()):
                    signal.alarm(60)
                    if runs:
                        np.testing.assert_equal(model.run(x), expected)
                    exec(ending)
                    sys.exit()
                assert os.waitpid(child, 0)[1] == 0, (ending, runs)
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                np.testing.assert_equal(pool.map(model.run, [x]), [expected])
        print(model.run(x)["y"].shape)
    """
    models.save(models.linear())
    assert python(script, timeout=300).out == "(64, 64)\n"


def test_a_forked_child_leaves_an_engine_alone(machine):
    opgraft.build(models.linear(), "m.engine", shapes={"x": (1, 64)}, backend="tensorrt")
    with opgraft.load("m.engine") as model:
        blocks = len(machine.card.blocks)
        if not (child := os.fork()):
            try:
                with pytest.raises(OpgraftError, match="forked.*'spawn'"):
                    model.run(X)
                model.close()
                os._exit(len(machine.card.blocks) != blocks)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert model.run(X)["y"].shape == (1, 64)


@pytest.mark.parametrize(
    ("result", "last"),
    [
        ("float[1]", "ReduceMax(u)"),
        ("float[k]", "Slice(u, start, end)"),
        ("seq(float[1])", "SequenceConstruct(top)"),
    ],
)
def test_kept_results_do_not_hold_a_closed_models_memory(result, last):
    text = f"""(float[1] x, int64[1] n) => ({result} y) {{
        t = Expand(x, n)
        u = Neg(t)
        top = ReduceMin(u)
        y = {last}
    }}"""
    models.save(models.parse(text, start=[0], end=[300_000]))
    # In a new process: malloc fills the holes that other tests left, which then stay resident.
    script = """
        import mmap, opgraft

        def run(count):
            with opgraft.load("m.onnx", threads=1) as model:
                return model.run({"x": [1.0], "n": [count]})

        def resident_megabytes():
            return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE >> 20

        kept, before = [run(1)], resident_megabytes()
        kept += [run(12_000_000) for _ in range(2)]
        print(resident_megabytes() - before)
    """
    assert int(python(script).out) < 40


def test_a_lone_nodes_large_results_are_not_copied():
    with opgraft.load(opgraft.graph.thresholded_relu_model(rank=1)) as model:
        large, small = (model.run({"x": np.ones(n, np.float32)})["y"] for n in (2**20, 2**16))
    assert not large.flags.owndata and small.flags.owndata


def test_threads_stay_on_the_allowed_cores():
    allowed, tasks = os.sched_getaffinity(0), set(Path("/proc/self/task").iterdir())
    if len(allowed) < 2:
        pytest.skip("needs two cores")
    os.sched_setaffinity(0, core := {min(allowed)})
    try:
        with (
            opgraft.load(models.linear()) as one,
            opgraft.load(models.linear(), threads=3) as three,
        ):
            one.run(X), three.run(X)
            new = set(Path("/proc/self/task").iterdir()) - tasks
            assert [os.sched_getaffinity(int(task.name)) for task in new] == [core, core]
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("given", "imports", "expected"),
    [
        (None, "opgraft, onnxruntime", "started with 1"),
        ("", "opgraft.cli, onnxruntime", "started with 1"),
        (None, "onnxruntime, opgraft", "started with None\nevents off"),
        ("0", "opgraft, onnxruntime", "started with 0"),
        ("0", "onnxruntime, opgraft", "started with 0"),
    ],
)
def test_telemetry_is_off_unless_it_is_asked_for(monkeypatch, given, imports, expected):
    # A stand-in, since the real package would send data in some of these cases.
    Path("onnxruntime.py").write_text(
        "import os\n"
        "print('started with', os.environ.get('ORT_DISABLE_TELEMETRY'))\n"
        "def disable_telemetry_events(): print('events off')"
    )
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    settings = {} if given is None else {"ORT_DISABLE_TELEMETRY": given}
    result = python(f"import {imports}", env=settings | {"PYTHONPATH": "."})
    assert result.out.strip() == expected and callable(onnxruntime.disable_telemetry_events)


@pytest.fixture
def ctrl_c(monkeypatch):
    """Press Ctrl-C as soon as a run has begun on the second thread."""
    options = interruption.run_options

    def pressing():
        monkeypatch.setattr(interruption, "run_options", options)
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        return options()

    monkeypatch.setattr(interruption, "run_options", pressing)
    monkeypatch.setattr(interruption, "_GRACE_SECONDS", 60)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.parametrize(
    "words", [["run", "-i", "x.npy", "-o", "out.npz"], ["verify"], ["bench"]], ids=lambda w: w[0]
)
def test_ctrl_c_ends_an_endless_run(cli, ctrl_c, words):
    np.save("x.npy", np.ones(2, np.float32))
    assert cli(*words, models.save(ENDLESS)).code == 130
    assert not interruption.is_still_running()


def test_a_model_runs_again_after_ctrl_c(ctrl_c):
    endless, model = opgraft.load(ENDLESS), opgraft.load(models.linear())
    with interruption.interruptible():
        with pytest.raises(KeyboardInterrupt):
            endless.run({"x": [1, 2]})
        assert model.run(X)["y"].shape == (1, 64)


def test_a_command_does_not_wait_for_a_node_that_cannot_be_stopped():
    script = """if True:
        import signal, threading, onnxruntime, opgraft.cli
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def endless(*arguments):
            print("running", flush=True)
            threading.Event().wait()
        onnxruntime.InferenceSession.run = endless
        opgraft.cli.main()
    """
    command = [sys.executable, "-c", script, "bench", models.relu()]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"running\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
