"""Reports a CPU on which ONNX Runtime's quick int8 kernels are wrong for a model."""

from opgraft.runtime.model import Model
from opgraft.verification.runnable import Runnable
from opgraft.verification.standards import Standards
from opgraft.verification.trials import Trial


def saturation(loaded: Model, exact: Runnable, trial: Trial, standards: Standards) -> list[str]:
    """Without VNNI, x86 adds pairs of products in 16 bits. The checks turn those kernels off."""
    quick, right = loaded.run(trial.inputs), exact.run(trial.inputs)
    found = (standards[name].judge(name, quick[name], right[name]) for name in right)
    return [
        f"the model's integer products overflow in ONNX Runtime on this CPU ({difference}), and "
        "the check ran without that fault; to run it here, quantise with reduce_range=True"
        for difference in found
        if not difference.passed
    ][:1]
