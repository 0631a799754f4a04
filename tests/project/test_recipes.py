"""Each recipe of export/ is exported, verified, and built by the real TensorRT-RTX."""

import runpy
import shutil
import sys

import numpy as np
import pytest
import torch

import opgraft
from opgraft.engine import backend
from opgraft.onnx_model.io.storage import load_model
from opgraft.verification.judge import Judge
from tests.helpers import cases, work
from tests.helpers.processes import ROOT, run

PRETRAINED = {
    "resnet18": "timm/resnet18.a1_in1k",
    "wav2vec2": "facebook/wav2vec2-base-960h",
    "distilgpt2": "distilbert/distilgpt2",
}
PROFILES = {
    "mask_branch:small": [
        "features=1x1x16x14x14:2x6x16x14x14:2x64x16x14x14",
        "rois=1x1x4:2x6x4:2x64x4",
        "gt_masks=1x1x32x32:2x3x96x128:2x8x256x256",
        "matches=1x1:2x6:2x64",
        "cls_targets=1x1:2x6:2x64",
    ],
    "mask_branch:make": [
        "features=1x1x256x14x14:2x128x256x14x14:2x128x256x14x14",
        "rois=1x1x4:2x128x4:2x128x4",
        "gt_masks=1x1x32x32:2x17x800x1216:2x17x800x1216",
        "matches=1x1:2x128:2x128",
        "cls_targets=1x1:2x128:2x128",
    ],
    "jasper:small": ["features=1x64x16:2x64x100:4x64x400", "lengths=1:2:4"],
    "resnet18:make": ["x=1x3x224x224:2x3x224x224:32x3x224x224"],
    "wav2vec2:make": ["input_values=1x4000:1x16000:4x160000"],
}


def recipe(name):
    if name in PRETRAINED:
        work.require_download(PRETRAINED[name])
    return runpy.run_path(str(ROOT / "export" / f"{name}.py"))


def export_verify_and_build(cli, factory, precision):
    name, function = factory.split(":")
    script, source = recipe(name), f"{ROOT}/export/{name}.py:{function}"
    exported = cli("export", source, "-o", "m.onnx", "--precision", precision, "--json")
    report = exported.json()
    assert report["precision"] == precision and len(report["cases"]) >= 2
    assert isinstance(report["inputs"][0]["shape"][0], str)
    assert bool(report["custom_nodes"]) == (name == "mask_branch" or function == "small")
    verified = cli("verify", "m.onnx")
    assert verified.code == 0 and not report["warnings"] and "warning:" not in verified.err
    assert precision == "fp32" or work.share_in_float16("m.onnx") >= 0.95

    if factory in PROFILES and backend.is_installed("rtx"):
        flags = [f"--shape={shape}" for shape in PROFILES[factory]]
        built = cli("build", "m.onnx", "-o", "m.engine", "--backend=rtx", *flags, "--json")
        assert built.json()["precision"] == precision
    return script


@pytest.mark.parametrize(
    ("factory", "precision"),
    [
        ("mask_branch:small", "fp16"),
        # An export in fp16 is checked in fp32 first.
        *(
            pytest.param(factory, "fp16", marks=pytest.mark.stress)
            for factory in ("jasper:small", "resnet18:make", "jasper:make", "distilgpt2:make")
        ),
        *(
            pytest.param(factory, "fp32", marks=pytest.mark.stress)
            for factory in ("mask_branch:small", "jasper:small", "resnet18:make", "wav2vec2:make")
        ),
    ],
)
def test_a_recipe_exports_verifies_and_builds(cli, factory, precision):
    export_verify_and_build(cli, factory, precision)


@pytest.mark.stress
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to speak")
def test_wav2vec2_in_fp16_transcribes_as_pytorch_does(cli):
    script = export_verify_and_build(cli, "wav2vec2:make", "fp16")
    run("espeak-ng", "-v", "en-us", "-s", 120, "-w", "speech.wav", "this is a very good morning")
    speech = {"input_values": script["read_speech"]("speech.wav")}
    with torch.no_grad():
        said = script["decode"](
            script["make"]()[0](torch.from_numpy(speech["input_values"])).logits.numpy()
        )
    heard = run(sys.executable, ROOT / "export/wav2vec2.py", "m.onnx", "speech.wav").out.strip()
    rounded = Judge(load_model("m.onnx")).runnable.run(speech)["logits"]
    assert heard == script["decode"](rounded) == said and "VERY GOOD" in heard
    assert opgraft.verify("m.onnx", speech).passed


@pytest.mark.stress
def test_the_mask_branch_in_fp16_on_coco_masks(cli):
    workloads = cases.VECTORS.with_name("workloads.py")
    if not workloads.is_file():
        pytest.skip("the COCO batch is absent")
    workloads = runpy.run_path(str(workloads))
    batch = workloads["batch"](workloads["TRAINING"])
    batch["features"] = np.random.default_rng(0).standard_normal((2, 128, 256, 14, 14), np.float32)
    module = export_verify_and_build(cli, "mask_branch:make", "fp16")["make"]()[0]
    with torch.no_grad():
        expected = module(**{name: torch.from_numpy(array) for name, array in batch.items()})
    report = opgraft.verify("m.onnx", batch, device="cpu")
    assert report.passed and report.rounding == "simulated" and not report.warnings
    with opgraft.load("m.onnx", device="cpu") as model:
        assert all(how.startswith("CPU kernel") for how in model.implementations.values())
        np.testing.assert_allclose(model.run(batch)["loss"], expected["loss"], rtol=1e-3)


def test_jasper_ignores_what_lies_past_each_length():
    model, (features, lengths), _ = recipe("jasper")["small"]()
    with torch.no_grad():
        padded = model.eval()(features, lengths)
        alone = model(features[1:, :, :61], lengths[1:])
    assert padded["output_lengths"].tolist() == [50, 31]
    np.testing.assert_allclose(padded["log_probs"][1:, :31], alone["log_probs"], atol=1e-4)


def test_full_jasper_has_the_papers_size():
    with torch.device("meta"):
        model = recipe("jasper")["Jasper"]()
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == 333


def test_the_mask_branchs_loss_is_binary_cross_entropy():
    model, example, _ = recipe("mask_branch")["small"]()
    result = model(**example)
    targets, weights = model.targets(*list(example.values())[1:])
    chosen = result["mask_logits"][weights > 0], targets[weights > 0]
    expected = torch.nn.functional.binary_cross_entropy_with_logits(*chosen)
    torch.testing.assert_close(result["loss"], expected)


@pytest.mark.skipif(not backend.is_installed("rtx"), reason="TensorRT-RTX is not installed")
def test_masked_attention_builds_in_fp16(workdir):
    class Attention(torch.nn.Module):
        def forward(self, x, keep):
            return torch.nn.functional.scaled_dot_product_attention(*x.unbind(), keep)

    example = torch.randn(3, 2, 2, 9, 64), torch.ones(2, 1, 1, 9, dtype=torch.bool)
    kept = opgraft.export(Attention(), example, "m.onnx", precision="fp16").kept_fp32
    assert kept and all("overflow float16" in node.reason for node in kept)
    assert opgraft.build("m.onnx", "m.engine", backend="rtx").precision == "fp16"
