"""Says whether an ArgMax, a TopK or a comparison may choose otherwise, within a tolerance."""

import numpy as np
import onnx_ir as ir

from opgraft.operators.base.arrays import Array
from opgraft.verification import scales

_FLOAT32 = np.dtype(np.float32)


def axis_of(node: ir.Node) -> int:
    return node.attributes.get_int("axis", -1 if node.op_type == "TopK" else 0)


def _prefers_large(node: ir.Node) -> bool:
    return node.op_type != "ArgMin" and node.attributes.get_int("largest") != 0


def ranking_fault(node: ir.Node, picks: Array, scores: Array, tolerance: float) -> str | None:
    top_k = node.op_type == "TopK"
    axis = axis_of(node)
    falling = _prefers_large(node)
    picks = picks if picks.ndim == scores.ndim else np.expand_dims(picks, axis)
    picks, scores = np.moveaxis(picks, axis, -1), np.moveaxis(scores.astype(np.float64), axis, -1)
    if (np.diff(np.sort(picks), axis=-1) == 0).any():
        return "picks one index twice"
    ranks = -scores if falling else scores
    order = np.argsort(ranks)[..., : picks.shape[-1]] if top_k else ranks.argmin(-1, keepdims=True)
    if not node.attributes.get_int("sorted", 1):
        picks = np.take_along_axis(picks, np.take_along_axis(ranks, picks, -1).argsort(), -1)
    scale = scales.scale_of(scores)
    around = scales.centred(scores, scale.counts(scores))
    got, best, height = (
        np.take_along_axis(a, at, -1)
        for a, at in ((scores, picks), (scores, order), (around, order))
    )
    spread = scales.spread_of(scores.reshape(-1, scores.shape[-1]), scale)
    allowed = tolerance * (spread + np.abs(height))
    allowed += scales.rounding_share(_FLOAT32, scores.size, tolerance, 1) * np.abs(best)
    near = np.isfinite(best) & (np.abs(got - best) <= allowed)
    wrong = ~(near | (got == best) | (picks == order))
    if not wrong.any():
        return None
    at = np.unravel_index(wrong.argmax(), wrong.shape)
    return (
        f"picks index {picks[at]}, which scores {got[at]:.6g}, where index {order[at]} scores "
        f"{best[at]:.6g} ({wrong.sum()} wrong)"
    )


def comparing_fault(
    node: ir.Node, answers: Array, a: Array, b: Array, tolerance: float
) -> str | None:
    a, b = np.broadcast_arrays(a.astype(np.float64), b.astype(np.float64))
    test = {"Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less}
    rounding = scales.rounding_share(_FLOAT32, a.size, tolerance, 1)
    allowed = 2 * tolerance * scales.scale_of(a - b).typical + rounding * np.abs(a)
    near = np.isfinite(a) & (np.abs(a - b) <= allowed)
    wrong = (answers != test.get(node.op_type, np.less_equal)(a, b)) & ~near
    if not wrong.any():
        return None
    at = np.unravel_index(wrong.argmax(), wrong.shape)
    return f"gives {answers[at]} for {a[at]:.6g} and {b[at]:.6g} ({wrong.sum()} wrong)"


def leaning_picks(
    node: ir.Node, scores: Array, picks: Array, tolerance: float, lean: Array
) -> Array:
    """Return what the node would pick if each score moved by `lean` times what is allowed."""
    axis = axis_of(node)
    falling = _prefers_large(node)
    rows = np.moveaxis(scores.astype(np.float64), axis, -1)
    spread = scales.spread_of(rows.reshape(-1, rows.shape[-1]), scales.scale_of(rows)) or 1.0
    order = np.argsort((-rows if falling else rows) + lean * tolerance * spread, kind="stable")
    count = picks.size * rows.shape[-1] // rows.size
    return np.moveaxis(order[..., :count], -1, axis).reshape(picks.shape)
