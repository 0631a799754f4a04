"""What a check returns. `--json` prints these field by field."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Feed = Mapping[str, Any]  # inputs by name
Outputs = Mapping[str, Any]
Progress = Callable[[str, int, int], None]  # (phase, steps done, steps in all)
Rounding = Literal["simulated", "gpu"]
WitnessName = Literal["float64 run", "tied choice", "unstable value"]


@dataclass(frozen=True)
class Difference:
    """The comparison of one output. Its worst element uses the most of its allowance."""

    name: str  # the output's name
    passed: bool  # whether it is within its tolerance, or has a witness
    error: float = 0.0  # how far off the worst element is
    index: tuple[int, ...] | None = None  # where that element is
    actual: float | None = None  # its value
    expected: float | None = None  # the reference's value
    allowed: float = 0.0  # how far off it may be
    wrong: int = 0  # how many elements are further off than they may be
    ties: int = 0  # elements that differ only because of a tied choice
    problem: str | None = None  # a fault in words, such as another shape
    precision: str | None = None  # the lowest on the way to this output
    tolerance: float | None = None  # what this output was held to
    cosine: float | None = None  # the cosine similarity, with each row's mean taken off
    top1: float | None = None  # the share of rows whose largest element is in the same place
    sensitive: int = 0  # elements that the reference moves as far under rounding noise
    compared: bool = True  # False: its values are random
    paired: int | None = None  # how many of a detector's detections agree with their partners
    unpaired: int | None = None  # how many of them do not
    used: float | None = None  # the share of the allowance, where no single element shows it
    witnesses: tuple[WitnessName, ...] = ()  # why differences beyond the tolerance were accepted

    @property
    def share(self) -> float:
        """How much of its allowance the worst element uses."""
        if self.used is not None:
            return self.used
        if self.problem or self.error > self.allowed == 0:
            return math.inf
        return self.error / self.allowed if self.error else 0.0

    def __str__(self) -> str:
        if self.problem or self.index is None:
            return f"{self.name}: {self.problem or 'no difference'}"
        if self.actual is None or self.expected is None:
            return f"{self.name}: off by {self.error:.3g} at {list(self.index)}"
        return (
            f"{self.name}: {self.actual:.6g} against {self.expected:.6g} at {list(self.index)}, "
            f"off by {self.error:.3g} where {self.allowed:.3g} is allowed ({self.wrong} wrong)"
        )


@dataclass(frozen=True)
class Case:
    """The comparison on one set of inputs."""

    label: str  # the inputs, in words
    shapes: dict[str, tuple[int, ...]]  # each input's shape
    outputs: list[Difference]  # one for each output

    @property
    def failures(self) -> list[Difference]:
        return [output for output in self.outputs if not output.passed]


@dataclass(frozen=True)
class Layer:
    """One node's result, beside the reference's value of the same name."""

    node: str  # the node's name
    op_type: str  # its operator
    module: str | None  # its PyTorch module, where the export recorded it
    value: str  # the name of its result
    error: float  # the root mean square of the difference, over that of the reference
    inherited: float  # the largest error among the node's inputs
    peak: float  # the reference's largest finite magnitude
    event: Literal["overflow", "underflow", "shape"] | None = None  # what is plainly wrong with it

    def __str__(self) -> str:
        where = f"node {self.node!r} ({self.op_type}{f' in {self.module}' if self.module else ''})"
        what = {
            "overflow": f"overflows: it is not finite where the reference reaches {self.peak:.3g}",
            "underflow": f"underflows: it gives 0 where the reference reaches {self.peak:.3g}",
            "shape": "gives another shape than the reference",
            None: f"adds most of the error: from {self.inherited:.2g} to {self.error:.2g}",
        }
        return f"{where} {what[self.event]}"


@dataclass(frozen=True)
class Unchecked:
    """A sample that could not be compared."""

    input: str  # the file
    kind: str  # the error's `kind`
    error: str  # its message


@dataclass(frozen=True)
class Report:
    """What `verify` found. A failed comparison raises nothing, so look at `passed`."""

    passed: bool  # whether every sample was within its tolerance, and that showed something
    tested: str  # what was run, in words
    reference: str  # what it was compared with
    tolerance: float  # the widest of the outputs' tolerances
    cases: list[Case]  # one for each set of inputs
    rounding: Rounding | None = None  # whether half precision was "simulated" or a "gpu" rounded it
    shown: list[str] = field(default_factory=list)  # what a pass means here
    not_shown: list[str] = field(default_factory=list)  # what a pass cannot show here
    warnings: list[str] = field(default_factory=list)  # anything that weakens the check
    culprit: Layer | None = None  # the node that is most at fault
    layers: list[Layer] = field(default_factory=list)  # every node, if they were compared
    preparation: list[str] = field(default_factory=list)  # what was done to images
    unchecked: list[Unchecked] = field(default_factory=list)  # files that could not be used
