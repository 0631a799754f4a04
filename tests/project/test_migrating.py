"""Our side of each row of the table in docs/migrating.md. Engines run on the TensorRT double."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np

from tests.doubles.machine import plugin_library
from tests.helpers import models
from tests.helpers.processes import ROOT

PAGE = (ROOT / "docs/migrating.md").read_text()
TABLE = PAGE[PAGE.index("| To | Polygraphy") :].partition("\n\n")[0].splitlines()[2:]


def test_every_row_runs_in_order(cli, machine):
    rng = np.random.default_rng(0)
    text = """(float[batch, 64] x) => (float[batch, 64] y) {
        turned = Transpose(w)
        hidden = MatMul(x, turned)
        y = Softmax(hidden)
    }"""
    models.save(models.parse(text, w=rng.normal(0, 0.1, (64, 64)).astype(np.float32)))
    Path("samples").mkdir()
    for path in ("in.npz", *(f"samples/{number}.npz" for number in range(12))):
        np.savez(path, x=rng.standard_normal((8, 64), np.float32))
    shutil.copy(plugin_library("mine"), "libmine.so")

    assert len(TABLE) > 20
    for row in TABLE:
        words = shlex.split(re.fullmatch(r".*\| `opgraft ([^`]+)` \|", row)[1])
        if "--seconds" in words:
            words += ["--seconds", "0"]
        result = cli(*words)
        assert result.code == 0 and result.out, f"{row}\n{result.out}{result.err}"
        for flag in {"-o", "--trace", "--timing-cache"}.intersection(words):
            assert Path(words[words.index(flag) + 1]).stat().st_size
