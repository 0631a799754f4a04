"""How a detector is exported: alone, or inside a module of the user's."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from opgraft.detection import inputs
from opgraft.detection.models.detector import OUTPUTS, Detector, folded_copy
from opgraft.detection.models.family import eval_copy, family_name, family_of
from opgraft.detection.models.preprocessing import check_images, image_size
from opgraft.errors import ArgumentError
from opgraft.exporter.dynamic_shapes.dimensions import Dimensions
from opgraft.exporter.module.example import Example
from opgraft.exporter.module.reference import Reference
from opgraft.exporter.pipeline import Draft, MakeJudge, ModuleRecipe, user_checks
from opgraft.exporter.size_check import SizeCheck
from opgraft.exporter.tracing import Tracer
from opgraft.inputs.files.paths import find_images
from opgraft.inputs.images.decoding import read_photograph, with_channels
from opgraft.onnx_model.metadata import detector as stored
from opgraft.onnx_model.metadata.detector import Detections, ImageInput
from opgraft.onnx_model.metadata.size_limits import Limits
from opgraft.operators.base.arrays import Array
from opgraft.operators.base.nodes import MODULE_KEY
from opgraft.verification.reports import Progress

MOST_PHOTOGRAPHS = 16
# A check keeps several copies of each image and of its masks, so larger images are shrunk.
_MOST_PIXELS = 2**21
_MOST_MASK_VALUES = 2**24


def input_form(detector: Detector) -> ImageInput:
    return stored.UINT8_INPUT if detector.pixels == "uint8" else stored.FLOAT_INPUT


def _shrunk(batch: Tensor, detector: Detector) -> Tensor:
    family, size = detector.family, image_size(batch)
    most = _MOST_PIXELS
    if family.mask_size and detector.masks != "crops":
        most = min(most, _MOST_MASK_VALUES // family.thresholds(detector.model).detections_per_img)
    if math.prod(size) <= most:
        return batch
    # At the model's own size and with its own filter, it sees what it would have seen.
    wanted = family.resized_size(detector.model, *size)
    if smooth := wanted is None or math.prod(wanted) > most:
        height, width = (max(int(side * math.sqrt(most / math.prod(size))), 1) for side in size)
        wanted = height, width
    planes = batch if batch.is_floating_point() else batch.permute(0, 3, 1, 2)
    planes = functional.interpolate(planes, wanted, mode="bilinear", antialias=smooth)
    return planes if batch.is_floating_point() else planes.permute(0, 2, 3, 1).contiguous()


class Images:
    """The images that a detector is checked on, as batches in the form of its input."""

    def __init__(self, detector: Detector, *given: Any, shrink: bool = True) -> None:
        """Each of `given` is a batch, an image, a path, a list of those, or None for samples."""
        self._detector, self._shrink = detector, shrink
        self.notes: list[str] = []
        self.origin = ""  # in words, if they are photographs that were read here
        self.batches = [batch for part in given for batch in self._read(part)]

    def _read(self, given: Any) -> list[Tensor]:
        if isinstance(given, Mapping) and given.keys() == {"images"}:
            given = given["images"]
        if given is None:
            self.origin = "the sample photographs"
            return [self._from_pixels(pixels) for pixels in inputs.sample_photographs()]
        if isinstance(given, str | os.PathLike):
            given = [given]
        if not (isinstance(given, list | tuple) and given):
            return [self._from_array(given)]
        if all(isinstance(part, str | os.PathLike) for part in given):
            return self._read_files([file for path in given for file in find_images(path)])
        if not all(getattr(image, "ndim", None) == 3 for image in given):
            return [batch for part in given for batch in self._read(part)]
        images = [self._from_array(image[None]) for image in given]
        sizes = dict.fromkeys(image.shape for image in images)
        return [torch.cat([image for image in images if image.shape == size]) for size in sizes]

    def _read_files(self, paths: Sequence[os.PathLike[str]]) -> list[Tensor]:
        """All are read, so that a broken one is noticed."""
        self.origin = "the given photographs"
        chosen = set(np.linspace(0, len(paths) - 1, MOST_PHOTOGRAPHS).round().tolist())
        if len(chosen) < len(paths):
            self.notes.append(
                f"only {len(chosen)} of the {len(paths)} photographs were compared, spread evenly; "
                "`opgraft verify` can run the file on all of them"
            )
        photographs = enumerate(map(read_photograph, paths))
        return [self._from_pixels(pixels) for index, pixels in photographs if index in chosen]

    def _from_pixels(self, pixels: Array) -> Tensor:
        frames = torch.tensor(with_channels(pixels, self._detector.family.channels, []))
        frames = _shrunk(frames[None], self._detector) if self._shrink else frames[None]
        return self._from_array(input_form(self._detector).from_rgb(frames.numpy()))

    def _from_array(self, given: Any) -> Tensor:
        batch: Tensor = torch.as_tensor(given.copy()) if isinstance(given, np.ndarray) else given
        check_images(batch, self._detector.family.channels, self._detector.pixels)
        if not len(batch):
            raise ArgumentError(
                "the batch has no images; give one in which the model finds objects"
            )
        batch = batch.detach().to("cpu", torch.float32 if batch.is_floating_point() else None)
        return _shrunk(batch, self._detector) if self._shrink else batch


def _describe(detector: Detector, form: ImageInput | None, names: Mapping[str, str]) -> Detections:
    """`names` has the file's name for each of the detector's outputs that it returns."""
    family = detector.family
    record = Detections(
        input=form,
        mask_kind=detector.masks,
        mask_size=family.mask_size or 1,
        score_threshold=max(float(family.thresholds(detector.model).score_thresh), 0.0),
        class_names=detector.class_names,
        classes=family.classes,
        background=family.background,
    )
    return record.model_copy(update=names)


def _store_images(draft: Draft, form: ImageInput, frames: Sequence[Array]) -> None:
    images = [np.moveaxis(frame, 2, 0) / np.float32(255) for frame in frames]
    draft.model.metadata_props[stored.IMAGES_KEY] = stored.describe_images(form.name, images)
    draft.stored_images = len(images)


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
        most, outputs = self._family.thresholds(self.model).detections_per_img, {}
        for name in (name for name in OUTPUTS if name in results[0]):
            first = results[0][name]
            outputs[name] = first.new_zeros(len(results), most, *first.shape[1:])
            for rows, found in zip(outputs[name], results, strict=True):
                rows[: len(found[name])] = found[name]
        if "masks" in outputs and self._masks == "binary":
            outputs["masks"] = outputs["masks"] >= 0.5
        return outputs | {"counts": torch.tensor([len(found["boxes"]) for found in results])}


class DetectorRecipe:
    """Traces a folded copy, and holds it to what the model's own library computes."""

    def __init__(
        self, module: nn.Module, images: Any, dynamic_shapes: Any, checks: Any, store_images: bool
    ) -> None:
        model, options = module, {}
        if isinstance(module, Detector):
            model = module.model
            options = {name: getattr(module, name) for name in ("masks", "class_names", "pixels")}
        # A new one, because the model may have been changed since it was wrapped.
        self._detector = detector = Detector(model, **options)
        checks = list(checks) if isinstance(checks, Iterator) else checks
        given = [images] if isinstance(checks, list | tuple) and not checks else [images, checks]
        self._images = Images(detector, *given, shrink=dynamic_shapes is None)
        self._form, self._store = input_form(detector), store_images
        traced = Detector(folded_copy(model).to("cpu", torch.float32), **options)
        self.example = Example(traced, self._images.batches[0])
        if dynamic_shapes is None:
            axes = zip((0, *self._form.size_axes), ("batch", "height", "width"), strict=True)
            dynamic_shapes = {self._form.name: dict(axes)}
        self.dimensions = Dimensions(self.example, dynamic_shapes)
        self.original: Example | None = Example(Original(detector), self.example.tensors)

    def draft(self, tracer: Tracer, make_judge: MakeJudge, progress: Progress) -> Draft:
        example, dimensions, first = self.example, self.dimensions, self.example.tensors[0]
        reference, own = tracer.reference, dimensions.sizes([first])
        # Traced at size 1, an axis is easily taken for one that broadcasts.
        grown = {name: max(size, 2) for name, size in own.items()}
        traced = tracer.trace([first.new_zeros(dimensions.shapes(grown)[0])])
        model = traced.model
        names = {name: name for name in reference.example.expected}
        record = _describe(self._detector, self._form, names)
        model.metadata_props[stored.KEY] = record.model_dump_json()
        # Modules go by their names in the user's model.
        for notes in (node.metadata_props for node in model.graph.all_nodes()):
            if MODULE_KEY in notes:
                notes[MODULE_KEY] = notes[MODULE_KEY].removeprefix("model.")

        rules = [*dimensions.declared, *((">=", name, 1) for name in own)]
        limits = Limits(dimensions.axes(), tuple(dict.fromkeys(rules)))
        draft = Draft(model, [reference.example], limits, self._images.notes)
        frames = inputs.first_frames(self._form, (batch.numpy() for batch in self._images.batches))
        if judge := make_judge(model):
            others = list(user_checks(tracer, self._images.batches[1:]))
            draft.trials += [trial for trial, _ in others]
            if self._images.origin and not any(t.expected["counts"].any() for t in draft.trials):
                raise ArgumentError(
                    f"the model finds nothing in {self._images.origin}, so the export cannot be "
                    "checked; pass photographs of its own kind of objects as `inputs`"
                )
            target = inputs.DetectorInput(judge.runnable, self._form)
            source = inputs.DetectorImages(target, frames, "the images")

            def fill(shapes: Sequence[Sequence[int]]) -> Iterator[list[Tensor]]:
                yield example.tensors_from(source.fill({self._form.name: tuple(shapes[0])}))

            check = SizeCheck(tracer, traced, judge, progress, fill)
            checks = [(reference.example, own), *others]
            draft.limits = target.limits = check.find_branches(limits, checks)
            draft.notes += check.notes
            for label, feed in source.variations():
                draft.trials.append(reference.trial(label, example.tensors_from(feed)))
        if self._store:
            _store_images(draft, self._form, frames)
        return draft


