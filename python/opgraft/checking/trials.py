"""Holds a model to results that were computed elsewhere."""

from collections.abc import Mapping
from dataclasses import dataclass

from opgraft.checking.comparison import TOLERANCES, Outputs
from opgraft.checking.verification import compare_with_ties, on_cpu
from opgraft.errors import OpgraftError
from opgraft.graph import tensors
from opgraft.graph.storage import Source
from opgraft.ops.arrays import Array


@dataclass(frozen=True)
class Trial:
    label: str
    inputs: Mapping[str, Array]
    expected: Outputs


class Judge:
    """Runs one model on the CPU, on any number of trials."""

    def __init__(self, source: Source, tolerance: float | None = None, tf32: bool = False) -> None:
        self._source, self._model = source, on_cpu(source)
        self._tolerance = (
            tolerance or TOLERANCES["tf32" if tf32 else tensors.precision(source.model)]
        )

    def fault(self, trial: Trial) -> str | None:
        """Say how the model departs from the trial, if it does."""
        try:
            actual = self._model.run(trial.inputs)
        except OpgraftError as error:
            return str(error)
        found = compare_with_ties(
            self._source, trial.inputs, actual, trial.expected, self._tolerance
        )
        return next((str(difference) for difference in found if not difference.passed), None)
