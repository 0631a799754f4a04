"""Coverage-guided fuzzing under sanitizers. OPGRAFT_FUZZ_SECONDS shortens each run."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import fuzzing, native, packages
from tests.helpers.processes import run

pytestmark = pytest.mark.stress

SECONDS = int(os.environ.get("OPGRAFT_FUZZ_SECONDS", 600))


def fuzz(*command, seeds=(), env=None):
    Path("corpus").mkdir()
    for number, seed in enumerate(seeds):
        Path("corpus", str(number)).write_bytes(seed)
    limits = f"-max_total_time={SECONDS}", "-timeout=10", "-rss_limit_mb=2048", "-seed=1"
    # A process starts with its parent's peak memory, which the limit would count. A shell that
    # forks has little.
    shell = "sh", "-c", '"$@"; exit $?', "sh"
    log = run(*shell, *command, "corpus", *limits, env=env, timeout=SECONDS + 300).err
    summary = re.search(r"Done (\d+) runs in \d+ second", log)
    print(summary[0])
    assert int(summary[1]) > 1000


@pytest.mark.skipif(not shutil.which("clang++"), reason="libFuzzer needs clang")
@pytest.mark.parametrize("name", ["fuzz_checks", "fuzz_fields_0"])
def test_cpp(name):
    if "fields" in name:
        native.require_plugins()
    fuzz(*native.program(name, "libfuzzer"), "-len_control=0", "-max_len=512")


@pytest.mark.parametrize("target", fuzzing.SEEDS, ids=lambda target: target.__name__)
def test_python(target):
    command = sys.executable, "-m", "tests.helpers.fuzzing", target.__name__
    fuzz(*command, seeds=fuzzing.SEEDS[target], env=packages.atheris())
