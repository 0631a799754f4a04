# Every target sets up what it needs, in a Python environment inside this folder.
PYTHON ?= python3
VENV ?= .venv
# onnxruntime-gpu overwrites onnxruntime, so the GPU checks have an environment of their own.
GPU_VENV ?= .venv-gpu
WERROR ?= OFF
ARGS ?=

BIN := $(VENV)/bin
RTX := $(if $(filter x86_64,$(shell uname -m)),rtx,cpu)
CXX_SOURCES = $(shell find plugins tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# $(call install,ENVIRONMENT,EXTRAS,MORE ARGUMENTS). Only changed sources are compiled again.
install = PATH="$(abspath $1)/bin:$$PATH" $1/bin/python -m pip install --quiet --no-build-isolation \
	--editable ".[$2]" $3 -Cbuild-dir=$1/build -Ccmake.define.OPGRAFT_WERROR=$(WERROR)

.PHONY: demo quick test lint format reference bench stress gpu-check wheel image image-test lock develop prerequisites clean

demo: $(VENV)/ready
	@echo "Installing and compiling. The first time takes a minute or two."
	@$(call install,$(VENV),cpu$(comma)$(RTX))
	$(BIN)/opgraft demo $(ARGS)

# Fast tests, for use while editing Python. They run on what `make develop` last compiled.
QUICK = $(addprefix tests/,inputs verification runtime/test_load.py runtime/test_values.py \
	conversion/test_convert.py onnx_model/test_storage.py engine/test_runner.py cli/test_run.py \
	detection/test_evaluate.py) --ignore tests/verification/test_detectors.py

quick: $(VENV)/ready
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal $(QUICK) $(ARGS)

test: develop
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: develop
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: develop
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	@$(BIN)/clang-format -i $(CXX_SOURCES)

reference: develop
	$(BIN)/python -m tools.reference

bench: develop
	@# A peer only. Without its dependencies it has no telemetry.
	-@$(BIN)/python -m pip install --quiet --no-deps openvino
	$(BIN)/python -m benchmarks $(ARGS)

stress: develop
	$(BIN)/python -m pytest -m stress --durations 0 $(ARGS)

gpu-check:
	@nvidia-smi -L 2>/dev/null | grep ^GPU || { echo "gpu-check needs a GPU, and nvidia-smi lists \
	none. Use a machine with an NVIDIA GPU and driver, and give containers --gpus all." >&2; exit 1; }
	@$(MAKE) --no-print-directory $(GPU_VENV)/ready
	$(call install,$(GPU_VENV),gpu$(comma)$(RTX)$(comma)torch$(comma)triton,--group test)
	@# These may be impossible to install here. The report then lists their stages as not run.
	-$(GPU_VENV)/bin/python -m pip install --quiet pycuda
	-. docker/pins.env && $(GPU_VENV)/bin/python -m pip install --quiet "tensorrt-cu13==$$TENSORRT_VERSION"
	$(GPU_VENV)/bin/python tools/gpu_check.py $(ARGS)

wheel: $(VENV)/ready
	$(BIN)/python -m pip install --quiet build
	$(BIN)/python -m build

image:
	$(PYTHON) docker/images.py build $(ARGS)

image-test:
	$(PYTHON) docker/images.py test $(ARGS)

lock: $(VENV)/ready
	$(BIN)/python -m pip install --quiet uv
	PATH="$(abspath $(BIN)):$$PATH" docker/lock.sh $(ARGS)

develop: $(VENV)/ready
	@echo "Installing and compiling. The first time downloads PyTorch, which is several GB."
	@$(call install,$(VENV),cpu$(comma)$(RTX)$(comma)torch$(comma)triton,--group test --group lint)
	@# Where Python may not cache bytecode, each process of the tests would compile it again.
	@$(BIN)/python -m compileall -q python

comma := ,

%/ready: pyproject.toml | prerequisites
	@$(PYTHON) -m venv $* || { echo "Python's venv module is missing: apt-get install python3-venv" >&2; exit 1; }
	@$*/bin/python -m pip install --quiet "pip>=25.1"
	@$*/bin/python -m pip install --quiet --group build
	@# The script names nvcc where there is a GPU and no toolkit.
	@$*/bin/python cmake/build_backend.py | xargs -r $*/bin/python -m pip install --quiet
	@touch $@

prerequisites:
	@command -v $(firstword $(CXX)) >/dev/null || { echo "opgraft needs a C++17 compiler, and \
	'$(CXX)' was not found. Install g++ (apt-get install g++), or set CXX." >&2; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { echo "opgraft \
	needs Python 3.11 or newer. Install it, or name it: make PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -c 'import os, sys, sysconfig; sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' \
	|| { echo "Python's headers are missing. Install them (apt-get install python3-dev)." >&2; exit 1; }

clean:
	rm -rf build dist out
