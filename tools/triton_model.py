"""A model for Triton's Python backend that runs the model.onnx beside it in ONNX Runtime.

It keeps to the rules of Triton's own ONNX Runtime backend: the libraries come from the
configuration, the dims must fit the session's, and requests of equal shapes run as one batch.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


def _dims(tensor: dict[str, Any]) -> list[int]:
    return list(map(int, tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"]))


def _check_dims(tensor: dict[str, Any], shape: list[Any], batched: bool, exact: bool) -> None:
    given = [-1] * batched + _dims(tensor)
    wanted = [extent if isinstance(extent, int) else -1 for extent in shape] or [1]
    if len(given) != len(wanted) or any(
        have != want and (exact or want != -1) for have, want in zip(given, wanted, strict=True)
    ):
        raise ValueError(f"{tensor['name']} is {wanted} in the model and {given} in the config")


def _array(tensor: Any) -> Any:
    # Under NumPy 2, as_numpy() gives wrong numbers without a word.
    return np.from_dlpack(tensor)


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config, folder = json.loads(arguments["model_config"]), Path(__file__).parent
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        for library in config.get("model_operations", {}).get("op_library_filename", []):
            mounted = folder.parents[1] / Path(library).relative_to("/models")
            options.register_custom_ops_library(str(mounted))
        self.session = onnxruntime.InferenceSession(
            folder / "model.onnx", options, ["CPUExecutionProvider"]
        )
        self.inputs = {value.name: value.shape for value in self.session.get_inputs()}
        outputs = {value.name: value.shape for value in self.session.get_outputs()}
        self.batched = config["max_batch_size"] > 0
        for tensor in config["input"]:
            _check_dims(tensor, self.inputs[tensor["name"]], self.batched, exact=False)
        for tensor in config["output"]:
            _check_dims(tensor, outputs[tensor["name"]], self.batched, exact=True)
        self.outputs = [tensor["name"] for tensor in config["output"]]

    def execute(self, requests: list[Any]) -> list[Any]:
        feed = {}
        for name, shape in self.inputs.items():
            parts = [_array(triton.get_input_tensor_by_name(r, name)) for r in requests]
            feed[name] = np.concatenate(parts) if shape else parts[0].reshape(())
        ends = np.cumsum([len(part) for part in parts])
        responses: list[list[Any]] = [[] for _ in requests]
        for name, result in zip(self.outputs, self.session.run(self.outputs, feed), strict=True):
            pieces = np.split(result, ends[:-1]) if self.batched else [np.atleast_1d(result)]
            for response, piece in zip(responses, pieces, strict=True):
                response.append(triton.Tensor.from_dlpack(name, np.array(piece)))
        return [triton.InferenceResponse(output_tensors=tensors) for tensors in responses]
