# From the repository's root: docker build -f docker/Dockerfile -t tierfs .
# Both images must be of the same Debian or Ubuntu release, and the first must have Rust 1.95 or later.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm
ARG RUNTIME_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
# RocksDB takes longest, so it gets a layer that only a change of dependencies rebuilds.
COPY Cargo.toml Cargo.lock ./
COPY scripts/build-env.sh scripts/
COPY benches benches
RUN mkdir src && touch src/lib.rs && bash -c '. scripts/build-env.sh'
COPY . .
RUN touch src/lib.rs && scripts/package && cp "${CARGO_TARGET_DIR:-target}"/tierfs_*.deb /tierfs.deb

FROM ${RUNTIME_IMAGE}
COPY --from=build /tierfs.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/tierfs.deb \
    && rm -rf /tmp/tierfs.deb /var/lib/apt/lists/* && mkdir -p /mnt/data
ENV TIERFS_FOREGROUND=true TIERFS_CACHE_DIR=/var/cache/tierfs/node
VOLUME /var/cache/tierfs
EXPOSE 7420 7421
ENTRYPOINT ["tierfs"]
CMD ["--help"]
