"""Shorthands for the tests of checking and of float16."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import opgraft
from tests.helpers import models


def normal(*shape, scale=1.0, seed=0):
    return np.random.default_rng(seed).normal(0, scale, shape).astype(np.float32)


def against(tested, reference, inputs=None, **options):
    reference = models.save(reference, "reference.onnx")
    return opgraft.verify(tested, inputs, onnx_path=reference, device="cpu", **options)


def halved(model, inputs=None, **options):
    """Convert to h.onnx, and return the result and the names of the nodes left in float32."""
    result = opgraft.graph.convert(model, "h.onnx", precision="fp16", inputs=inputs, **options)
    return result, {kept.node for kept in result.kept_fp32}


def really_rounded(model, inputs):
    """ONNX's own evaluator computes in each node's type, and shares nothing with our simulation."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(onnx.load(model) if isinstance(model, str) else model).run(
            None, inputs
        )
