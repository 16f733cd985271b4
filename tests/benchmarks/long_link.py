"""Times one get beside one plain socket, over a round trip of 20 ms, in interleaved rounds."""

import collections
import fcntl
import multiprocessing
import os
import select
import socket
import struct
import threading
import time

import numpy as np
from brevity import size
from fleet import EXACT, SECONDS, connect, make_kv
from namespace import ip, isolate

from kvtrie.node_process import NodeProcess

NEAR, FAR = "10.9.0.1", "10.9.0.2"
ONE_WAY_SECONDS = 0.010
TUNSETIFF, IFF_TUN_NO_PI = 0x400454CA, 0x1001


def reflect(device):
    """A packet for FAR comes back later with its addresses swapped, which leaves its checksums right."""
    held = collections.deque()
    while True:
        if select.select([device], [], [], max(held[0][0] - time.monotonic(), 0) if held else None)[0]:
            packet = bytearray(os.read(device, 1 << 16))
            packet[12:20] = packet[16:20] + packet[12:16]
            held.append((time.monotonic() + ONE_WAY_SECONDS, packet))
        while held and held[0][0] <= time.monotonic():
            os.write(device, held.popleft()[1])


def make_link():
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", b"long", IFF_TUN_NO_PI))
    ip(f"address add {NEAR}/24 dev long")
    ip("link set long mtu 65000 txqueuelen 10000 up")
    multiprocessing.get_context("fork").Process(target=reflect, args=(device,), daemon=True).start()


def serve_plainly(listener, payload):
    connection, _ = listener.accept()
    while connection.recv(1):
        connection.sendall(payload)


def main():
    isolate()
    make_link()
    tokens = list(range(size(16384, 256)))
    kv = make_kv(4, 1024, len(tokens))
    loaded = [tuple(map(np.zeros_like, layer)) for layer in kv]
    payload = bytearray(np.array(kv).nbytes)
    with NodeProcess("--allow-anonymous", listen=f"{NEAR}:7420"), socket.create_server((NEAR, 7421)) as listener:
        threading.Thread(target=serve_plainly, args=(listener, bytes(payload)), daemon=True).start()
        plain, client = socket.create_connection((FAR, 7421)), connect(f"{FAR}:7420", 4, 1024)
        assert client.put(tokens, "", kv, EXACT, SECONDS).tokens == len(tokens)
        rates = []
        for _ in range(1 + size(7, 1)):
            began = time.perf_counter()
            plain.sendall(b"?")
            assert plain.recv_into(payload, 0, socket.MSG_WAITALL) == len(payload)
            between = time.perf_counter()
            assert client.get(tokens, "", loaded, None, SECONDS).tokens == len(tokens)
            rates.append(np.divide(len(payload) / 1e6, [between - began, time.perf_counter() - between]))
        assert np.array_equal(loaded, kv)
    by_socket, by_get = np.transpose(rates[1:])
    print(f"{len(payload) >> 20} MiB: a socket {np.median(by_socket):.0f} MB/s, one get {np.median(by_get):.0f} MB/s")
    print("{:.0%} ({:.0%} to {:.0%}) of the socket's rate".format(*np.percentile(by_get / by_socket, [50, 25, 75])))


if __name__ == "__main__":
    main()
