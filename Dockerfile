# The serving image, for the Ray head, the ingress and the engines alike. torch's wheels bring CUDA 13, so a GPU host
# needs only NVIDIA's driver, version 580 or later.
FROM python:3.12.15-slim-trixie@sha256:05cda9777409a9c3ffddd94a4c476b79f0769a0b4857f0c7ed9226b6800b0d6f

# Triton compiles its kernel launchers with gcc at run time. KubeRay's probes call wget. A PDF that does not embed its
# fonts is drawn with the system's.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget fonts-liberation fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home vl-serve \
    && install -d -o vl-serve -g vl-serve /cache

# The dependencies are gigabytes, so they get a layer that a change to the code leaves alone.
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['docling'], sep='\n')" > requirements.txt \
    && pip install --no-cache-dir -c constraints.txt -r requirements.txt
COPY . .
RUN pip install --no-cache-dir --no-deps .

# Some clusters mount the driver at /usr/local/nvidia, where torch and Triton must be told to look.
ENV HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    XDG_CACHE_HOME=/cache \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0

USER 1000:1000
WORKDIR /home/vl-serve
EXPOSE 8000
ENTRYPOINT ["vl-serve"]
CMD ["--help"]
