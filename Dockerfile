# For GPU hosts, and it runs on the CPU where there is none. CUDA, cuDNN and TensorRT come from NVIDIA's wheels,
# so the host supplies only the driver. See docs/docker.md.

# Any glibc image with Python 3.11+ and its venv module.
ARG BASE=docker.io/library/python:3.12-slim
FROM ${BASE}

# Separated by commas: tensorrt (which includes cuda), cuda, heic, parquet. Empty for a CPU image.
ARG EXTRAS=tensorrt

ENV PATH=/opt/venv/bin:$PATH

# The dependencies have a layer of their own, which a change to the source does not rebuild.
COPY pyproject.toml constraints.txt /src/
COPY app/version.py /src/app/
COPY shims /src/shims
RUN python3 -m venv /opt/venv \
    && touch /src/README.md \
    && pip install --no-cache-dir --constraint /src/constraints.txt "/src${EXTRAS:+[$EXTRAS]}"

COPY README.md /src/
COPY app /src/app
RUN pip install --no-cache-dir --no-deps --force-reinstall /src && rm -r /src \
    && useradd --uid 10001 --user-group --create-home classify \
    && install -d -o classify -g 0 -m 775 /cache /data /models

USER 10001:10001
WORKDIR /data

# A Hugging Face id to bake in for offline hosts. It lies outside /cache, so that no mount hides it.
ARG MODEL=
ARG MODEL_REVISION=
RUN if [ -n "$MODEL" ]; then \
        CLASSIFY_CACHE_DIR=/tmp/cache HF_HOME=/tmp/cache/hub \
        classify pull "$MODEL${MODEL_REVISION:+@$MODEL_REVISION}" --providers cpu --output "/models/$MODEL" \
        && chmod -R a+rX /models && rm -r /tmp/cache; \
    fi

# `video` gives the container the GPU's JPEG decoder.
ENV CLASSIFY_MODEL=${MODEL:+/models/$MODEL} \
    CLASSIFY_CACHE_DIR=/cache \
    CLASSIFY_HOST=0.0.0.0 \
    HF_HOME=/cache/huggingface \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,video

VOLUME /cache
EXPOSE 8000

# The start period allows for a first download and a TensorRT build. -P keeps files in /data from being imported.
HEALTHCHECK --interval=15s --timeout=10s --start-period=15m CMD ["python", "-P", "-m", "onnx_classify.healthcheck"]

ENTRYPOINT ["classify"]
CMD ["serve"]
