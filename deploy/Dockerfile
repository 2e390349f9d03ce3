# From the root of the checkout:
#   docker build -f deploy/Dockerfile -t inferlane .
#   docker build -f deploy/Dockerfile -t inferlane:cuda --target cuda .
ARG PYTHON=3.11

FROM python:${PYTHON}-slim AS wheel
WORKDIR /src
COPY pyproject.toml README.md ./
COPY service service
COPY generated generated
COPY clients/python clients/python
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM python:${PYTHON}-slim AS base
ARG EXTRAS=otel,s3
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(echo /wheel/*.whl)[${EXTRAS}]" \
    && useradd --uid 10001 --no-create-home --home-dir /tmp inferlane
# Caches go under HOME, so /tmp is all that must be writable.
ENV HOME=/tmp PYTHONDONTWRITEBYTECODE=1 INFERLANE_HOST=0.0.0.0
EXPOSE 8000 8001 8002
ENTRYPOINT ["inferlane"]
CMD ["serve", "/models"]

# torch's wheel brings the CUDA libraries, and the container runtime brings the driver.
FROM base AS cuda
ARG PACKAGES="torch onnxruntime-gpu"
RUN pip install --no-cache-dir ${PACKAGES}
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

FROM base AS cpu
ARG PACKAGES="onnxruntime"
RUN pip install --no-cache-dir ${PACKAGES}
USER 10001
