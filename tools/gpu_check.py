"""`make gpu-check`: runs every GPU path that is installed, and writes one report.

With --detect it only looks for a GPU, and needs nothing installed.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]

# Each GPU path, and the pytest selection of its tests.
PATHS = {
    "PyTorch operators": "gpu-torch or test_operators.py or test_dispatch.py or _in_torch.py",
    "The detector as one CUDA graph": "test_detector.py",
    "The plugin library, without TensorRT": "gpu-plugin-host",
    "ONNX Runtime's CUDA provider": "gpu-ort-cuda",
    "ONNX Runtime's TensorRT provider": "gpu-ort-tensorrt",
    "TensorRT engines with the plugins": "gpu-engine-tensorrt",
    "TensorRT-RTX engines": "gpu-engine-rtx",
    "The time per layer": "gpu-profile",
}
_WITHOUT_OUR_KERNELS = "gpu-engine-rtx", "gpu-profile"
_LOG_TAIL = 6000


@dataclass(frozen=True)
class Stage:
    name: str
    status: str  # "passed", "FAILED" or "not run"
    detail: str = ""
    log: str = ""


def _run(*command: object) -> tuple[int, str]:
    done = subprocess.run(
        [str(word) for word in command],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    return done.returncode, done.stdout


def run_tests(name: str, selection: Sequence[str], launcher: Sequence[str] = ()) -> Stage:
    """A stage in which every test was skipped has not run, whatever pytest's exit status says."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        pytest = sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={results}"
        code, log = _run(*launcher, *pytest, *selection)
        if code:
            return Stage(name, "FAILED", f"exit status {code}", log[-_LOG_TAIL:])
        tree = ElementTree.parse(results)
    skips = [" ".join(skip.get("message", "").split()) for skip in tree.iter("skipped")]
    passed, reasons = len(list(tree.iter("testcase"))) - len(skips), "; ".join(sorted(set(skips)))
    if not passed:
        return Stage(name, "not run", reasons)
    skipped = f", {len(skips)} skipped: {reasons}" if skips else ""
    return Stage(name, "passed", f"{passed} tests{skipped}")


def _sanitize(tool: str, paths: Sequence[str]) -> Stage:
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
    return run_tests(
        name, ["tests/operators", "tests/plugins", "-m", "gpu", "-k", PATHS[paths[0]]], launcher
    )


def _benchmarks(arguments: Sequence[str]) -> Stage:
    code, log = _run(sys.executable, "-m", "benchmarks", "gpu", "gpu_calls", *arguments)
    met, missed = log.count(": met |"), log.count("**missed**")
    status = "FAILED" if code else "passed" if met else "not run"
    return Stage("Benchmarks", status, f"{met} targets met, {missed} missed", log)


def stages(benchmark_arguments: Sequence[str]) -> Iterator[Stage]:
    ran = []
    for name, selection in PATHS.items():
        yield (stage := run_tests(name, ["-m", "gpu", "-k", selection]))
        if stage.status != "not run" and selection not in _WITHOUT_OUR_KERNELS:
            ran.append(name)
    for tool in ("memcheck", "racecheck"):
        yield _sanitize(tool, ran)
    yield _benchmarks(benchmark_arguments)


def report(environment: str, done: Sequence[Stage]) -> str:
    lines = ["# GPU check", "", "| Stage | Result | Detail |", "|---|---|---|"]
    lines += [f"| {s.name} | {s.status} | {re.sub('[|]', '/', s.detail)} |" for s in done]
    for title, log in [("Card and versions", environment), *((s.name, s.log) for s in done)]:
        if log:
            lines += ["", f"## {title}", "", "````", log.strip(), "````"]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--detect", action="store_true", help="only look for a GPU")
    parser.add_argument("--inputs", type=Path, help="the benchmarks' MaskTarget inputs, as .npz")
    parser.add_argument("-o", "--output", type=Path, default=Path("out/gpu-check.md"))
    arguments = parser.parse_args()
    if arguments.detect:
        sys.path.insert(0, str(ROOT / "python"))
    from opgraft.support import files, gpu

    if not gpu.driver().gpus:
        sys.exit(f"error: gpu-check needs a GPU, and {gpu.driver().problem}; {gpu.NO_GPU_REMEDY}")
    if arguments.detect:
        return
    files.check_writable(arguments.output)
    _, environment = _run(sys.executable, "-m", "opgraft", "doctor")
    done = []
    for stage in stages(["--inputs", str(arguments.inputs.resolve())] if arguments.inputs else []):
        print(f"{stage.name}: {stage.status} ({stage.detail})", flush=True)
        done.append(stage)
        files.write_bytes(arguments.output, report(environment, done).encode())
    print(f"wrote {arguments.output}")
    statuses = {stage.status for stage in done}
    sys.exit("FAILED" in statuses or "passed" not in statuses)


if __name__ == "__main__":
    main()
