"""Times put and get of raw values beside Redis and Mooncake Store, in interleaved rounds.

It moves itself into a network namespace that has only loopback, since Mooncake listens on every interface.
"""

import argparse
import contextlib
import csv
import itertools
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import brevity
import numpy as np
from namespace import ip, isolate
from numpy.typing import NDArray

from kvtrie import _native
from kvtrie.node_process import NodeProcess

sys.path.append(str(Path(__file__).parents[1] / "python"))
from authority import NODES, Authority

KIB, MIB = 1 << 10, 1 << 20
ROUND_BYTES = brevity.size(256, 32) * MIB  # Far more than the CPU's caches hold.
BATCH_BYTES = 32 * MIB
BLOCK_TOKENS, LAYERS = 256, 4
HEADS_AND_DIM = {256 * KIB: (1, 64), 4 * MIB: (8, 128)}  # A value is one block of float16 KV.
REDIS_PORT, REDIS_TLS_PORT, MASTER_PORT, HOLDER_PORT = 6390, 6391, 50051, 50052
SECONDS = 60
THREADS = (1, 2)
OPERATIONS = ("put", "get")

Batch = NDArray[np.uint8]  # [value, byte]
Step = Callable[[socket.socket, int], None]
Rates = dict[tuple[str, str, str], list[float]]  # By contender, setting and operation, a GB/s for each round.


class Store(Protocol):
    def forget(self) -> None:
        """Runs before each round, and is not timed."""

    def put(self, number: int, values: Batch) -> None: ...

    def get(self, number: int, values: Batch) -> None: ...


