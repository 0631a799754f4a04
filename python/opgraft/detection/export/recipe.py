"""What `opgraft.export` does differently for a detector."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from opgraft.detection.models.detector import OUTPUTS, Detector
from opgraft.detection.models.families import family_name, family_of
from opgraft.detection.models.folding import eval_copy
from opgraft.detection.models.preprocessing import check_images, to_float
from opgraft.errors import ArgumentError, OpgraftError
from opgraft.exporter.draft import Draft, user_checks
from opgraft.exporter.dynamic_shapes.dimensions import Dimensions
from opgraft.exporter.module.example import Example
from opgraft.exporter.module.isolation import Snapshot
from opgraft.exporter.module.reference import Reference
from opgraft.exporter.tracing.trace import Tracer
from opgraft.onnx_model.metadata import detector as detections
from opgraft.onnx_model.metadata import detector as example_images
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.operators.base.nodes import MODULE_KEY


class Original(nn.Module):
    """The library's own implementation, with the input and the outputs of a `Detector`."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        # A copy, since torchvision keeps what it infers in its first call.
        self.model: Any = eval_copy(detector.model).to("cpu", torch.float32)
        self._family, self._masks = detector.family, detector.masks

    @torch.no_grad()
    def forward(self, images: Tensor) -> dict[str, Tensor]:
        results = self._family.run_original(self.model, images, paste=self._masks != "crops")
        most, outputs = self._family.max_detections(self.model), {}
        for name in filter(results[0].__contains__, OUTPUTS):
            first = results[0][name]
            outputs[name] = first.new_zeros(len(results), most, *first.shape[1:])
            for rows, found in zip(outputs[name], results, strict=True):
                rows[: len(found[name])] = found[name]
        if "masks" in outputs and self._masks == "binary":
            outputs["masks"] = outputs["masks"] >= 0.5
        return outputs | {"counts": torch.tensor([len(found["boxes"]) for found in results])}


_INPUT = "images"


def _batches(given: Any, detector: Detector) -> list[Tensor]:
    """Take images as a `Detector` does, or listed as for torchvision. Each size is a batch."""
    if isinstance(given, Mapping) and given.keys() == {_INPUT}:
        given = given[_INPUT]
    if isinstance(given, list | tuple) and given:
        if not all(getattr(image, "ndim", None) == 3 for image in given):
            return [batch for part in given for batch in _batches(part, detector)]
        images = [_batches(image[None], detector)[0] for image in given]
        sizes = dict.fromkeys(image.shape for image in images)
        return [torch.cat([image for image in images if image.shape == size]) for size in sizes]
    batch = torch.as_tensor(given.copy()) if isinstance(given, np.ndarray) else given
    check_images(batch, detector.family.channels, detector.pixels)
    if not len(batch):
        raise ArgumentError("the batch has no images; give one in which the model finds objects")
    return [batch.detach().to("cpu", torch.float32 if detector.pixels == "float" else None)]


