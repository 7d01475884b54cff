# docker build -t vitforge .
# docker run -e VITFORGE_API_KEY -p 8000:8000 -v "$PWD/swin-t:/models/swin-t:ro" vitforge swin-t
#
# A verdict belongs to one backend version, so make it in this image: see docs/serving.md.
FROM python:3.12-slim

ARG EXTRAS=runtime-cpu
# The fused GPU kernels come with the gpu extras, and Triton needs a C compiler to launch them.
RUN case ",${EXTRAS}," in *,gpu,* | *,gpu-cu12,*) \
        apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
        && rm -rf /var/lib/apt/lists/*;; \
    esac
RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir "/source[${EXTRAS}]"

RUN useradd --create-home --uid 1000 vitforge
USER 1000
WORKDIR /models
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
HEALTHCHECK --start-period=2m CMD ["python", "-c", \
    "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/v2/health/ready')"]
# On this address it starts only with VITFORGE_API_KEY set, or --no-auth.
ENTRYPOINT ["vitforge", "serve", "--host", "0.0.0.0"]
