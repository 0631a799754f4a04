#!/usr/bin/env bash
# Writes requirements.lock from pyproject.toml and pins.env. Versions that still fit stay as they
# are; pass --upgrade to move them all.
set -euo pipefail
cd "$(dirname "$0")/.."
. docker/pins.env

# The `tensorrt` extra is left out, since the image gets TensorRT from apt.
printf '%s\n' uv "onnxruntime==$ONNXRUNTIME_VERSION" "onnxruntime-gpu==$ONNXRUNTIME_VERSION" \
  "tensorrt-rtx-cu13==$TENSORRT_RTX_VERSION" "torch==$TORCH_VERSION" \
  "torchvision==$TORCHVISION_VERSION" |
  uv pip compile --quiet - pyproject.toml --group build --python-version 3.12 \
    --extra={cpu,gpu,rtx,pycuda,triton,hf,video} \
    --python-platform x86_64-manylinux_2_39 --no-annotate --custom-compile-command "make lock" \
    --output-file docker/requirements.lock "$@"
