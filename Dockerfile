# docs/installing.md says how to run it.
FROM node:22-bookworm-slim AS node

FROM rust:1.95-bookworm AS build
COPY --from=node /usr/local/bin/node /usr/local/bin/
COPY --from=node /usr/local/lib/node_modules /usr/local/lib/node_modules
RUN ln -s ../lib/node_modules/npm/bin/npm-cli.js /usr/local/bin/npm
WORKDIR /source
COPY . .
RUN WEIRMQ_PORTAL=require cargo build --release --locked

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -r /var/lib/apt/lists \
 && useradd --system --uid 1883 weirmq && install -d -o weirmq /var/lib/weirmq
COPY --from=build /source/target/release/weirmq /usr/local/bin/
USER 1883
ENV WEIRMQ_DATA_DIR=/var/lib/weirmq
VOLUME /var/lib/weirmq
EXPOSE 1883 8883 8083 8084 8080
ENTRYPOINT ["weirmq"]
CMD ["serve", "--lan", "--http", "0.0.0.0:8080"]
