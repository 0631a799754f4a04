import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from opgraft.support import gpu

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# PyTorch's idle threads would otherwise spin on the cores that the other workers need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.helpers", "tests.doubles")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not gpu.driver().gpus:
            item.add_marker(pytest.mark.skip(f"needs a GPU: {gpu.driver().problem}"))


def seed_torch():
    """So that no weights depend on chance, or on the tests that ran before."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


# Once for the fixtures and once for the test, since a shared fixture is not made every time.
pytest_runtest_setup = pytest_runtest_call = pytest.hookimpl(tryfirst=True)(seed_torch)


@pytest.fixture(autouse=True)
def workdir(tmp_path, monkeypatch):
    """Every test starts in an empty folder, so that none leaves a file in the checkout."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(capsys):
    """Run the command line in this process."""
    from opgraft.cli import main
    from tests.helpers.processes import Result

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Result(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def machine(monkeypatch):
    """An imaginary GPU with full TensorRT. A misuse of it fails the test."""
    from tests.doubles.machine import Machine

    with Machine(monkeypatch) as installed:
        yield installed
