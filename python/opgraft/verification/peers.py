"""Baselines that have outputs and no inner values: another engine, and saved results."""

from functools import cached_property

from opgraft.errors import ArgumentError, OpgraftError
from opgraft.inputs.files.results import Origin, origin_of
from opgraft.inputs.samples import Run
from opgraft.onnx_model.passes import rounding
from opgraft.runtime.model import Model
from opgraft.verification.baselines import Baseline, standards_between
from opgraft.verification.comparison import Difference, Outputs
from opgraft.verification.expectations import Expectations
from opgraft.verification.runnable import Runnable
from opgraft.verification.standards import Standards
from opgraft.verification.subjects import Subject
from opgraft.verification.tallies import NOT_FINITE, Tally
from opgraft.verification.trials import Trial, differences


class _ResultsBaseline(Baseline):
    def __init__(self, subject: Subject, name: str, tolerance: float | None) -> None:
        self._subject, self._name, self._tolerance = subject, name, tolerance
        self._by_origin: dict[Origin, Standards] = {}
        self._tallies: dict[str, Tally] = {}

    def _trial(self, run: Run, expected: Outputs, origin: Origin) -> Trial:
        if origin not in self._by_origin:
            self._by_origin[origin] = standards_between(
                self._subject, self._subject.graph, origin, self._tolerance
            )
        self.standards = self._by_origin[origin]
        for name in expected.keys() & self.standards.keys():
            self._tallies.setdefault(name, Tally()).add(expected[name])
        return Trial(run.label, run.feed, expected)

    @cached_property
    def _twin(self) -> Runnable:
        """The engine's ONNX model, on the CPU."""
        graph = rounding.widened(self._subject.graph, rounded=False)
        return Runnable(graph, self._subject.source.path)

    def differences(self, trial: Trial, actual: Outputs, tested: Runnable) -> list[Difference]:
        found = differences(trial, actual, self.standards, tested if tested.shows_cheaply else None)
        if tested.shows_cheaply or self._subject.is_opaque or all(d.passed for d in found):
            return found
        # Neither side shows its choices. A tie is one between each of them and the engine's graph.
        try:
            between = self._twin.run(trial.inputs)
        except OpgraftError:
            return found
        own = Trial(trial.label, trial.inputs, between)
        first = {d.name: d for d in differences(own, actual, self.standards, tested, self._twin)}
        second = {d.name: d for d in differences(trial, between, self.standards, self._twin)}

        def excused(direct: Difference) -> Difference:
            legs = first.get(direct.name, direct), second.get(direct.name, direct)
            tied = all(d.passed for d in legs) and any(d.ties or d.sensitive for d in legs)
            return max(legs, key=lambda d: d.ties + d.sensitive) if tied else direct

        return [direct if direct.passed else excused(direct) for direct in found]

    @property
    def nothing_is_finite(self) -> bool:
        return all(tally.flaw == NOT_FINITE for tally in self._tallies.values())

    def warnings(self, failed: bool) -> list[str]:
        found = [
            f"output {name!r} is {tally.flaw} in {self._name}, which proves nothing; check it with "
            "other inputs"
            for name, tally in self._tallies.items()
            if "NaN" in (tally.flaw or "")
        ]
        if failed and self._subject.is_opaque:
            found.append(
                "the engine's ONNX model was not found, so no tie was excused; name it with --onnx"
            )
        return found

    def scope(self) -> tuple[list[str], list[str]]:
        unknown = [
            f"whether output {name!r} follows the inputs: it was {tally.flaw}"
            for name, tally in self._tallies.items()
            if tally.flaw
        ]
        return [f"it agrees with {self._name}"], unknown


class EngineBaseline(_ResultsBaseline):
    def __init__(self, subject: Subject, engine: Model, name: str, tolerance: float | None) -> None:
        super().__init__(subject, name, tolerance)
        self._engine, self.description = engine, f"{name}, on {engine.runtime}"
        ours, theirs = ({spec.name for spec in side.outputs} for side in (subject, engine))
        if ours != theirs:
            raise ArgumentError(
                f"only one of the model and {name} has the output {min(ours ^ theirs)!r}; name an "
                "engine with the same inputs and outputs"
            )

    def trial(self, run: Run) -> Trial:
        return self._trial(run, self._engine.run(run.feed), origin_of(self._engine))


class SavedBaseline(_ResultsBaseline):
    """`images` says how they are prepared now."""

    def __init__(
        self, subject: Subject, saved: Expectations, images: list[str], tolerance: float | None
    ) -> None:
        super().__init__(subject, saved.name, tolerance)
        self._saved, self._images, self.description = saved, tuple(images), saved.name

    def trial(self, run: Run) -> Trial:
        expected, origin = self._saved.read(run)
        if origin.runtime and not self._by_origin:
            self.description += f", computed in {origin.precision} on {origin.runtime}"
        return self._trial(run, expected, origin)

    def warnings(self, failed: bool) -> list[str]:
        found = super().warnings(failed) + [
            f"output {name!r} is not in {self._name}, so it was not compared; save it with `run`"
            for name in sorted(self._saved.absent)
        ]
        earlier = {origin.images for origin in self._by_origin} - {self._images, ()}
        if failed and earlier:
            found.append(
                f"{self._name} came from images that were prepared otherwise "
                f"({'; '.join(min(earlier))}); give the same --normalize and --resize"
            )
        return found
