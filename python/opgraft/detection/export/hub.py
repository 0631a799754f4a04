"""`hf:NAME`: a detector of transformers', from the Hugging Face Hub or from a folder."""

from pathlib import Path
from typing import Any

from opgraft.detection.models.families.detr import Pipeline
from opgraft.errors import ArgumentError, FileError, choices, install_extra, require
from opgraft.exporter.errors import first_line

_SETTINGS = ("size", "do_resize", "do_normalize", "image_mean", "image_std", "do_pad", "pad_size")


def _read(auto_class: Any, name: str, part: str, **options: Any) -> Any:
    logging = require("transformers", install_extra("hf")).logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()  # `load` reports the weights that matter
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        raise FileError(
            f"cannot read the {part} of hf:{name} ({first_line(error)}); give a model's name on "
            "the Hub, or a folder to which save_pretrained wrote the model and its image "
            "processor. A model that brings its own code is not supported"
        ) from error
    finally:
        logging.set_verbosity(level)


def load(
    name: str, checkpoint: Path | None, settings: dict[str, Any]
) -> tuple[Pipeline, list[str], dict[str, Any]]:
    """Return the model, its class names, and the settings that were assumed: none.

    `settings` replace those of the image processor. No code that comes with the model is run.
    """
    if checkpoint is not None:
        raise ArgumentError(
            "a model of transformers' takes no `checkpoint`; save the model and its image "
            "processor with save_pretrained(FOLDER), and export hf:FOLDER"
        )
    for key in settings.keys() - _SETTINGS:
        raise ArgumentError(f"unknown setting {key!r}; {choices(key, _SETTINGS)}")
    require("torchvision", install_extra("hf"))  # without it, transformers resizes another way
    transformers = require("transformers", install_extra("hf"))
    name = str(Path(name).expanduser())  # no shell expands a ~ that follows "hf:"
    config = _read(transformers.AutoConfig, name, "configuration")
    if type(config) not in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
        raise ArgumentError(
            f"hf:{name} is a {config.model_type} model, which is not supported by name; that "
            "takes DETR and its relatives. Export any other module with a factory"
        )
    processor = _read(transformers.AutoImageProcessor, name, "image processor", **settings)
    # Plain attention gives a smaller graph than PyTorch's fused one.
    options = {"dtype": "float32", "attn_implementation": "eager", "output_loading_info": True}
    network, report = _read(transformers.AutoModelForObjectDetection, name, "weights", **options)
    if missing := sorted(report["missing_keys"]):
        raise FileError(
            f"hf:{name} lacks {len(missing)} weights of a {type(network).__name__}, such as "
            f"{missing[0]}; export a model that was trained for object detection"
        )
    names = [str(config.id2label.get(label, "N/A")) for label in range(config.num_labels)]
    unnamed = names == [f"LABEL_{label}" for label in range(config.num_labels)]
    return Pipeline(network, processor), [] if unnamed else names, {}
