from . import graph as graph
from . import runtime as runtime
from . import torch as torch
from .api.convert import convert as convert
from .api.export import export as export
from .api.verify import verify as verify
from .engine.building.builder import build as build
from .errors import ArgumentError as ArgumentError
from .errors import DependencyError as DependencyError
from .errors import FileError as FileError
from .errors import MismatchError as MismatchError
from .errors import MissingFileError as MissingFileError
from .errors import OpgraftError as OpgraftError
from .errors import OpgraftWarning as OpgraftWarning
from .operators.base.calling import set_num_threads as set_num_threads
from .operators.fixed_nms.function import fixed_nms as fixed_nms
from .operators.mask_target.function import mask_target as mask_target
from .operators.paste_masks.function import paste_masks as paste_masks
from .operators.pyramid_roi_align.function import pyramid_roi_align as pyramid_roi_align
from .operators.thresholded_relu.function import thresholded_relu as thresholded_relu
from .operators.thresholded_relu.function import thresholded_relu_grad as thresholded_relu_grad
from .runtime.loader import load as load
from .runtime.model import Model as Model
from .support.libraries import ort_include as ort_include
from .support.libraries import ort_library as ort_library
from .support.libraries import tensorrt_library as tensorrt_library

__version__: str