def _form_of(name: str, given: Array, received: Array) -> ImageInput | None:
    """Find the form in which an input becomes the RGB frames that a detector received."""
    if given.ndim != 4 or given.dtype not in (np.float32, np.uint8):
        return None
    for last, white, bgr in itertools.product((False, True), (255, 1), (False, True)):
        fields = {"channels_last": last, "white": white, "bgr": bgr}
        form = ImageInput.model_validate({"name": name, "dtype": given.dtype.name, **fields})
        frames = form.to_rgb(given)
        if frames.shape == received.shape and np.allclose(frames, received, 0, 1e-3):
            return form
    return None


def _same(a: Tensor, b: Tensor) -> bool:
    alike = a.shape == b.shape and a.is_floating_point() == b.is_floating_point()
    return alike and bool(((a == b) | (a != a)).all())


class HolderRecipe(ModuleRecipe):
    """Exports a module like any other. If it returns a `Detector`'s outputs, the file says so."""

    def __init__(
        self, module: nn.Module, given: Any, dynamic_shapes: Any, checks: Any, store_images: bool
    ) -> None:
        super().__init__(module, given, dynamic_shapes, checks)
        self._store = store_images

    def _find_record(self, reference: Reference) -> Detections | None:
        calls: list[tuple[Detector, Array, dict[str, Tensor]]] = []

        def note_call(detector: Detector, images: Tensor) -> dict[str, Tensor]:
            found = Detector._detect(detector, images)
            pixels = (images if images.dtype == torch.uint8 else images.float()).numpy(force=True)
            copies = {name: value.cpu().clone() for name, value in found.items()}
            calls.append((detector, input_form(detector).to_rgb(pixels), copies))
            return found

        # A hook would miss a subclass's call of `super().forward`.
        with contextlib.ExitStack() as stack:
            for layer in self.example.module.modules():
                if isinstance(layer, Detector):
                    vars(layer)["_detect"] = functools.partial(note_call, layer)
                    stack.callback(vars(layer).pop, "_detect", None)
            trial = reference.trial("example", self.example.tensors)
        returned = {name: torch.as_tensor(value) for name, value in trial.expected.items()}
        for detector, frames, found in calls:
            names = {
                role: name
                for role, value in found.items()
                for name in sorted(returned, key=role.__eq__)  # the same name wins
                if _same(value, returned[name])
            }
            if names.keys() >= {"boxes", "scores", "labels", "counts"}:
                forms = (_form_of(name, given, frames) for name, given in trial.inputs.items())
                return _describe(detector, next(filter(None, forms), None), names)
        return None

    def draft(self, tracer: Tracer, make_judge: MakeJudge, progress: Progress) -> Draft:
        if record := self._find_record(tracer.reference):
            self.metadata = {stored.KEY: record.model_dump_json()}
        draft = super().draft(tracer, make_judge, progress)
        if self._store and record and (form := record.input):
            example = draft.trials[0].inputs[form.name]
            _store_images(draft, form, inputs.first_frames(form, [example]))
        return draft


