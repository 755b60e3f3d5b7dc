# The GPU runtime. CUDA's libraries come as wheels, so the host needs only NVIDIA's driver and
# container toolkit. docs/gpu.md says how to run it.
FROM python:3.14-slim

# nvJPEG's hardware decoders load the driver's video library.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video \
    XDG_CACHE_HOME=/cache \
    CUPY_CACHE_DIR=/cache/cupy \
    CUDA_CACHE_PATH=/cache/cuda \
    NUMBA_CACHE_DIR=/cache/numba

COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
COPY engine /source/engine
COPY export /source/export
COPY models /source/models
COPY benchmarks /source/benchmarks
# Any --user can write to each cache, whichever user ran the image first.
RUN pip install --no-cache-dir "/source[tensorrt]" && rm -r /source \
    && mkdir -m 1777 /cache /cache/cupy /cache/cuda /cache/numba /cache/stainline

USER nobody
VOLUME /cache
ENTRYPOINT ["stainline"]
