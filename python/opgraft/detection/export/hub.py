"""`hf:NAME`: a detector of transformers', from the Hugging Face Hub or from a folder."""

from pathlib import Path
from typing import Any

from opgraft.detection.models.families.detr import ProcessedModel
from opgraft.errors import ArgumentError, FileError, choices, install_extra, require
from opgraft.exporter.errors import first_line


def load(
    name: str, checkpoint: Path | None, settings: dict[str, Any]
) -> tuple[ProcessedModel, list[str], dict[str, Any]]:
    """Return the model, its class names, and its image processor's settings.

    `settings` replace the processor's own. No code that comes with the model is run.
    """
    if checkpoint is not None:
        raise ArgumentError(
            "a model of transformers' takes no `checkpoint`; save the model and its image "
            "processor with save_pretrained(FOLDER), and export hf:FOLDER"
        )
    for package in ("torchvision", "transformers"):
        transformers = require(package, install_extra("hf"))
    source = str(Path(name).expanduser()) if name.startswith("~") else name

    def read(kind: Any, part: str, **options: Any) -> Any:
        try:
            return kind.from_pretrained(source, trust_remote_code=False, **options)
        except Exception as error:
            raise FileError(
                f"cannot read the {part} of hf:{name} ({first_line(error)}); give a model's name "
                "on the Hub, or a folder to which save_pretrained wrote the model and its image "
                "processor. Models that bring their own code are not supported"
            ) from error

    config = read(transformers.AutoConfig, "configuration")
    if type(config) not in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
        raise ArgumentError(
            f"hf:{name} is a {config.model_type} model, which is not supported; opgraft takes DETR "
            "and its relatives by name. Export any other module with a factory"
        )
    processor = read(transformers.AutoImageProcessor, "image processor")
    used = "size do_resize do_rescale do_normalize image_mean image_std do_pad pad_size".split()
    for key in settings.keys() - used:
        raise ArgumentError(f"the image processor has no setting {key!r}; {choices(key, used)}")
    processor = type(processor).from_dict(processor.to_dict() | settings)
    # Plain attention gives a smaller graph than PyTorch's fused one, with the same results.
    options = {"dtype": "float32", "attn_implementation": "eager", "output_loading_info": True}
    network, report = read(transformers.AutoModelForObjectDetection, "weights", **options)
    if missing := sorted(report["missing_keys"]):
        raise FileError(
            f"hf:{name} lacks {len(missing)} weights of a {type(network).__name__}, such as "
            f"{missing[0]}, so they would be random; export a model trained for object detection"
        )
    names = [str(config.id2label.get(label, label)) for label in range(config.num_labels)]
    return ProcessedModel(network, processor), names, {}
