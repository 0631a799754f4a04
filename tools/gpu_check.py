"""`make gpu-check`: runs every GPU path that is installed, and writes one report.

It asks nothing, goes on past a stage that fails or hangs, and stops at its time limit.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from opgraft.support import files, gpu

ROOT = Path(__file__).resolve().parents[1]

# Each GPU path, and the pytest selection of its tests.
PATHS = {
    "The plugin library, without TensorRT": "gpu-plugin-host",
    "ONNX Runtime's CUDA provider": "gpu-ort-cuda",
    "ONNX Runtime's TensorRT provider": "gpu-ort-tensorrt",
    "TensorRT engines with the plugins": "gpu-engine-tensorrt",
    "TensorRT-RTX engines": "gpu-engine-rtx",
    "The time per layer": "gpu-profile",
    "pycuda": "gpu-pycuda",
}
PATHS = {"PyTorch operators and detectors": f"not ({' or '.join(PATHS.values())})", **PATHS}
_WITH_OUR_KERNELS = list(PATHS)[:5]
# Whole models come first, in case the time runs out.
BENCHMARKS = (
    "gpu_detectors.onnx_file",
    "gpu_detectors.engine",
    "gpu_detectors.video",
    "gpu_detectors.one_stage",
    "gpu",
    "gpu_calls",
)
# The shares of the time limit at which the tests, the sanitizers and the benchmarks are stopped.
_ENDS = 0.35, 0.55, 0.98
_LOG_TAIL = 6000
_running: set[int] = set()  # process groups, which Ctrl-C does not reach


@dataclass(frozen=True)
class Stage:
    name: str
    status: str  # "passed", "FAILED", "OUT OF TIME" or "not run"
    detail: str = ""
    log: str = ""


def _kill(group: int) -> None:
    _running.discard(group)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _kill_all() -> None:
    for group in list(_running):
        _kill(group)


def run(name: str, command: Sequence[object], deadline: float) -> Stage:
    """Run a command until it ends, or until `time.monotonic()` reaches the deadline."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        _running.add(process.pid)
        try:
            code = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            code = None
        finally:
            _kill(process.pid)
            process.wait()
        output.seek(0)
        log = output.read()
    if code is None:
        return Stage(name, "OUT OF TIME", "it hangs, or needs more --minutes", log[-_LOG_TAIL:])
    if code:
        return Stage(name, "FAILED", f"exit status {code}", log[-_LOG_TAIL:])
    return Stage(name, "passed", log=log)


