"""`opgraft predict`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opgraft.cli import options
from opgraft.cli.options import argument, option
from opgraft.cli.output.display import progress_bar, say
from opgraft.cli.output.json_document import Failure, fail, of_error
from opgraft.errors import OpgraftError


def predict(
    model: Path = options.MODEL,
    sources: list[Path] = argument("SOURCE...", "Images, videos or folders of them."),
    output: Path = options.output("FOLDER", "Where to write results.jsonl and the copies."),
    min_score: float = option("The lowest score to keep.", default=0.5, min=0, max=1),
    device: options.Device = options.DEVICE,
    threads: int | None = options.THREADS,
    plugins: list[Path] | None = options.PLUGINS,
    allow_host_code: bool = options.HOST_CODE,
) -> object:
    """Find objects in images and videos, and draw them on a copy of each."""
    from opgraft.detection import saving
    from opgraft.detection.inference import open_predictor

    loading = {"device": device, "threads": threads, "allow_host_code": allow_host_code}
    frames, objects, failures = Counter[Path | None](), Counter[str](), list[Failure]()

    def report_error(error: OpgraftError) -> None:
        failures.append(of_error(error))
        fail(failures[-1])

    def reported(stream: Iterator[Any]) -> Iterator[Any]:
        for found in stream:
            frames[found.source] += 1
            objects.update(found.names)
            place = "" if found.frame is None else f", frame {found.frame}"
            progress(f"{found.source.name}{place}", len(frames) + len(failures), len(copies))
            yield found

    with open_predictor(model, min_score, plugins=plugins or (), **loading) as predictor:
        copies = saving.plan_copies(sources, output)
        with progress_bar() as progress:
            saving.save_all(reported(predictor.stream(copies, report_error)), copies, output)
    results = output / saving.RESULTS if frames else None
    if frames:
        counts = ", ".join(f"{count} {name}" for name, count in objects.most_common())
        say(f"found with a score of at least {min_score:g}: {counts or 'nothing'}")
        say(f"wrote {results} and drawn copies of {len(frames)} of {len(copies)} files")
    report = {"results": results, "sources": len(frames), "frames": frames.total()}
    return report | {"objects": objects, "failures": failures}
