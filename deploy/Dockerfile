# From the root of a clone: docker build -f deploy/Dockerfile -t foveate:0.2.0 .
# vLLM and DeepSpeed compile kernels as they run, so the image keeps the CUDA toolkit.
# Its version is that of cuda-toolkit in constraints.txt, which torch was built with.
FROM nvidia/cuda:13.0.3-devel-ubuntu24.04

# Triton compiles its launchers with a C compiler and Python's headers.
# NCCL needs libibverbs and its providers for InfiniBand and RoCE, and silently uses TCP without.
# KubeRay's probes call wget, and the cluster launcher calls rsync and ssh.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        build-essential python3.12-dev python3.12-venv \
        ibverbs-providers ibverbs-utils libibverbs1 \
        ca-certificates openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/foveate
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH
COPY deploy/constraints.txt deploy/
RUN python3.12 -m venv /opt/venv \
    && pip install --no-cache-dir --constraint deploy/constraints.txt setuptools uv wheel

# The dependencies come before the code, so that a change of the code does not build them again.
COPY pyproject.toml README.md LICENSE ./
RUN uv pip install --no-cache --compile-bytecode --constraints deploy/constraints.txt \
        --requirements pyproject.toml --extra all
# causal-conv1d is compiled here, against the torch above. That needs no GPU, but takes a while.
ARG LINEAR_ATTENTION=yes
RUN if [ "${LINEAR_ATTENTION:?}" != no ]; then CAUSAL_CONV1D_FORCE_BUILD=TRUE \
        uv pip install --no-cache --compile-bytecode --constraints deploy/constraints.txt \
        --requirements pyproject.toml --extra linear-attention --no-build-isolation; fi

COPY foveate foveate
COPY orchestrator orchestrator
COPY actors actors
COPY workers workers
RUN uv pip install --no-cache --compile-bytecode --no-build-isolation --no-deps .

COPY configs configs
COPY deploy deploy
# The token itself is never in the image, and Ray does not start without one.
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_JOB_STOP_WAIT_TIME_S=600
WORKDIR /root
