# This file has not been tried: no image has been built from it.
#
#   docker build -f Containerfile -t outrider .
#   docker run --gpus all -p 127.0.0.1:8080:8080 -v outrider:/var/lib/outrider outrider serve Qwen/Qwen3.5-0.8B
#
# Add --build-arg BUILD_IMAGE=ubuntu:24.04 for a quicker build that runs only on the CPU.
ARG BUILD_IMAGE=docker.io/nvidia/cuda:12.8.1-devel-ubuntu24.04

FROM ${BUILD_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends dpkg-dev file
COPY . /source
WORKDIR /source
# No card is visible during a build, so run.sh would leave the kernels out.
RUN bash -ec 'source tools/setup.sh; install_build_packages; without_a_card=$every_card build -DOUTRIDER_TESTS=OFF' \
    && cd build && cpack -G DEB -B /package

# The CUDA runtime is linked into the program, and the container engine mounts the driver.
FROM docker.io/library/ubuntu:24.04
COPY --from=build /package/*.deb /tmp/
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends /tmp/*.deb \
    && rm -r /tmp/*.deb /var/lib/apt/lists/* \
    && useradd --system --create-home --home-dir /var/lib/outrider outrider
USER outrider
ENV HOME=/var/lib/outrider OUTRIDER_HOST=0.0.0.0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /var/lib/outrider
EXPOSE 8080
ENTRYPOINT ["outrider"]
CMD ["serve"]
