#!/usr/bin/env bash
# The Dockerfile's steps: steps.sh STEP [ARGUMENTS]
set -euo pipefail

setup=$(dirname "$(readlink -f "$0")")
lock=$setup/requirements.lock
# shellcheck source=docker/pins.env
. "$setup/pins.env"
# The system's certificates, so that a base image with a company's own authority works.
export SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt
export DEBIAN_FRONTEND=noninteractive UV_NO_CACHE=1 UV_HTTP_TIMEOUT=300

fail() {
  echo "error: $*" >&2
  exit 1
}

apt_install() {
  apt-get -qq update
  apt-get -qq install --yes --no-install-recommends "$@"
  rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
}

# install_into ENVIRONMENT ARGUMENTS: installs the locked versions.
install_into() {
  /opt/tools/bin/uv pip install --python "$1/bin/python" --constraints "$lock" \
    --build-constraints "$lock" "${@:2}"
}

build_tools() {
  apt_install ca-certificates g++ python3-dev python3-venv
  python3 -m venv /opt/tools
  /opt/tools/bin/pip install --quiet --no-cache-dir --constraint "$lock" uv
  install_into /opt/tools --group "$setup/pyproject.toml:build"
  cd "$setup"
  PATH=/opt/tools/bin:$PATH cmake -DOPGRAFT_ORT=ON -P OnnxRuntimeHeaders.cmake
}

# python_packages EXTRA...
python_packages() {
  local extras=("$@" triton video)
  # NVIDIA's Python package for TensorRT comes from apt, with its libraries.
  python3 -m venv --system-site-packages /opt/venv
  case $WITH_TORCH in
    1) extras+=(torch hf) ;;
    0) ;;
    *) fail "WITH_TORCH must be 1 or 0, got '$WITH_TORCH'" ;;
  esac
  if [ "$WITH_TORCH" = 1 ] && [ -n "${TORCH_INDEX:-}" ]; then
    install_into /opt/venv --no-deps --default-index "$TORCH_INDEX" torch torchvision
  fi
  install_into /opt/venv --compile-bytecode --requirements "$setup/pyproject.toml" \
    "${extras[@]/#/--extra=}"
}

compile() {
  PATH=/opt/tools/bin:$PATH CMAKE_PREFIX_PATH=$setup/onnxruntime-headers \
    /opt/tools/bin/pip wheel --no-deps --no-build-isolation --wheel-dir /opt/wheel /opt/source
  install_into /opt/venv --no-deps --compile-bytecode --prefix /opt/compiled /opt/wheel/*.whl
}

runtime() {
  apt_install ca-certificates libstdc++6 python3 tini
  install -d -m 1777 /workspace
}

# tensorrt PACKAGE...: apt may take no other version of any TensorRT package, now or in an image
# built on this one. NVIDIA's base images set CUDA_VERSION.
tensorrt() {
  local cuda=${CUDA_VERSION:?is not set; use an nvidia/cuda base image}
  cat >/etc/apt/preferences.d/tensorrt <<EOF
Package: libnvinfer* libnvonnxparsers* python3-libnvinfer* tensorrt*
Pin: version $TENSORRT_VERSION-1+cuda${cuda%.*}
Pin-Priority: 1001

Package: libnvinfer* libnvonnxparsers* python3-libnvinfer* tensorrt*
Pin: version *
Pin-Priority: -1
EOF
  apt_install "$@"
}

tensorrt_runtime() {
  local major=${TENSORRT_VERSION%%.*}
  tensorrt {libnvinfer,libnvinfer-{plugin,vc-plugin,lean},libnvonnxparsers}"$major" python3-libnvinfer
}

# One copy of CUDA's and cuDNN's libraries, from their wheels, serves ONNX Runtime, torch and
# pycuda.
link_cuda_libraries() {
  local packages=(/opt/venv/lib/python3*/site-packages) missing
  printf '%s\n' "${packages[0]}"/nvidia/*/lib >/etc/ld.so.conf.d/opgraft.conf
  ldconfig
  # The driver's own library arrives when the container starts.
  missing=$(ldd "${packages[0]}"/onnxruntime/capi/libonnxruntime_providers_{cuda,tensorrt}.so \
    "${packages[0]}"/pycuda/_driver*.so | awk '/not found/ && $1 != "libcuda.so.1" { print $1 }')
  [ -z "$missing" ] || fail "the image lacks ${missing//$'\n'/, }; check docker/pins.env and the lock"
}

# check PIN...: fails unless what is installed has the pinned versions, and works.
check() {
  for pin in "$@"; do echo "$pin=${!pin}"; done >"$OPGRAFT_PINS"
  # A home of its own, so that root leaves nothing in the users'.
  HOME=$(mktemp -d)
  opgraft doctor
  rm -r "$HOME"
}

"$@"
