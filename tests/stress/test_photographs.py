"""Pretrained ResNet-18, from a folder of photographs to saved scores, as the manual has it."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers.processes import ROOT, run

timm = pytest.importorskip("timm")
transforms = pytest.importorskip("torchvision.transforms")
pytest.importorskip("skimage")

pytestmark = pytest.mark.stress

CATS, ESPRESSO = range(281, 286), 967  # among ImageNet's classes


def test_the_manuals_commands_give_timms_scores(cli, workdir):
    page = (ROOT / "docs/inputs.md").read_text()
    blocks = dict(re.findall(r"^```(\w*)\n(.*?)^```", page, re.M | re.S))
    (workdir / "export").symlink_to(ROOT / "export")
    assert blocks[""] in run("bash", "-euc", blocks["sh"]).out

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    scale = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    prepare = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), scale])
    answers = {}
    for path in Path("photos").iterdir():
        with Image.open(path) as image:
            expected = model(prepare(image.convert("RGB"))[None]).detach()
        (scores,) = np.load(f"scores/{path.stem}.npz").values()
        np.testing.assert_allclose(scores, expected, atol=1e-4)
        answers[path.stem] = scores.argmax()
    assert len(answers) == 5 and answers["chelsea"] in CATS and answers["coffee"] == ESPRESSO

    check = "verify", "resnet18.onnx", "--inputs", "photos", "--expect", "scores"
    assert cli(*check, "--normalize", "imagenet").code == 0
    cli(*check).fails("give the same --normalize")
