"""Threads, forks and CPU levels, as data loaders meet them."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opgraft
from opgraft import _native
from tests.helpers import cases
from tests.helpers.processes import ROOT, python

several_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
INPUTS = cases.make_inputs(rois=64, size=(200, 300))

PREAMBLE = """
import os, sys, threading
import numpy as np
import opgraft
from tests.helpers import cases

inputs = cases.make_inputs(rois=64, size=(200, 300))
crop = lambda: opgraft.mask_target(**inputs, num_classes=4)[0]
tasks = lambda: set(os.listdir("/proc/self/task"))
before = tasks()
"""


def script(body, check=True, **environment):
    environment["PYTHONPATH"] = str(ROOT)
    return python(PREAMBLE + body, env=environment, timeout=120, check=check)


def crop():
    return opgraft.mask_target(**INPUTS, num_classes=4)[0]


def test_results_do_not_depend_on_threads_or_callers():
    opgraft.set_num_threads(1)
    try:
        alone = crop()
    finally:
        opgraft.set_num_threads(None)
    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(lambda _: np.array_equal(crop(), alone), range(64)))


@several_cpus
@pytest.mark.parametrize(
    ("setup", "environment", "helpers"),
    [
        ("os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])", {}, 1),
        ("os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])", {}, 0),
        ("opgraft.set_num_threads(1)", {}, 0),
        ("", {"OPGRAFT_NUM_THREADS": "1"}, 0),
    ],
)
def test_the_thread_count_follows_affinity_and_caps(setup, environment, helpers):
    assert (
        script(f"{setup}\ncrop(); print(len(tasks() - before))", **environment).out
        == f"{helpers}\n"
    )


def test_a_fork_in_mid_call_leaves_a_working_child():
    script("""
expected, stop = crop(), threading.Event()
def keep_busy():
    while not stop.is_set():
        crop()
threading.Thread(target=keep_busy).start()
try:
    for _ in range(20):
        if (child := os.fork()) == 0:
            os._exit(0 if np.array_equal(crop(), expected) else 1)
        assert os.waitpid(child, 0)[1] == 0
finally:
    stop.set()
""")


def test_the_gil_is_released():
    x = np.full(1 << 24, 0.5, np.float32)
    seen, go = [], threading.Event()
    watcher = threading.Thread(target=lambda: go.wait() and seen.append(True))
    watcher.start()
    opgraft.thresholded_relu(x, out=x)
    # With no forced switches, the watcher can run only while a call has let go.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        go.set()
        assert any(opgraft.thresholded_relu(x, out=x) is x and seen for _ in range(500))
    finally:
        sys.setswitchinterval(interval)
        watcher.join()


@pytest.mark.parametrize("level", _native.cpu_levels())
def test_the_environment_forces_a_level(level):
    body = """
cases.assert_matches_reference(opgraft.mask_target(**inputs, num_classes=2), inputs, num_classes=2)
print(opgraft._native.cpu_level())
"""
    assert script(body, OPGRAFT_CPU_LEVEL=level).out.strip() == level


@pytest.mark.parametrize("name", ["OPGRAFT_CPU_LEVEL", "OPGRAFT_NUM_THREADS"])
def test_a_bad_variable_is_named(name):
    last = script("crop()", check=False, **{name: "lots"}).err.splitlines()[-1]
    assert last.startswith("opgraft.errors.") and name in last and "lots" in last
