"""The layout of sequences, maps and optionals in an .npz file, as the manual describes it."""

import numpy as np


def _array(value):
    if isinstance(value, dict):
        return np.rec.fromarrays([list(value), list(value.values())], names="key,value")
    array = np.asarray(value)
    if array.dtype.kind == "O":
        return array.astype(str)
    if array.dtype.isbuiltin == 2:  # one of ml_dtypes
        return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    return array


def flattened(values):
    arrays = {}
    for name, value in values.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            arrays[name] = np.stack(list(map(_array, value)))
        elif isinstance(value, list) and value and isinstance(value[0], np.ndarray):
            arrays |= {f"{name}[{index}]": _array(item) for index, item in enumerate(value)}
        elif value is not None:
            arrays[name] = _array(value)
    return arrays
