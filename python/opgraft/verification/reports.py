"""What a check returns. `--json` prints these field by field."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from opgraft.verification.comparison import Difference

Progress = Callable[[str, int, int], None]  # (phase, steps done, steps in all)
Rounding = Literal["simulated", "gpu"]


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

    passed: bool  # whether every sample was compared, and was within its tolerance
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
