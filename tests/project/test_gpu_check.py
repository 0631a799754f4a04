import runpy

import pytest

from opgraft.support import gpu
from tests.helpers.processes import ROOT, python, run

tool = runpy.run_path(str(ROOT / "tools/gpu_check.py"))


@pytest.mark.skipif(bool(gpu.driver().gpus), reason="this is about a machine with no GPU")
def test_it_fails_without_a_gpu():
    result = run("make", "-C", ROOT, "gpu-check", check=False)
    assert result.code and "gpu-check needs a GPU" in result.err


def test_every_gpu_test_belongs_to_a_stage():
    # In one process, since importing the tests takes far longer than collecting them.
    script = """
        import sys, pytest
        for selection in ("", sys.argv[1]):
            assert pytest.main(["--collect-only", "-q", "-m", "gpu", "-k", selection]) == 0
            print("END")
    """
    listings = python(script, " or ".join(tool["PATHS"].values()), cwd=ROOT).out.split("\nEND\n")
    everything, in_a_stage, _ = (
        {line for line in listing.splitlines() if "::" in line} for listing in listings
    )
    assert everything == in_a_stage
    assert all(
        any(path.split()[0] in test for test in everything) for path in tool["PATHS"].values()
    )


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
    stage = tool["run_tests"]("one", [str(tmp_path)])
    assert f"| one | {status} | {detail} |" in tool["report"]("a card", [stage])
