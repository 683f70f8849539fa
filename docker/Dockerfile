# From the repository's root: docker build -f docker/Dockerfile -t unpatch .
# torch brings its own CUDA libraries, and the NVIDIA runtime mounts the driver's EGL.
FROM nvidia/cuda:13.0.1-base-ubuntu24.04

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics \
    PATH=/opt/unpatch/bin:$PATH \
    NUMBA_CACHE_DIR=/tmp/numba

# Ubuntu keeps only each package's latest build, so these are pinned to their upstream release.
# gcc and Python's headers are for torch.compile; wget is for KubeRay's probes.
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      'python3.12-venv=3.12.*' 'python3.12-dev=3.12.*' 'g++=4:13.*' 'wget=1.21.*' \
      'libegl1=1.7.*' 'libgl1=1.7.*' 'libgl1-mesa-dri=2*' 'libglib2.0-0t64=2.80.*' \
 && rm -rf /var/lib/apt/lists/* \
 && echo '{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}' \
      > /usr/share/glvnd/egl_vendor.d/10_nvidia.json

WORKDIR /opt/source
COPY pyproject.toml constraints.txt README.md ./
COPY unpatch unpatch
COPY configs configs
RUN python3.12 -m venv /opt/unpatch \
 && pip install --no-cache-dir --constraint constraints.txt '.[assets,kuberay]' \
 && install -d -o 1000 -g 1000 /runs /home/ubuntu/.cache

USER 1000:1000
WORKDIR /runs
CMD ["unpatch", "doctor"]
