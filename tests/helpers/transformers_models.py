"""Tiny detectors of transformers' with random weights, saved as a user saves them."""

import numpy as np
import torch
import transformers
from PIL import Image

from tests.helpers.processes import ROOT

NAMES = ["ant", "bee", "cat"]
EDGES = {"size": {"shortest_edge": 96, "longest_edge": 150}}
SQUARE = {"size": {"height": 128, "width": 128}}

_TRANSFORMER = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "num_queries": 12,
}


def _resnet(stages, kind="resnet"):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4}
    return transformers.AutoConfig.for_model(kind, layer_type="basic", out_indices=stages, **sizes)


def _detr(stages=(4,), **more):
    return _TRANSFORMER | {"backbone_config": _resnet(list(stages))} | more


def _rt_detr():
    widths = {"encoder_in_channels": [8, 16, 16], "decoder_in_channels": [32] * 3}
    backbone = _resnet([2, 3, 4], "rt_detr_resnet")
    return _TRANSFORMER | widths | {"backbone_config": backbone, "encoder_hidden_dim": 32}


def _yolos():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "image_size": [96, 144]}
    return sizes | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_detection_tokens": 12}


def _windowed(kind, **more):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    backbone = transformers.AutoConfig.for_model(
        kind, image_size=128, patch_size=16, **sizes, **more
    )
    heads = {f"decoder_{side}_attention_heads": 2 for side in ("self", "cross")}
    decoder = {"d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 32, "num_queries": 12}
    return heads | decoder | {"backbone_config": backbone, "group_detr": 1}


# For each type of model: its configuration, its image processor and that one's settings.
RELATIVES = {
    "detr": (_detr, "Detr", EDGES),
    "table-transformer": (_detr, "Detr", EDGES),
    "conditional_detr": (_detr, "ConditionalDetr", EDGES),
    "dab-detr": (lambda: _detr(hidden_size=32), "ConditionalDetr", EDGES),
    "deformable_detr": (lambda: _detr((2, 3, 4)), "DeformableDetr", EDGES),
    "yolos": (_yolos, "Yolos", EDGES),
    "rt_detr": (_rt_detr, "RTDetr", SQUARE),
    "rt_detr_v2": (_rt_detr, "RTDetr", SQUARE),
    "d_fine": (_rt_detr, "RTDetr", SQUARE),
    "deimv2": (_rt_detr, "RTDetr", SQUARE),
    "lw_detr": (
        lambda: (
            _windowed("lw_detr_vit", num_windows=4, window_block_indices=[0], out_indices=[2])
            | {"projector_scale_factors": [1.0]}
        ),
        "DeformableDetr",
        SQUARE,
    ),
    "rf_detr": (
        lambda: _windowed("rf_detr_dinov2", num_windows=2, out_indices=[2]),
        "RfDetr",
        SQUARE,
    ),
}


def save_tiny(folder, kind="detr", **settings):
    """`settings` replace those of the image processor."""
    configure, processor, usual = RELATIVES[kind]
    config = transformers.AutoConfig.for_model(kind, id2label=dict(enumerate(NAMES)), **configure())
    torch.manual_seed(0)
    model = transformers.AutoModelForObjectDetection.from_config(config)
    # As they are initialised, all queries give nearly the same answer, whatever the image.
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        elif isinstance(layer, torch.nn.Embedding):
            torch.nn.init.normal_(layer.weight)
        elif isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.ones_(layer.weight)
    model.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessor")(**usual | settings).save_pretrained(folder)
    return folder


def photograph(name, height, width):
    """A sample at this size. Its grain shows whether a resize is antialiased."""
    with Image.open(ROOT / f"python/opgraft/detection/samples/{name}.jpg") as image:
        pixels = np.asarray(image.convert("RGB").resize((width, height)))
    grain = np.random.default_rng(0).integers(-20, 21, pixels.shape, np.int16)
    return (pixels + grain).clip(0, 255).astype(np.uint8)


def pipeline_results(name, photographs, threshold=0.0):
    """Run the steps of transformers' pipeline, short of its last: cutting boxes to whole pixels."""
    pipeline = transformers.pipeline("object-detection", str(name), device="cpu")
    for photograph in photographs:
        raw = pipeline.forward(pipeline.preprocess(Image.fromarray(photograph)))
        decode = pipeline.image_processor.post_process_object_detection
        (found,) = decode(raw, threshold, raw["target_size"])
        yield {key: values.numpy() for key, values in found.items()}


def assert_same_detections(found, expected, size, tolerance=1e-4):
    """Rows with nearly equal scores may come in either order."""
    ours, theirs = (
        np.column_stack([one["boxes"] / max(size), one["scores"], one["labels"]])
        for one in (found, expected)
    )
    distances = np.abs(ours[:, None] - theirs).max(2)
    assert len(ours) == len(theirs) > 0 and (np.diff(found["scores"]) <= 0).all()
    assert max(distances.min(0).max(), distances.min(1).max()) < tolerance