class Kvtrie:
    """A batch is one prompt. Every round has a new salt, so its puts evict, and a get includes its lookup."""

    _salts = itertools.count()

    def __init__(self, address: str, transport: str, size: int, credentials: dict[str, Any] | None = None) -> None:
        self._heads, self._dim = HEADS_AND_DIM[size]
        layer = _native.LayerGeometry(self._heads, self._dim, self._dim, [], False, 1.0)
        model = _native.ModelIdentity("benchmark", "", "", _native.Geometry("float16", [layer] * LAYERS))
        options = _native.ClientOptions(address, model, "exact", "raw")
        options.set_transport(transport)
        if credentials:
            names = ("tls_ca", "tls_cert", "tls_key", "tls_server_name", "token_file")
            options.credentials = _native.Credentials(*(str(credentials.get(name, "")) for name in names))
        self._client = _native.Client(options)
        self._tokens = list(range(BATCH_BYTES // size * BLOCK_TOKENS))
        self._salt = 0

    def forget(self) -> None:
        self._salt = next(self._salts)

    def put(self, number: int, values: Batch) -> None:
        origin = _native.Provenance("exact", 0)
        outcome = self._client.put(self._tokens, f"{self._salt} {number}", self._layers(values), origin, SECONDS)
        assert outcome.bytes > values.nbytes, outcome.reason

    def get(self, number: int, values: Batch) -> None:
        outcome = self._client.get(self._tokens, f"{self._salt} {number}", self._layers(values), None, SECONDS)
        assert outcome.tokens == len(self._tokens), outcome.reason
        log = self._client.take_log()
        assert not any("falling back" in line for _, line in log), log

    def _layers(self, values: Batch) -> list[tuple[Any, Any]]:
        return [
            (layer[0], layer[1]) for layer in values.view(np.float16).reshape(LAYERS, 2, self._heads, -1, self._dim)
        ]


class Redis:
    """Commands go straight from and into the buffers. Every round overwrites the same keys."""

    def __init__(self, depth: int, port: int = REDIS_PORT) -> None:
        self._depth = depth  # The commands under way on a connection.
        self._idle = [socket.create_connection(("127.0.0.1", port)) for _ in range(max(THREADS))]
        for connection in self._idle:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def forget(self) -> None:
        pass

    def put(self, number: int, values: Batch) -> None:
        def send(connection: socket.socket, index: int) -> None:
            head = b"*3\r\n$3\r\nSET\r\n$8\r\n%04d%04d\r\n$%d\r\n" % (number, index, values.shape[1])
            self._send(connection, [head, values[index].data, b"\r\n"])

        def receive(connection: socket.socket, _: int) -> None:
            self._receive(connection, [reply := bytearray(5)])
            assert reply == b"+OK\r\n"

        self._pipeline(len(values), send, receive)

    def get(self, number: int, values: Batch) -> None:
        expected = b"$%d\r\n" % values.shape[1]
        head, tail = bytearray(len(expected)), bytearray(2)

        def send(connection: socket.socket, index: int) -> None:
            connection.sendall(b"*2\r\n$3\r\nGET\r\n$8\r\n%04d%04d\r\n" % (number, index))

        def receive(connection: socket.socket, index: int) -> None:
            self._receive(connection, [head, values[index].data, tail])
            assert head == expected

        self._pipeline(len(values), send, receive)

    def _send(self, connection: socket.socket, pieces: list[Any]) -> None:
        assert connection.sendmsg(pieces) == sum(map(len, pieces))

    def _receive(self, connection: socket.socket, pieces: list[Any]) -> None:
        connection.recvmsg_into(pieces, 0, socket.MSG_WAITALL)

    def _pipeline(self, count: int, send: Step, receive: Step) -> None:
        connection = self._idle.pop()
        for index in range(count + self._depth - 1):
            if index < count:
                send(connection, index)
            if index >= self._depth - 1:
                receive(connection, index - self._depth + 1)
        self._idle.append(connection)


class RedisOverTls(Redis):
    """TLS gives a record at a time, so a value takes many reads."""

    def __init__(self, depth: int, folder: Path) -> None:
        super().__init__(depth, REDIS_TLS_PORT)
        context = ssl.create_default_context(cafile=folder / "ca.pem")
        self._idle = [context.wrap_socket(connection, server_hostname=NODES) for connection in self._idle]

    def _send(self, connection: socket.socket, pieces: list[Any]) -> None:
        for piece in pieces:
            connection.sendall(piece)

    def _receive(self, connection: socket.socket, pieces: list[Any]) -> None:
        for rest in map(memoryview, pieces):
            filled = 0
            while filled < len(rest):
                filled += connection.recv_into(rest[filled:])


class Mooncake:
    """Its batch calls on registered buffers, without checksums. Another process holds the data."""

    def __init__(self, *buffers: Batch) -> None:
        from mooncake.store import MooncakeDistributedStore  # It lies in another environment.

        self._store = MooncakeDistributedStore()
        assert self._store.setup("127.0.0.1", "P2PHANDSHAKE", 0, 16 * MIB, "tcp", "", f"127.0.0.1:{MASTER_PORT}") == 0
        for buffer in buffers:
            assert self._store.register_buffer(buffer.ctypes.data, buffer.nbytes) == 0

    def forget(self) -> None:
        """A put to an existing key would succeed and move nothing."""
        assert self._store.remove_all(True) >= 0

    def put(self, number: int, values: Batch) -> None:
        assert set(self._store.batch_put_from(*self._describe(number, values))) == {0}

    def get(self, number: int, values: Batch) -> None:
        assert set(self._store.batch_get_into(*self._describe(number, values))) == {values.shape[1]}

    def close(self) -> None:
        self._store.close()

    @staticmethod
    def _describe(number: int, values: Batch) -> tuple[list[str], list[int], list[int]]:
        count, size = values.shape
        start = values.ctypes.data
        return [f"{number} {i}" for i in range(count)], list(range(start, start + values.nbytes, size)), [size] * count


@contextlib.contextmanager
def server(port: int, *command: str | Path) -> Iterator[None]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            else:
                raise OSError(f"{command[0]} ended with status {process.returncode}")
            yield
        finally:
            process.kill()


def start_peers(stack: contextlib.ExitStack, redis: Path, mooncake: Path, tls: Path) -> None:
    redis_flags = ["--bind", "127.0.0.1", "--port", str(REDIS_PORT), "--save", "", "--appendonly", "no"]
    redis_flags += ["--tls-port", str(REDIS_TLS_PORT), "--tls-auth-clients", "no"]
    redis_flags += ["--tls-cert-file", str(tls / "node.pem"), "--tls-key-file", str(tls / "node.key")]
    master_flags = (
        f"--rpc_address=127.0.0.1 --rpc_port={MASTER_PORT} --metrics_host=127.0.0.1 "
        "--http_metadata_server_host=127.0.0.1 --rpc_thread_num=2"
    )
    holder_flags = (
        f"--host=127.0.0.1 --port={HOLDER_PORT} --master_server_address=127.0.0.1:{MASTER_PORT} "
        "--metadata_server=P2PHANDSHAKE --protocol=tcp --global_segment_size=512MB"
    )
    stack.enter_context(server(REDIS_PORT, redis / "redis-server", *redis_flags))
    stack.enter_context(server(MASTER_PORT, mooncake / "mooncake_master", *master_flags.split()))
    stack.enter_context(server(HOLDER_PORT, mooncake / "mooncake_client", *holder_flags.split()))


def time_store(store: Store, source: Batch, destination: Batch, threads: int = 1) -> dict[str, float]:
    store.forget()
    source.view(np.uint64)[..., 0] += np.uint64(1)  # So that no earlier round's values can pass.
    destination.fill(0)
    rates = {}
    for operation, call, batches in (("put", store.put, source), ("get", store.get, destination)):
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            list(pool.map(call, itertools.count(), batches))
            rates[operation] = batches.nbytes / (time.perf_counter() - start) / 1e9
    assert np.array_equal(source.view(np.uint64), destination.view(np.uint64))
    return rates


def time_redis_benchmark(redis: Path, size: int) -> dict[str, float]:
    """Redis's own client, in C. It sends one value from the CPU's cache, and throws away what it gets."""
    keys = ROUND_BYTES // size
    flags = f"-h 127.0.0.1 -p {REDIS_PORT} -t set,get -d {size} -n {4 * keys} -r {keys} -c 4 --csv"
    report = subprocess.run([redis / "redis-benchmark", *flags.split()], check=True, capture_output=True, text=True)
    rates = {row["test"]: float(row["rps"]) * size / 1e9 for row in csv.DictReader(report.stdout.splitlines())}
    return {"put": rates["SET"], "get": rates["GET"]}


def time_rounds(stores: dict[tuple[str, str], Store], batches: list[Batch], redis: Path, rounds: int) -> Rates:
    rates: Rates = defaultdict(list)
    for store in stores.values():
        time_store(store, *batches, max(THREADS))  # Opens its connections and fills its memory.
    time_redis_benchmark(redis, batches[0].shape[-1])
    for _ in range(rounds):
        results = {
            (name, f"threads {threads}{setting}"): time_store(store, *batches, threads)
            for ((name, setting), store), threads in itertools.product(stores.items(), THREADS)
        }
        results["redis-benchmark", "4 connections"] = time_redis_benchmark(redis, batches[0].shape[-1])
        for key, operation in itertools.product(results, OPERATIONS):
            rates[*key, operation].append(results[key][operation])
    return rates


def print_rates(size: int, rates: Rates) -> None:
    """Each line has its ratio to the fastest setting of Redis or Mooncake in the same rounds, with TLS if it has it."""
    for operation in OPERATIONS:
        keys = [key for key in rates if key[2] == operation]
        print(f"\n{operation} of {size // KIB} KiB: median GB/s, and median ratio with its quartiles")
        for key in keys:
            peers = ("Redis, TLS",) if "TLS" in key[0] else ("Redis", "Mooncake")
            peer = max((other for other in keys if other[0] in peers), key=lambda other: np.median(rates[other]))
            low, middle, high = np.percentile(np.divide(rates[key], rates[peer]), [25, 50, 75])
            print(f"{key[0]:22} {key[1]:19} {np.median(rates[key]):4.1f} {middle:5.2f}x ({low:.2f} to {high:.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("redis", type=Path, help="the folder of redis-server and redis-benchmark")
    parser.add_argument("mooncake", type=Path, help="a virtual environment of this Python that has Mooncake")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--kib", type=int, nargs="+", choices=[256, 4096], default=[256, 4096])
    parser.add_argument("--congestion", default="cubic", help="TCP's congestion control, for all (default: cubic)")
    arguments = parser.parse_args()
    isolate()
    ip(f"route replace local 127.0.0.1 dev lo table local congctl {arguments.congestion}")
    package = next(arguments.mooncake.glob("lib/*/site-packages/mooncake"), None)
    if package is None:
        parser.error(f"{arguments.mooncake} does not have Mooncake")
    sys.path.append(str(package.parent))

    source = np.random.default_rng(0).integers(0, 256, ROUND_BYTES, np.uint8)
    destination = np.zeros_like(source)
    for size in (kib * KIB for kib in arguments.kib):
        with contextlib.ExitStack() as stack:
            authority = Authority(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            start_peers(stack, arguments.redis, package, authority.folder)
            # By probability of reuse, a full node may keep an earlier round's values in place of this one's.
            flags = ("--memory", "512MiB", "--policy", "lru")
            node = stack.enter_context(NodeProcess(*flags))
            secure = stack.enter_context(NodeProcess(*flags, *authority.node_flags()))
            stores: dict[tuple[str, str], Store] = {
                ("kvtrie, shared memory", ""): Kvtrie(node.address, "auto", size),
                ("kvtrie, TCP", ""): Kvtrie(node.address, "tcp", size),
                ("kvtrie, TLS", ""): Kvtrie(secure.address, "tcp", size, authority.certify("caller", "caller.example")),
                ("kvtrie, gRPC", ""): Kvtrie(node.address, "grpc", size),
                **{("Redis", f", depth {depth}"): Redis(depth) for depth in (1, 2, 8)},
                **{("Redis, TLS", f", depth {depth}"): RedisOverTls(depth, authority.folder) for depth in (1, 8)},
                ("Mooncake", ""): stack.enter_context(contextlib.closing(Mooncake(source, destination))),
            }
            batches = [buffer.reshape(-1, BATCH_BYTES // size, size) for buffer in (source, destination)]
            print_rates(size, time_rounds(stores, batches, arguments.redis, arguments.rounds))


if __name__ == "__main__":
    main()
