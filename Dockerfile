# An image for `pytest-fabric manifest` and for the jobs in examples/. The project's tests do not build it.
#
#   docker build -t registry.example.com/fabric:1 .
#
# Acceptance should measure the software that you will train with. To add pytest-fabric to a training image that is
# based on Debian or Ubuntu, and keep its torch and its NCCL plugins:
#
#   docker build -t registry.example.com/fabric:1 --build-arg BASE=YOUR_IMAGE --build-arg TORCH=torch .
#
# On AWS that is the only way, because EFA needs libfabric and the aws-ofi-nccl plugin, which this file does not add.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS base
USER root
# NCCL falls back to TCP without libibverbs and its providers. torch's wheel brings CUDA and NCCL, and the container
# runtime brings the driver.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 \
 && rm -rf /var/lib/apt/lists/*
ARG TORCH=torch==2.13.0
RUN python3 -m pip install --no-cache-dir "${TORCH}"
COPY pyproject.toml README.md LICENSE /tmp/source/
COPY pytest_fabric /tmp/source/pytest_fabric
COPY suites /tmp/source/suites
COPY thresholds /tmp/source/thresholds
RUN python3 -m pip install --no-cache-dir /tmp/source && rm -rf /tmp/source
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /results
CMD ["pytest", "--fabric"]

# `--target ssh` adds what an MPIJob needs. Its pods are new each time, so their host keys cannot be known ahead.
# The keys that installing sshd makes are removed, so that each pod makes its own.
FROM base AS ssh
RUN apt-get update \
 && apt-get install --yes --no-install-recommends openssh-client openssh-server \
 && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
 && mkdir -p /run/sshd \
 && printf 'StrictHostKeyChecking accept-new\nUserKnownHostsFile /tmp/known_hosts\nConnectionAttempts 10\n' \
    > /etc/ssh/ssh_config.d/pytest-fabric.conf

FROM base
