"""Full TensorRT. Its plan is the ONNX model that it parsed, with the profiles and the flags."""

from tests.doubles.tensorrt.building import *  # noqa: F403
from tests.doubles.tensorrt.common import *  # noqa: F403
from tests.doubles.tensorrt.running import *  # noqa: F403

__version__ = "10.16.1.11"
