# tritongen on top of a Triton image: builds with the image's trtexec, and serves with its tritonserver.
#   docker build -f docker/Dockerfile --build-arg BASE=nvcr.io/nvidia/tritonserver:25.06-py3 -t tritongen .
#   docker run --rm --gpus all -v "$PWD:/work" tritongen run model.onnx --server tritonserver
ARG BASE=nvcr.io/nvidia/tritonserver:25.06-py3
FROM ${BASE}

# In an environment of its own, with a Python of its own where the image's is older than 3.11.
ENV UV_PYTHON_INSTALL_DIR=/opt/pythons
COPY pyproject.toml README.md /src/
COPY tritongen /src/tritongen
COPY templates /src/templates
RUN python3 -m pip install --no-cache-dir --target /tmp/uv uv \
    && /tmp/uv/bin/uv venv --python '>=3.11' /opt/tritongen \
    && /tmp/uv/bin/uv pip install --no-cache --compile-bytecode --python /opt/tritongen /src \
    && rm -rf /tmp/uv /src

COPY docker/entrypoint.sh /opt/tritongen/
ENV TRITONGEN_CACHE=/tmp/tritongen
WORKDIR /work
ENTRYPOINT ["/bin/sh", "/opt/tritongen/entrypoint.sh", "/opt/tritongen/bin/tritongen"]