class DetectorPlan:
    """A folded copy is traced, and it is held to what torchvision's own code computes."""

    def __init__(self, detector: Detector, images: Any, dynamic_shapes: Any, checks: Any) -> None:
        from opgraft.detection.models.folding import folded_copy  # which needs torchvision

        self._detector = detector
        self._input = (
            detections.UINT8_INPUT if detector.pixels == "uint8" else detections.FLOAT_INPUT
        )
        checks = list(checks) if isinstance(checks, Iterator) else checks
        none = isinstance(checks, list | tuple) and not checks
        self._batches = _batches(images, detector) + ([] if none else _batches(checks, detector))
        self.example = Example(folded_copy(detector).to("cpu", torch.float32), self._batches[0])
        axes = dict(zip((0, *self._input.size_axes), ("batch", "height", "width"), strict=True))
        wanted = {_INPUT: axes} if dynamic_shapes is None else dynamic_shapes
        self.dimensions = Dimensions(self.example, wanted)

    def reference(self, example: Example, state: Snapshot) -> Reference:

        original = Example(Original(self._detector), example.tensors)
        return Reference(original, state, is_plain=True)

    def _second_shape(self, limits: Limits) -> Tensor | None:
        """Crop an example, since a detector finds nothing in made-up images."""
        first = self._batches[0]
        if self._input.channels_last:
            return None
        wanted = (1 if len(first) > 1 else 2, 0, first.shape[2] * 7 // 8, first.shape[3] * 3 // 4)
        sizes = {r.name: max(wanted[r.axis], 1) for r in self.dimensions.requests if r.axis != 1}
        allowed = limits.nearest_sizes(self.dimensions.sizes([first]) | sizes)
        if not allowed or (shape := self.dimensions.shapes(allowed)[0]) == list(first.shape):
            return None
        crop = first[0, :, : shape[2], : shape[3]].numpy()
        return torch.from_numpy(example_images.as_batch([crop], shape))

    def _declare(self, model: onnx.ModelProto) -> None:
        detector, mask_size = self._detector, self._detector.family.mask_size
        declared = detections.Detections(
            masks="masks" if mask_size else None,
            mask_kind=detector.masks,
            mask_size=mask_size or 1,
            score_threshold=max(detector.family.score_threshold(detector.model), 0),
            input=self._input,
            classes=detector.family.classes,
            background=detector.family.background,
            class_names=detector.class_names,
        )
        model.metadata_props.add(key=detections.KEY, value=declared.model_dump_json())
        # Modules go by their names in the user's model.
        for entry in (entry for node in model.graph.node for entry in node.metadata_props):
            if entry.key == MODULE_KEY:
                entry.value = entry.value.removeprefix("model.")

    def draft(self, reference: Reference, tracer: Tracer, verify: bool, store: bool) -> Draft:
        dimensions, first = self.dimensions, self._batches[0]
        # Traced at size 1, an axis is easily taken for one that broadcasts.
        grown = {name: max(size, 2) for name, size in dimensions.sizes([first]).items()}
        traced = tracer.trace([first.new_zeros(dimensions.shapes(grown)[0])])
        self._declare(traced.model)
        filled = [(">=", name, 1) for name in dimensions.axes()]
        limits = Limits(dimensions.axes(), tuple(dict.fromkeys([*dimensions.declared, *filled])))
        trials = [reference.example]
        if verify:
            if (second := self._second_shape(limits)) is not None:
                trials.append(reference.trial("second shape", [second]))
            others = user_checks(self.example, dimensions, reference, self._batches[1:])
            trials += [trial for trial, _ in others]
        images = [image.numpy() for batch in self._batches for image in to_float(batch)]
        if images := images[: example_images.MOST_IMAGES * store]:
            stored = example_images.describe_images(_INPUT, images)
            traced.model.metadata_props.add(key=example_images.IMAGES_KEY, value=stored)
        return Draft(traced.model, trials, limits, stored_images=len(images))


def _is_torchvisions(module: nn.Module) -> bool:
    forward = getattr(getattr(module, "forward", None), "__func__", None)
    return bool(family_name(module) and forward and forward.__module__.startswith("torchvision."))


def plan(module: nn.Module, images: Any, dynamic_shapes: Any, checks: Any) -> DetectorPlan | None:
    """A module with a `forward` of the user's own is exported like any other."""
    if isinstance(module, Detector) and type(module).forward is Detector.forward:
        # The model may have been changed since it was wrapped.
        again = Detector(
            module.model, masks=module.masks, class_names=module.class_names, pixels=module.pixels
        )
        return DetectorPlan(again, images, dynamic_shapes, checks)
    if _is_torchvisions(module):
        return DetectorPlan(Detector(module), images, dynamic_shapes, checks)
    return None


class _Untraceable(OpgraftError):
    """Its arguments are a detector's name in the module, and the detector."""


@contextlib.contextmanager
def refusing_unwrapped(module: nn.Module) -> Iterator[None]:
    """Stop as soon as torchvision's own detection code runs. torch takes minutes to fail on it."""

    def stop(name: str, model: nn.Module, *_: Any) -> None:
        raise _Untraceable(name, model)

    wrapped = [layer.model for layer in module.modules() if isinstance(layer, Detector)]
    try:
        with contextlib.ExitStack() as hooks:
            for name, model in module.named_modules():
                if family_name(model) and model not in wrapped:
                    # A forward of the user's own may well call nothing but the layers.
                    part = model if _is_torchvisions(model) else getattr(model, "rpn", None)
                    if part is not None:
                        hook = functools.partial(stop, name, model)
                        hooks.enter_context(part.register_forward_pre_hook(hook))
            yield
    except _Untraceable as found:
        name, model = found.args
    else:
        return
    family_of(model)
    raise ArgumentError(
        f"the module calls torchvision's {type(model).__name__} as {name!r}, which cannot be "
        "traced; wrap that in opgraft.torch.Detector, or export it alone"
    )
