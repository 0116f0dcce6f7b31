FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

# CUDA kernels are compiled at start-up. The container runtime brings the driver; this brings the compiler.
FROM python:3.11-slim-bookworm AS nvrtc
RUN pip install --no-cache-dir --target /nvrtc 'nvidia-cuda-nvrtc==13.0.*'

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home verbatim \
    && install -d -o verbatim /home/verbatim/.cache
COPY --from=nvrtc /nvrtc/nvidia/cu13/lib/ /usr/local/lib/
COPY --from=build /source/target/release/verbatim /usr/local/bin/
RUN ldconfig
ENV NVIDIA_DRIVER_CAPABILITIES=compute
USER verbatim
VOLUME /home/verbatim/.cache
EXPOSE 8080
ENTRYPOINT ["verbatim"]
CMD ["serve", "--host", "0.0.0.0"]
