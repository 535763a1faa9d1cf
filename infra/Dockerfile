# One image for a Ray head, a worker and the MLflow server. Build from the repository's root:
#   docker build -f infra/Dockerfile --target cpu  -t tilewright:cpu  .
#   docker build -f infra/Dockerfile --target cuda -t tilewright:cuda .
# Every node of a cluster needs the same Python and Ray, so both stages start from this one.
FROM python:3.11-slim-bookworm AS base
ARG RAY_VERSION=2.61.0
# KubeRay's probes call wget, and the cluster launcher calls rsync.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ocl-icd-libopencl1 rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray \
    && install -d -o ray -g ray /data
COPY pyproject.toml README.md /src/
COPY library /src/library
COPY pipeline /src/pipeline
RUN pip install --no-cache-dir "/src[onnx,opencl]" "ray[default]==${RAY_VERSION}" boto3 psycopg2-binary "mlflow[auth]"
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    MLFLOW_DISABLE_TELEMETRY=true \
    DO_NOT_TRACK=true
WORKDIR /home/ray

# pycuda compiles against the CUDA toolkit. Only its wheel goes into the worker's image.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS toolkit

FROM python:3.11-bookworm AS pycuda
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
ENV CUDA_ROOT=/usr/local/cuda PATH=/usr/local/cuda/bin:$PATH LIBRARY_PATH=/usr/local/cuda/lib64/stubs
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels pycuda

# The driver comes from the host, through NVIDIA's container runtime.
FROM base AS cuda
COPY --from=pycuda /wheels /wheels
COPY --from=toolkit /usr/local/cuda/lib64/libcurand.so.10 /usr/local/lib/
RUN pip install --no-cache-dir /wheels/*.whl "/src[cuda]" && ldconfig
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER ray
CMD ["tilewright", "targets"]

FROM base AS cpu
USER ray
CMD ["tilewright", "targets"]
