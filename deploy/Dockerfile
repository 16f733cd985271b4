# A node, and the commands that need no Python. From the repository's root:
#   docker build --file deploy/Dockerfile --tag kvtrie:0.1.0 .
FROM debian:12-slim AS source
ARG DEBIAN_FRONTEND=noninteractive
WORKDIR /src
COPY cmake cmake
RUN apt-get update \
 && apt-get install --yes --no-install-recommends cmake g++ ninja-build $(grep -o '^[a-z][^ ]*' cmake/system-packages.txt) \
 && apt-get clean && rm -rf /var/lib/apt/lists/*
COPY CMakeLists.txt LICENSE ./
COPY proto proto
COPY common common
COPY kernels kernels
COPY client client
COPY services services

FROM source AS build
# By default as many compilers run as there are cores.
ARG JOBS
RUN cmake -B build -G Ninja -DKVTRIE_BUILD_TESTS=OFF -DKVTRIE_CUDA=OFF \
 && cmake --build build --target kvtrie --parallel ${JOBS:-$(nproc)} \
 && install -D --strip build/services/kvtrie /out/kvtrie
# The packages of the libraries that the program names.
RUN objdump -p /out/kvtrie | awk '$1 == "NEEDED" { print "*/" $2 }' | xargs dpkg-query --search >owners \
 && cut -d: -f1 owners | sort -u >/out/packages

# The demo of compose.yaml, with PyTorch. Only `--target demo` builds it.
FROM source AS demo
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates python3-dev python3-venv \
 && apt-get clean && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md ./
RUN python3 -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir '.[transformers]' \
 && useradd --uid 10001 --create-home kvtrie
USER 10001:10001
ENTRYPOINT ["/opt/venv/bin/python", "-m", "kvtrie.demo", "--prompt", "/src/LICENSE"]

FROM debian:12-slim
ARG DEBIAN_FRONTEND=noninteractive
COPY --from=build /out/packages /usr/share/doc/kvtrie/packages
# UCX is loaded at first use, so the program does not name it. openssl makes the certificates of compose.yaml.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends libucx0 openssl $(cat /usr/share/doc/kvtrie/packages) \
 && apt-get clean && rm -rf /var/lib/apt/lists/* \
 && groupadd --gid 10001 kvtrie \
 && useradd --uid 10001 --gid 10001 --shell /usr/sbin/nologin kvtrie \
 && install -d --owner 10001 --group 10001 /var/lib/kvtrie
COPY LICENSE /usr/share/doc/kvtrie/LICENSE
COPY --from=build /out/kvtrie /usr/local/bin/kvtrie
USER 10001:10001
EXPOSE 7420
ENTRYPOINT ["kvtrie"]
CMD ["serve"]
