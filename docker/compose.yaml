# Exports, builds and runs a model in a mounted folder, then serves it. See docs/deploying.md.
#
#   export WORKSPACE=$PWD RUN_AS=$(id -u):$(id -g)
#   docker compose -f docker/compose.yaml run --rm run
name: opgraft

x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: 1, capabilities: [gpu] }

x-environment: &environment
  ORT_DISABLE_TELEMETRY: ${ORT_DISABLE_TELEMETRY:-1}

x-job: &job
  <<: *gpu
  environment: *environment
  image: opgraft:gpu
  build: { context: .., target: gpu }
  user: ${RUN_AS:?set RUN_AS to your user and group ids, so that the files are yours}
  volumes:
    - type: bind
      source: ${WORKSPACE:?set WORKSPACE to the full path of the folder with your model}
      target: /workspace

services:
  export:
    <<: *job
    command: [export, "${FACTORY:-export/mask_branch.py:small}", -o, out/model.onnx]

  build:
    <<: *job
    # One --shape flag for each dynamic input. The default suits the default factory.
    command: >-
      build out/model.onnx -o out/model.engine
      ${SHAPES:---shape features=1x1x16x14x14:2x6x16x14x14:2x64x16x14x14
      --shape rois=1x1x4:2x6x4:2x64x4 --shape gt_masks=1x1x32x32:2x3x96x128:2x8x256x256
      --shape matches=1x1:2x6:2x64 --shape cls_targets=1x1:2x6:2x64}
    depends_on:
      export: { condition: service_completed_successfully }

  verify:
    <<: *job
    command: [verify, out/model.engine]
    depends_on: &built
      build: { condition: service_completed_successfully }

  run:
    <<: *job
    command: [run, out/model.engine, --inputs, "${INPUTS:-inputs.npz}", -o, out/outputs.npz]
    depends_on: *built

  repository:
    <<: *job
    profiles: [triton]
    # Not the engine, because the default model's loss is a scalar, and Triton's TensorRT backend
    # takes none. docs/deploying.md says how to serve an engine.
    command: [triton, out/model.onnx, -o, out/models, --name, model]
    depends_on:
      export: { condition: service_completed_successfully }

  triton:
    <<: *gpu
    profiles: [triton]
    image: nvcr.io/nvidia/tritonserver:26.04-py3
    command:
      - tritonserver
      - --model-repository=/models
    environment: *environment
    volumes:
      - { type: bind, source: "${WORKSPACE}/out/models", target: /models, read_only: true }
    # Triton has no authentication, so it listens on this host only.
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001", "127.0.0.1:8002:8002"]
    shm_size: 1g
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://localhost:8000/v2/health/ready"]
      interval: 10s
      start_period: 5m
    depends_on:
      repository: { condition: service_completed_successfully }
