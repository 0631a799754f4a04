from collections.abc import Mapping, Sequence
from typing import Any

_Attributes = Mapping[str, Sequence[int] | Sequence[float] | str]
_Layouts = Sequence[tuple[int, Sequence[int]]]

CUDA_VERSION: str
CUDA_ARCHITECTURES: str
ORT_HEADERS_VERSION: str
TENSORRT_HEADERS_VERSION: str

class MaskTargetOptions:
    def __init__(self, attributes: _Attributes, /) -> None: ...
    def attributes(self) -> dict[str, list[float]]: ...

class ThresholdedReluOptions:
    def __init__(self, attributes: _Attributes, /) -> None: ...
    def attributes(self) -> dict[str, list[float]]: ...

def mask_target_shape(options: MaskTargetOptions, layouts: _Layouts, /) -> list[int]: ...
def check_outputs_fit_in_memory(shape: Sequence[int], /) -> None: ...
def prefer_huge_pages(address: int, size: int, /) -> None: ...
def copy(target: int, source: int, size: int, threads: int, /) -> None: ...
def to_dlpack(
    address: int, shape: Sequence[int], type: tuple[int, int], device: int, owner: object, /
) -> Any: ...
def from_dlpack(
    capsule: object, /
) -> tuple[int, list[int], list[int], tuple[int, int], object]: ...
def mask_target(
    options: MaskTargetOptions,
    layouts: _Layouts,
    addresses: Sequence[int],
    check: bool,
    threads: int,
    stream: int | None,
) -> None: ...
def thresholded_relu(
    type: int,
    count: int,
    x: int,
    y: int,
    threshold: float,
    value: float,
    threads: int,
    stream: int | None,
) -> None: ...
def thresholded_relu_grad(
    type: int,
    count: int,
    x: int,
    dy: int,
    dx: int,
    threshold: float,
    threads: int,
    stream: int | None,
) -> None: ...
def round_to_type(value: float, type: int, /) -> float: ...
def cpu_level() -> str: ...
def cpu_levels() -> list[str]: ...
