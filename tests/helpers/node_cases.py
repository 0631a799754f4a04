"""The onnx package's own tests of each operator, as far as plain ONNX Runtime passes them."""

import functools
import importlib
import pkgutil
import random
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from onnx.backend.test.case import node as suite

MODULES = tuple(
    sorted(module.name for module in pkgutil.walk_packages(suite.__path__, f"{suite.__name__}."))
)
# The sample always has the kinds of value, and of input, that are easiest to get wrong.
_ALWAYS = [
    "identity",
    "optionalhaselement",
    "resize",
    "sequenceinsert",
    "string_split",
    "if_",
    "gathernd",
    "label_encoder",
]


class NodeCase(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: dict
    outputs: dict  # what plain ONNX Runtime gives


def _value(value):
    if isinstance(value, list):
        return [_value(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def assert_close(actual, expected, rtol=0.0, atol=0.0):
    if isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, rtol, atol)
    elif expected is None:
        assert actual is None
    else:
        assert actual.shape == expected.shape
        if expected.dtype.kind in "OU":
            assert actual.tolist() == expected.tolist()
        else:
            assert actual.dtype == expected.dtype
            np.testing.assert_allclose(actual, expected, rtol, atol)


def _passed(case):
    given, expected = (_value(list(values)) for values in case.data_sets[0])
    graph, options = case.model.graph, ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    inputs = {value.name: array for value, array in zip(graph.input, given, strict=False)}
    try:
        session = ort.InferenceSession(
            case.model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
        results = session.run(None, inputs)
        assert_close(results, expected, case.rtol, case.atol)
    except Exception:
        return None
    return NodeCase(
        case.name,
        case.model,
        inputs,
        dict(zip((v.name for v in graph.output), results, strict=True)),
    )


@functools.cache
def of_module(module):
    """Importing a module computes its cases, and appends them to one list."""
    start = len(suite._NodeTestCases)
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        importlib.import_module(module)
        return tuple(filter(None, map(_passed, suite._NodeTestCases[start:])))


def everything():
    return [case for module in MODULES for case in of_module(module)]


def sample(operators=12, each=3):
    """A few cases of a few operators, the same on every run."""
    rng = random.Random(0)
    # These compute their expected results in Python loops, for seconds.
    quick = [
        m
        for m in MODULES
        if not any(word in m for word in ("pool", "attention", "loss", "softmaxcross"))
    ]
    chosen = {m for m in MODULES if m.rpartition(".")[2] in _ALWAYS} | set(
        rng.sample(quick, operators)
    )
    return [
        case
        for found in map(of_module, sorted(chosen))
        for case in rng.sample(found, min(each, len(found)))
    ]
