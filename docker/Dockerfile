# From the repository's root: docker build -f docker/Dockerfile -t unpatch .
# torch brings its own CUDA libraries, and the NVIDIA runtime mounts the driver's.
FROM python:3.14-slim-trixie

# `graphics` is for `renderer: gpu`. Some Kubernetes hosts mount the driver in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NUMBA_CACHE_DIR=/tmp/numba

# Debian keeps only each package's latest build, so these are pinned to their upstream release.
# g++ is for torch.compile; wget is for KubeRay's probes.
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      'g++=4:14.*' 'wget=1.25.*' \
      'libegl1=1.7.*' 'libgl1=1.7.*' 'libgl1-mesa-dri=25.*' 'libglib2.0-0t64=2.84.*' \
 && rm -rf /var/lib/apt/lists/* \
 && echo '{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}' \
      > /usr/share/glvnd/egl_vendor.d/10_nvidia.json

WORKDIR /opt/source
COPY pyproject.toml constraints.txt README.md ./
COPY unpatch unpatch
COPY configs configs
# pip compiles what it installs, but the base image comes without the standard library's bytecode,
# and the user cannot write it. Every process would compile its share anew.
RUN pip install --no-cache-dir --compile -c constraints.txt '.[kuberay]' \
 && python -m compileall -q -j 0 -x '/(site-packages|test|tests)/' /usr/local/lib/python3.14 \
 && useradd --uid 1000 --user-group --create-home unpatch \
 && install -d -o 1000 -g 1000 /runs /home/unpatch/.cache

USER 1000:1000
WORKDIR /runs
CMD ["unpatch", "doctor"]