def is_detector(module: nn.Module) -> bool:
    """A subclass with a `forward` of the user's own is exported like any other module."""
    forward = getattr(getattr(module, "forward", None), "__func__", None)
    if isinstance(module, Detector):
        return forward is Detector.forward
    owner = getattr(forward, "__module__", "").partition(".")[0]
    return bool(family_name(module)) and owner in ("torchvision", "opgraft")


def holds_detector(module: nn.Module) -> bool:
    return any(isinstance(layer, Detector) for layer in module.modules())


def _refuse(name: str, model: nn.Module, *_: Any) -> None:
    if not is_detector(model):
        family_of(model)  # which says that it overrides `forward`
    raise ArgumentError(
        f"the module calls torchvision's {type(model).__name__} as {name!r}, which cannot be "
        "traced; wrap that in opgraft.torch.Detector, or export it alone"
    )


def refusing_unwrapped(module: nn.Module) -> contextlib.ExitStack:
    """Stop as soon as torchvision's own detection code runs. torch takes minutes to fail on it."""
    wrapped = [layer.model for layer in module.modules() if isinstance(layer, Detector)]
    hooks = contextlib.ExitStack()
    for name, model in module.named_modules():
        if family_name(model) and model not in wrapped:
            # A forward of the user's own may well call nothing but the layers.
            part = model if is_detector(model) else getattr(model, "rpn", None)
            if part is not None:
                refuse = functools.partial(_refuse, name, model)
                hooks.enter_context(part.register_forward_pre_hook(refuse))
    return hooks
