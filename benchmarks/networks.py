"""Models of everyday size, for timing builds, engines and checks."""

from pathlib import Path

import opgraft

SHAPE = (8, 3, 224, 224)
TOKENS = (8, 128)


def export_resnet(folder: Path) -> Path:
    """Write ResNet-50 with random weights and a fixed batch of 8."""
    import torch
    import torchvision

    torch.manual_seed(0)
    path = folder / "resnet50.onnx"
    opgraft.export(torchvision.models.resnet50(), torch.randn(SHAPE), path, verify=False)
    return path


def export_trained_resnet(folder: Path) -> Path:
    import timm
    import torch

    torch.manual_seed(0)
    model, path = timm.create_model("resnet50.a1_in1k", pretrained=True), folder / "resnet50.onnx"
    opgraft.export(model, torch.randn(SHAPE), path, verify=False)
    return path


def export_distilbert(folder: Path) -> Path:
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    ids, path = torch.randint(1000, 30000, TOKENS), folder / "distilbert.onnx"
    opgraft.export(model, (ids, torch.ones_like(ids)), path, verify=False)
    return path
