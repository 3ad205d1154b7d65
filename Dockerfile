# Torch brings its own CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# Triton builds its launcher at run time, against Python.h.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev python3 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --uid 10001 --no-create-home --home-dir /cache quantwire \
    && install -d -o quantwire -g quantwire /cache /run/quantwire
ENV PATH=/opt/venv/bin:$PATH

# The dependencies take gigabytes and seldom change, so they get a layer of their own.
WORKDIR /opt/quantwire
COPY pyproject.toml constraints.txt ./
RUN grep '^torch==' constraints.txt > torch.txt
# PyPI's torch is built for CUDA 13. For an older driver or card, name PyTorch's index of a CUDA 12 build.
ARG TORCH_INDEX=""
RUN python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
extras = p["optional-dependencies"]; print(*p["dependencies"], *extras["local"], *extras["server"], *extras["tracing"], sep="\n")' > all.txt \
    && grep -v '^quantwire' all.txt > requirements.txt \
    && if [ -n "$TORCH_INDEX" ]; then pip install --no-cache-dir --index-url "$TORCH_INDEX" -r torch.txt; fi \
    && pip install --no-cache-dir -c constraints.txt -r requirements.txt

COPY README.md ./
COPY clients clients
COPY kernels kernels
COPY protocol protocol
COPY service service
RUN pip install --no-cache-dir --no-deps .

# GKE mounts the driver at LD_LIBRARY_PATH, and does not run ldconfig.
ENV QUANTWIRE_HOST=0.0.0.0 \
    HOME=/cache \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=180s CMD ["python", "-c", \
    "import http.client as h, os, ssl, sys; at = '127.0.0.1', int(os.getenv('QUANTWIRE_PORT', 8000)); c = h.HTTPSConnection(*at, context=ssl._create_unverified_context()) if os.getenv('QUANTWIRE_SSL_CERTFILE') else h.HTTPConnection(*at); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]
# The exec form, so that SIGTERM reaches the server.
ENTRYPOINT ["quantwire-server"]
