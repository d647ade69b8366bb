# One image for the head and the workers. From the root of the checkout:
#   docker build --file cluster/deploy/Dockerfile --tag REGISTRY/tidetune:0.3.0 .
# PyTorch's wheels include the CUDA libraries, so a host needs only NVIDIA's driver and toolkit.
FROM python:3.14-slim-trixie

# Ray's cluster launcher needs ssh and rsync, and KubeRay's health probes need wget.
# Debian removes superseded versions, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

# Dependencies are gigabytes, and change less often than the code: install them in a separate layer.
ARG RAY_VERSION=2.61.0
WORKDIR /opt/tidetune
COPY pyproject.toml .
RUN python -c "import tomllib; \
print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    > requirements.txt \
    && pip install --no-cache-dir --requirement requirements.txt "ray==${RAY_VERSION}"
COPY . .
RUN pip install --no-cache-dir --no-deps . \
    && useradd --create-home --uid 1000 tidetune \
    && install --directory --owner tidetune --mode 700 /home/tidetune/.ray

# User 1000 also owns the files that the cluster launcher mounts from an Ubuntu host.
USER 1000
ENV HOME=/home/tidetune \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_worker_niceness=0
WORKDIR /home/tidetune
CMD ["tidetune", "--help"]
