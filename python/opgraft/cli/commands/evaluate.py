"""`opgraft evaluate`."""

import functools
import json
import math
from pathlib import Path
from typing import Any

import typer

from opgraft.cli import options
from opgraft.cli.options import argument, option
from opgraft.cli.output.display import formatted, progress_bar, say, table
from opgraft.cli.output.json_document import Failure, fail
from opgraft.errors import MismatchError

_TITLES = {"box_ap": "box AP", "mask_ap": "mask AP", "keypoint_ap": "keypoint AP"}


def _show(models: list[Path], found: list[Any]) -> None:
    def figure(scores: Any, metric: str) -> str:
        return formatted(getattr(scores, metric), ".4f")

    metrics = [metric for metric in _TITLES if any(figure(one, metric) for one in found)]
    columns = [(number, metric) for metric in metrics for number in range(len(found))]
    titles = [_TITLES[m] + (f" {n + 1}" if len(found) > 1 else "") for n, m in columns]
    classes = found[0].per_class
    rows = [[name, *(figure(found[n].per_class[name], m) for n, m in columns)] for name in classes]
    table(["class", *titles], rows)
    say("")
    totals = (
        [number, path, *(figure(one, metric) for metric in metrics), f"{one.ms_per_image:.1f}"]
        for number, (path, one) in enumerate(zip(models, found, strict=True), 1)
    )
    table(["", "model", *(_TITLES[metric] for metric in metrics), "ms per image"], totals)


def evaluate(
    models: list[Path] = argument("MODEL...", "Detectors: ONNX files or engines."),
    annotations: Path = option("A COCO annotation file.", "FILE", default=...),
    images: Path = option("The folder of its images.", "FOLDER", default=...),
    max_drop: float | None = option(
        "Fail if a later model has this much less than the first.", "AP", min=0, max=1
    ),
    results: Path | None = option(
        "Save COCO's result file. Later models add -2, -3 to its name.", "FILE"
    ),
    device: options.Device = options.DEVICE,
    threads: int | None = options.THREADS,
    plugins: list[Path] | None = options.PLUGINS,
    allow_host_code: bool = options.HOST_CODE,
) -> object:
    """Measure the average precision of detectors on annotated images."""
    if max_drop is not None and (len(models) < 2 or math.isnan(max_drop)):
        raise typer.BadParameter("it needs a number, and two models", param_hint="--max-drop")
    from opgraft.detection.evaluation import Dataset
    from opgraft.support import files

    files.check_all_readable(models, "model")
    dataset, found, paths = Dataset(annotations, images), [], []
    if results:
        later = (results.with_stem(f"{results.stem}-{n + 1}") for n in range(1, len(models)))
        files.check_outputs(*(paths := [results, *later]))
    loading = {"device": device, "threads": threads, "allow_host_code": allow_host_code}
    with progress_bar() as progress:
        for number, model in enumerate(models):
            step = functools.partial(progress, f"evaluating {model}")
            found.append(dataset.evaluate(model, step, plugins=plugins or (), **loading))
            if paths:
                files.write_bytes(paths[number], json.dumps(found[-1].results).encode())
    _show(models, found)
    rows = []
    for model, scores in zip(models, found, strict=True):
        drop = found[0].drop_to(scores)
        if max_drop is not None and drop > max_drop:
            loss = f"{model} loses {drop:.4f} of AP against {models[0]}"
            fail(Failure(MismatchError.kind, f"{loss}, and --max-drop is {max_drop:g}"))
        figures = {name: value for name, value in vars(scores).items() if name != "results"}
        rows.append({"model": model, "drop": drop} | figures)
    return {"models": rows}
