import runpy
import sys
import time

import pytest

from opgraft.support import gpu
from tests.helpers.processes import ROOT, python, run

tool = runpy.run_path(str(ROOT / "tools/gpu_check.py"))

STAND_IN = """#!/bin/sh
case "$*" in
*doctor) echo a card ;;
*"-k gpu-pycuda") echo before the hang; sleep 100 ;;
*"-k gpu-engine-rtx") read answer; exit 3 ;;
*pytest*) echo "<a><testcase/></a>" > "${5#*=}" ;;
*gpu_calls) echo "| case | 1 ms | 3 ms | 3× as fast | 2× or more: met |" ;;
esac
"""


@pytest.mark.skipif(bool(gpu.driver().gpus), reason="this is about a machine with no GPU")
def test_it_fails_without_a_gpu():
    result = run("make", "-C", ROOT, "gpu-check", check=False)
    assert result.code and "gpu-check needs a GPU" in result.err


@pytest.mark.stress
def test_every_stage_has_tests():
    """The first stage takes all that the others leave."""
    script = 'import pytest; assert pytest.main(["--collect-only", "-q", "-m", "gpu"]) == 0'
    tests = [line for line in python(script, cwd=ROOT).out.splitlines() if "::" in line]
    _, *selections = tool["PATHS"].values()
    assert all(any(selection in test for test in tests) for selection in selections)
    assert any(all(selection not in test for selection in selections) for test in tests)


def test_stages_that_fail_hang_or_ask_do_not_stop_the_others(monkeypatch, workdir):
    """A script stands in for Python, and so for every stage."""
    (workdir / "python").write_text(STAND_IN)
    (workdir / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(workdir / "python"))
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--minutes=0.1", "-o", "report.md"])
    monkeypatch.setattr(gpu, "driver", lambda: gpu.Driver("13.0", (gpu.Gpu("Card", "8.6"),)))
    monkeypatch.setenv("OPGRAFT_BENCHMARK_FILES", "")
    with pytest.raises(SystemExit) as stop:
        tool["main"]()
    report = (workdir / "report.md").read_text()
    assert stop.value.code and "a card" in report and "before the hang" in report
    for row in (
        "| pycuda | OUT OF TIME |",
        "| TensorRT-RTX engines | FAILED | exit status 3 |",
        "| The time per layer | passed | 1 tests |",
        "| Benchmark gpu_detectors.engine | not run | not measured |",
        "| Benchmark gpu_calls | passed | 1 targets met, 0 missed |",
    ):
        assert row in report


@pytest.mark.parametrize(
    ("body", "status", "detail"),
    [
        ("pass", "passed", "1 tests"),
        ("pytest.skip('no TensorRT')", "not run", "no TensorRT"),
        ("assert False", "FAILED", "exit status 1"),
    ],
)
def test_a_stage_that_only_skips_is_not_called_passed(tmp_path, body, status, detail):
    (tmp_path / "test_one.py").write_text(f"import pytest\ndef test_one(): {body}\n")
    stage = tool["run_tests"]("one", [str(tmp_path)], time.monotonic() + 300)
    assert f"| one | {status} | {detail} |" in tool["report"]("a card", [stage])
