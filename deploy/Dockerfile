# From the repository root: docker build -f deploy/Dockerfile -t hopool:0.2.0 .
# Add --build-arg EXTRA=pretrained for PyTorch. Its wheels include CUDA, so a GPU needs only the host's driver.
FROM python:3.15-slim AS build
RUN pip install --no-cache-dir uv==0.14.0
WORKDIR /source
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY pipeline pipeline
ARG EXTRA
ENV UV_PROJECT_ENVIRONMENT=/opt/hopool
RUN uv sync --locked --no-editable --no-cache --compile-bytecode ${EXTRA:+--extra $EXTRA}

FROM python:3.15-slim
COPY --from=build /opt/hopool /opt/hopool
RUN useradd --create-home --uid 1000 hopool
USER 1000
WORKDIR /home/hopool
# Numba compiles the kernels on first use, for the CPU of the host that runs the container.
ENV PATH=/opt/hopool/bin:$PATH NUMBA_CACHE_DIR=/tmp/numba MPLCONFIGDIR=/tmp/matplotlib
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["hopool", "--help"]
