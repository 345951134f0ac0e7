# docker buildx build --platform linux/amd64,linux/arm64 --tag REGISTRY/nearside:VERSION --push .
#
# The compiler runs on the builder's own architecture and the last stage runs nothing, so no emulator is needed.
# To pack a binary that is already built, add: --build-context binary=FOLDER_THAT_HOLDS_IT
ARG RUST_IMAGE=docker.io/library/rust:1.95-bookworm
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim

FROM --platform=$BUILDPLATFORM $RUST_IMAGE AS toolchain

FROM toolchain AS build
ARG TARGETARCH
WORKDIR /src
COPY deploy/cross-build deploy/
RUN deploy/cross-build prepare "$TARGETARCH"
COPY Cargo.toml Cargo.lock ./
COPY benches/client/Cargo.toml benches/client/
COPY fuzz/Cargo.toml fuzz/
COPY src src
COPY tests/it/main.rs tests/it/
RUN deploy/cross-build build "$TARGETARCH" /out

FROM scratch AS binary
COPY --from=build /out/nearside /nearside

# Not an empty base: the chart's init containers need chown and install, and a credential_process needs a shell.
FROM $BASE_IMAGE
LABEL org.opencontainers.image.title=nearside org.opencontainers.image.licenses=Apache-2.0
COPY --from=toolchain /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY LICENSE /usr/share/doc/nearside/
COPY --from=binary /nearside /usr/local/bin/nearside
USER 65532:65532
# With no config file, the cache and the state go under this folder.
ENV HOME=/var/tmp
EXPOSE 7373 7374 7375
ENTRYPOINT ["nearside"]
CMD ["serve", "--listen", "0.0.0.0:7373", "--admin", "0.0.0.0:7374"]
