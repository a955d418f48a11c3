# A Ray head, a Ray worker or the command line, on CPUs or GPUs. From the repository's root:
#
#   docker build --file docker/Dockerfile --tag distseq:0.1.0 .
#
# BASE is a Debian or Ubuntu whose python3 is 3.11 or later. torch brings its own CUDA libraries.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

USER root
# ssh and rsync are for Ray's cluster launcher, and wget is for health probes.
# Ubuntu has a user 1000 already, and Debian's login shell, which Ray's tools use, resets PATH.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates openssh-client python3-venv rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && if taken=$(id -un 1000 2>/dev/null); then userdel "$taken"; fi \
    && useradd --uid 1000 --create-home --shell /bin/bash distseq \
    && install --directory --owner distseq --group distseq /opt/venv /opt/distseq /shared /home/distseq/.ray \
    && echo 'export PATH=/opt/venv/bin:$PATH' >/etc/profile.d/distseq.sh

# A number, because Kubernetes cannot tell from a name that it is not root.
USER 1000
ENV HOME=/home/distseq \
    PATH=/opt/venv/bin:$PATH \
    LANG=C.UTF-8 \
    PYTHONUNBUFFERED=1 \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_JOB_STOP_WAIT_TIME_S=60

# The dependencies have a layer of their own, so that a change to the source does not install them again.
# TORCH_INDEX_URL is an index with another build of torch, such as the CPU one. PACKAGES are further requirements.
ARG TORCH_INDEX_URL=
ARG PACKAGES=
WORKDIR /opt/distseq
COPY pyproject.toml constraints.txt ./
RUN python3 -m venv /opt/venv \
    && if [ -n "$TORCH_INDEX_URL" ]; then \
        pip install --no-cache-dir --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX_URL" torch; \
    fi \
    && python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        >requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt $PACKAGES

COPY README.md LICENSE ./
COPY distseq distseq
COPY jobs jobs
RUN pip install --no-cache-dir --no-deps . && pip check

# No ENTRYPOINT: KubeRay, the cluster launcher and compose each bring their own command.
WORKDIR /home/distseq
CMD ["distseq", "--help"]
