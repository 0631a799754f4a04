import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def fails(self, *phrases, code=1):
        assert self.code == code, self.out + self.err
        assert "Traceback" not in self.err and "unexpected" not in self.err, self.err
        for phrase in phrases:
            assert phrase in " ".join(self.err.split())


def run(*command, env=None, check=True, timeout=1200, **options):
    # The environment's own cmake and ninja come first, whether or not it is activated.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [str(word) for word in command],
        env={**os.environ, "PATH": path, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    if check and done.returncode:
        raise AssertionError(f"exit {done.returncode}: {(done.stdout + done.stderr)[-6000:]}")
    return Result(done.returncode, done.stdout, done.stderr)


def python(source, *arguments, **options):
    return run(sys.executable, "-c", textwrap.dedent(source), *arguments, **options)
