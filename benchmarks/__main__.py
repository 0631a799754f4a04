"""python -m benchmarks [SUITE[.CASE] ...] [--inputs FILE.npz] [--threads N]

Prints a Markdown table for each suite. Exits with 1 if a target is missed.
"""

import argparse
import importlib
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import opgraft
from benchmarks.measuring import Result, Workload, not_run
from opgraft import _native
from opgraft.demo.scene import draw_inputs
from opgraft.doctor.versions import package_version
from opgraft.inputs.files.arrays import read_arrays
from opgraft.support import gpu

CPU_SUITES = (
    "kernels",
    "pytorch",
    "pyramid",
    "nms",
    "paste",
    "convolution",
    "detector",
    "one_stage",
    "yolo",
    "overhead",
    "checking",
    "int8",
    "profiling",
    "serving",
)
GPU_SUITES = ("gpu", "gpu_calls", "gpu_detectors")
_PEERS = ("onnxruntime", "onnxruntime-gpu", "openvino", "torch", "torchvision", "tensorrt-rtx-cu13")


def _results(selection: str, work: Workload) -> Iterator[Result]:
    suite, _, only = selection.partition(".")
    if suite in GPU_SUITES and not gpu.driver().gpus:
        sys.exit(f"error: {gpu.driver().problem}; {gpu.NO_GPU_REMEDY}")
    try:
        cases = {c.__name__: c for c in importlib.import_module(f"benchmarks.{suite}").CASES}
    except ImportError as error:
        yield not_run(suite, error)
        return
    if only and only not in cases:
        sys.exit(f"error: {suite} has no case {only!r}; choose from {', '.join(cases)}")
    for name in [only] if only else cases:
        try:
            yield from cases[name](work)
        except ImportError as error:
            yield not_run(name, error)


def _conditions(work: Workload) -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    facts = [
        cpu[1] if cpu else platform.machine(),
        _native.cpu_level(),
        f"{work.threads} threads",
        *(card.name for card in gpu.driver().gpus[:1]),
        *(f"{name} {version}" for name in _PEERS if (version := package_version(name))),
        f"rois {work.inputs['rois'].shape}, gt_masks {work.inputs['gt_masks'].shape}",
    ]
    return "; ".join(facts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", default=CPU_SUITES, metavar="SUITE[.CASE]")
    parser.add_argument("--inputs", help="MaskTarget's inputs as .npz; default: the demo's shapes")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    for selection in arguments.suites:
        if selection.partition(".")[0] not in (known := CPU_SUITES + GPU_SUITES):
            parser.error(f"unknown suite {selection!r}; choose from {', '.join(known)}")
    opgraft.set_num_threads(arguments.threads)
    inputs = read_arrays(arguments.inputs) if arguments.inputs else draw_inputs()
    work, missed = Workload(inputs, arguments.threads), False
    print(_conditions(work))
    for selection in arguments.suites:
        print(f"\n| {selection} | opgraft | Peer | Result | Target |\n|---|---|---|---|---|")
        for r in _results(selection, work):
            verdict = {True: ": met", False: ": **missed**", None: ""}[r.met]
            cells = r.case, r.ours, r.peer, r.outcome, r.target + verdict
            print(f"| {' | '.join(cells)} |", flush=True)
            missed |= r.met is False
    sys.exit(missed)


if __name__ == "__main__":
    try:
        main()
    except opgraft.OpgraftError as error:
        sys.exit(f"error: {error}")
