"""Sends one .npz file to a model on Triton: client.py MODEL in.npz -o out.npz [--url HOST:PORT]"""

import argparse
import json
import sys
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

import opgraft
from opgraft.inputs.files.arrays import read_arrays, write_arrays
from opgraft.onnx_model.tensors import TensorSpec
from opgraft.operators.base.arrays import Array
from opgraft.runtime.model import check_input_names, prepare_input
from opgraft.support import files
from opgraft.triton.config import SCALARS_PARAMETER

TIMEOUT_SECONDS = 60


def _without_axes(config: Any) -> dict[str, int]:
    """Return the rank in the model of each tensor that travels with one more axis, of size 1.

    Triton has no scalars, so a scalar travels as (1,), and a batch of scalars as (B, 1).
    """
    listed = config.parameters.get(SCALARS_PARAMETER)
    ranks = dict.fromkeys(json.loads(listed.string_value), 0) if listed else {}
    for tensor in (*config.input, *config.output):
        if tensor.HasField("reshape") and not tensor.reshape.shape:
            ranks[tensor.name] = 1
    return ranks


def _spec(tensor: Any, rank: int | None) -> TensorSpec:
    shape = tuple(None if extent < 0 else extent for extent in tensor.shape)
    return TensorSpec(tensor.name, np.dtype(triton_to_np_dtype(tensor.datatype)), shape[:rank])


def _received(array: Array, rank: int | None) -> Array:
    if array.dtype == object:
        array = np.strings.decode(array.astype(bytes), "utf-8")
    return array.reshape(array.shape[:rank])


def infer(url: str, model: str, arrays: dict[str, Array]) -> dict[str, Array]:
    """Take and return arrays in the model's own shapes, as `opgraft run` does."""
    with triton.InferenceServerClient(url) as client:
        metadata = client.get_model_metadata(model, client_timeout=TIMEOUT_SECONDS)
        ranks = _without_axes(client.get_model_config(model, client_timeout=TIMEOUT_SECONDS).config)
        specs = [_spec(tensor, ranks.get(tensor.name)) for tensor in metadata.inputs]
        check_input_names(specs, arrays)
        inputs = []
        for tensor, spec in zip(metadata.inputs, specs, strict=True):
            given = np.asarray(arrays[spec.name])
            if spec.name in ranks and given.shape[ranks[spec.name] :] == (1,):
                given = given[..., 0]  # already shaped for the journey
            # The same rule as `opgraft run`: no value changes on the way.
            array = prepare_input(spec, given, on_conversion=print)
            array = array[..., None] if spec.name in ranks else array
            if tensor.datatype == "BYTES":
                array = array.astype(object)
            inputs.append(triton.InferInput(spec.name, array.shape, tensor.datatype))
            inputs[-1].set_data_from_numpy(array)
        result = client.infer(model, inputs, client_timeout=TIMEOUT_SECONDS)
    return {t.name: _received(result.as_numpy(t.name), ranks.get(t.name)) for t in metadata.outputs}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Send one .npz file to a model on Triton.")
    parser.add_argument("model")
    parser.add_argument("inputs")
    parser.add_argument("-o", "--output", required=True)
    parser.add_argument("--url", default="localhost:8001", help="the server's gRPC address")
    arguments = parser.parse_args()
    try:
        with files.job():
            sample = read_arrays(arguments.inputs)
            files.check_writable(arguments.output)
            write_arrays(arguments.output, infer(arguments.url, arguments.model, sample))
    except InferenceServerException as error:
        sys.exit(f"error: {error}; check --url, the model's name and the server's log")
    except opgraft.OpgraftError as error:
        sys.exit(f"error: {error}")