def run_tests(
    name: str, selection: Sequence[str], deadline: float, launcher: Sequence[str] = ()
) -> Stage:
    """A stage in which every test was skipped has not run, whatever pytest's exit status says."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={results}"]
        stage = run(name, [*launcher, *pytest, f"--basetemp={folder}/tests", *selection], deadline)
        if stage.status != "passed":
            return stage
        tree = ElementTree.parse(results)
    skips = [" ".join(skip.get("message", "").split()) for skip in tree.iter("skipped")]
    passed, reasons = len(list(tree.iter("testcase"))) - len(skips), "; ".join(sorted(set(skips)))
    if not passed:
        return Stage(name, "not run", reasons)
    skipped = f", {len(skips)} skipped: {reasons}" if skips else ""
    return Stage(name, "passed", f"{passed} tests{skipped}")


def _sanitize(tool: str, paths: Sequence[str], deadline: float) -> Stage:
    name = f"compute-sanitizer {tool}"
    program = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path="/usr/local/cuda/bin"
    )
    if not program or not paths:
        reason = "no path ran our kernels" if program else "compute-sanitizer is not on PATH"
        return Stage(name, "not run", reason)
    # torch's allocator would hide a small overrun inside its large blocks.
    launcher = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", program, f"--tool={tool}"]
    # Libraries probe the driver with calls that are meant to fail.
    launcher += ["--kernel-name=kns=opgraft", "--report-api-errors=no", "--error-exitcode=1"]
    selection = ["tests/operators", "tests/plugins", "-m", "gpu", "-k", PATHS[paths[0]]]
    return run_tests(name, selection, deadline, launcher)


def _benchmark(selection: str, arguments: Sequence[str], deadline: float) -> Stage:
    command = [sys.executable, "-m", "benchmarks", selection, *arguments]
    stage = run(f"Benchmark {selection}", command, deadline)
    met, missed = stage.log.count(": met |"), stage.log.count("**missed**")
    if stage.status == "passed" and "× " not in stage.log:
        return Stage(stage.name, "not run", "not measured", stage.log)
    detail = ", ".join(filter(None, [f"{met} targets met, {missed} missed", stage.detail]))
    return Stage(stage.name, stage.status, detail, stage.log)


def stages(seconds: float, benchmark_arguments: Sequence[str]) -> Iterator[Stage]:
    """The tests run side by side. Each benchmark then has the card to itself."""
    tests_end, sanitizers_end, end = (time.monotonic() + share * seconds for share in _ENDS)
    with ThreadPoolExecutor(len(PATHS) + 1) as pool, contextlib.ExitStack() as stack:
        stack.callback(_kill_all)
        command = [sys.executable, "-m", "benchmarks.gpu_detectors"]
        prepared = pool.submit(run, "The benchmarks' exports and engines", command, sanitizers_end)
        tests = {
            name: pool.submit(run_tests, name, ["-m", "gpu", "-k", selection], tests_end)
            for name, selection in PATHS.items()
        }
        yield from (test.result() for test in as_completed(tests.values()))
        ran = [name for name in _WITH_OUR_KERNELS if tests[name].result().status != "not run"]
        tools = "memcheck", "racecheck"
        yield from pool.map(lambda tool: _sanitize(tool, ran, sanitizers_end), tools)
        yield prepared.result()
    for number, selection in enumerate(BENCHMARKS):
        # One that hangs takes only half of the time that is left, unless it is the last.
        deadline = end if number == len(BENCHMARKS) - 1 else (time.monotonic() + end) / 2
        yield _benchmark(selection, benchmark_arguments, deadline)


def report(environment: str, done: Sequence[Stage]) -> str:
    lines = ["# GPU check", "", "| Stage | Result | Detail |", "|---|---|---|"]
    lines += [f"| {s.name} | {s.status} | {s.detail.replace('|', '/')} |" for s in done]
    for title, log in [("Card and versions", environment), *((s.name, s.log) for s in done)]:
        if log:
            lines += ["", f"## {title}", "", "````", log.strip(), "````"]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=Path, help="the benchmarks' MaskTarget inputs, as .npz")
    parser.add_argument("--minutes", type=float, default=10, help="the time limit (default: 10)")
    parser.add_argument("-o", "--output", type=Path, default=Path("out/gpu-check.md"))
    arguments = parser.parse_args()
    end = time.monotonic() + arguments.minutes * 60
    if not gpu.driver().gpus:
        sys.exit(f"error: gpu-check needs a GPU, and {gpu.driver().problem}; {gpu.NO_GPU_REMEDY}")
    files.check_writable(arguments.output)
    doctor = [sys.executable, "-m", "opgraft", "doctor"]
    environment = run("doctor", doctor, min(time.monotonic() + 60, end)).log
    inputs = ["--inputs", str(arguments.inputs.resolve())] if arguments.inputs else []
    done = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OPGRAFT_BENCHMARK_FILES"] = folder
        for stage in stages(end - time.monotonic(), inputs):
            print(f"{stage.name}: {stage.status} ({stage.detail})", flush=True)
            done.append(stage)
            files.write_bytes(arguments.output, report(environment, done).encode())
    print(f"wrote {arguments.output}")
    statuses = {stage.status for stage in done}
    sys.exit(statuses - {"not run"} != {"passed"})


if __name__ == "__main__":
    main()
