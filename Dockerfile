# Two targets: `gpu`, the default, and `cpu`. What they share is in docker/steps.sh, and the
# versions are in docker/pins.env. Dependencies have stages of their own, so that a source edit
# reinstalls none of them.

ARG CUDA_RELEASE=13.2.0
ARG GPU_BUILD_BASE=docker.io/nvidia/cuda:${CUDA_RELEASE}-devel-ubuntu24.04
ARG GPU_BASE=docker.io/nvidia/cuda:${CUDA_RELEASE}-base-ubuntu24.04
ARG CPU_BASE=docker.io/library/debian:trixie-slim


FROM ${CPU_BASE} AS cpu-dependencies
COPY docker/steps.sh docker/pins.env docker/requirements.lock pyproject.toml /opt/setup/
COPY cmake/OnnxRuntimeHeaders.cmake cmake/FetchHeaders.cmake cmake/fetch_headers.py /opt/setup/
RUN bash /opt/setup/steps.sh build_tools
ARG WITH_TORCH=1
# PyPI's PyTorch brings several GB of CUDA libraries that this image has no use for.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN bash /opt/setup/steps.sh python_packages cpu rtx

FROM cpu-dependencies AS cpu-build
COPY . /opt/source
RUN OPGRAFT_CUDA=OFF OPGRAFT_TENSORRT=OFF bash /opt/setup/steps.sh compile

FROM ${CPU_BASE} AS cpu
COPY docker/steps.sh docker/pins.env /opt/setup/
RUN bash /opt/setup/steps.sh runtime
COPY --from=cpu-dependencies /opt/venv /opt/venv
COPY --from=cpu-build /opt/compiled /opt/venv
# HOME and USER are for user ids that /etc/passwd does not list.
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp USER=opgraft OPGRAFT_PINS=/etc/opgraft-pins.env
ENV ORT_DISABLE_TELEMETRY=1
# Downloaded weights stay in the mounted folder, so that the next container finds them.
ENV TORCH_HOME=/workspace/.cache/torch HF_HOME=/workspace/.cache/huggingface
RUN bash /opt/setup/steps.sh check ONNXRUNTIME_VERSION TENSORRT_RTX_VERSION
ARG VERSION
ARG REVISION
LABEL org.opencontainers.image.title="opgraft" \
      org.opencontainers.image.description="Exports and runs ONNX models, and builds TensorRT-RTX engines" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.version="${VERSION}" \
      org.opencontainers.image.revision="${REVISION}"
USER 1000:1000
WORKDIR /workspace
# As process 1, Python would ignore SIGTERM.
ENTRYPOINT ["tini", "--", "opgraft"]
CMD ["--help"]


FROM ${GPU_BUILD_BASE} AS gpu-dependencies
COPY docker/steps.sh docker/pins.env docker/requirements.lock pyproject.toml /opt/setup/
COPY cmake/OnnxRuntimeHeaders.cmake cmake/FetchHeaders.cmake cmake/fetch_headers.py /opt/setup/
RUN bash /opt/setup/steps.sh build_tools
RUN bash /opt/setup/steps.sh tensorrt libnvinfer-headers-dev
ARG WITH_TORCH=1
RUN bash /opt/setup/steps.sh python_packages gpu pycuda

FROM gpu-dependencies AS gpu-build
COPY . /opt/source
RUN OPGRAFT_CUDA=ON OPGRAFT_TENSORRT=ON bash /opt/setup/steps.sh compile

FROM ${GPU_BASE} AS gpu
COPY docker/steps.sh docker/pins.env /opt/setup/
RUN bash /opt/setup/steps.sh runtime
RUN bash /opt/setup/steps.sh tensorrt_runtime
COPY --from=gpu-dependencies /opt/venv /opt/venv
COPY --from=gpu-build /opt/compiled /opt/venv
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp USER=opgraft OPGRAFT_PINS=/etc/opgraft-pins.env
ENV ORT_DISABLE_TELEMETRY=1
# Downloaded weights stay in the mounted folder, so that the next container finds them.
ENV TORCH_HOME=/workspace/.cache/torch HF_HOME=/workspace/.cache/huggingface
RUN bash /opt/setup/steps.sh link_cuda_libraries
RUN bash /opt/setup/steps.sh check ONNXRUNTIME_VERSION TENSORRT_VERSION
ARG VERSION
ARG REVISION
LABEL org.opencontainers.image.title="opgraft" \
      org.opencontainers.image.description="Exports ONNX models, and builds and runs TensorRT engines" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.version="${VERSION}" \
      org.opencontainers.image.revision="${REVISION}"
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["tini", "--", "opgraft"]
CMD ["--help"]
