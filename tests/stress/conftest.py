import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.processes import ROOT


@pytest.fixture(scope="session")
def shapes_checkpoint(tmp_path_factory):
    """The weights of export/shapes.py, trained once. OPGRAFT_TEST_SHAPES names earlier ones."""
    if earlier := os.environ.get("OPGRAFT_TEST_SHAPES"):
        return Path(earlier).resolve()
    path = tmp_path_factory.mktemp("shapes") / "shapes.pt"
    subprocess.run([sys.executable, ROOT / "export/shapes.py", "train", "-o", path], check=True)
    return path
