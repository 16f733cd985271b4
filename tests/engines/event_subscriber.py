"""`kvtrie events` as a process, and subscribers that hold its stream to llm-d's rules."""

import signal
import subprocess
import tempfile
import time
from pathlib import Path

import zmq
from msgspec import msgpack

from kvtrie.node_process import PROGRAM


class Events:
    """It listens on files in `folder`."""

    def __init__(self, address, folder, model, *flags):
        self.endpoints = f"ipc://{folder}/live", f"ipc://{folder}/replay"
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [PROGRAM, "events", address, "--model", model, *flags]
        command += ["--listen", self.endpoints[0], "--replay-listen", self.endpoints[1]]
        self.process = subprocess.Popen(command, stderr=self._log)

    def logged(self):
        return Path(self._log.name).read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        self.process.wait()
        print(self.logged())
        self._log.close()


class Subscriber:
    """With a `replay` endpoint it connects, and asks for what it has missed. Without one it listens."""

    def __init__(self, endpoint, replay=None):
        self.index, self.topics, self.removed, self.snapshots = set(), set(), set(), 0
        self._endpoint, self._replay, self._next, self._last_live = endpoint, replay, 0, -1
        self.connect()

    def connect(self):
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.SUB)
        self._socket.subscribe("kv@")
        (self._socket.connect if self._replay else self._socket.bind)(self._endpoint)

    def disconnect(self):
        self._context.destroy(linger=0)

    def wait_until(self, condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline, f"the index has {len(self.index)} blocks"
            while self._socket.poll(20):
                self._hear(*self._socket.recv_multipart())

    def wait_for(self, hashes):
        self.wait_until(lambda: self.index == hashes)

    def _hear(self, topic, sequence, payload):
        number = int.from_bytes(sequence)
        if self._replay is None:
            self._next = number
        elif number < self._last_live:
            self.index, self._next = set(), 0
        self._last_live = number
        if number > self._next:
            self._catch_up()
        if number >= self._next:
            self._apply(topic, sequence, payload)

    def _catch_up(self):
        with self._context.socket(zmq.DEALER) as dealer:
            dealer.rcvtimeo = 60_000
            dealer.connect(self._replay)
            dealer.send_multipart([b"", self._next.to_bytes(8)])
            while (frames := dealer.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
                self._apply(*frames[1:])

    def _apply(self, topic, sequence, payload):
        assert int.from_bytes(sequence) == self._next
        self._next += 1
        self.topics.add(topic.decode())
        _, events, _ = msgpack.decode(payload)
        for event in events:
            match event:
                case ["BlockStored", hashes, None, [], 0, None, "SHARED_STORAGE", None]:
                    assert self.index.isdisjoint(hashes), "llm-d would need two removals"
                    self.index.update(hashes)
                case ["BlockRemoved", hashes, "SHARED_STORAGE"]:
                    assert self._replay is None or self.index.issuperset(hashes)
                    self.index.difference_update(hashes)
                    self.removed.update(hashes)
                case _:
                    assert event == ["AllBlocksCleared"]
                    self.index.clear()
                    self.snapshots += 1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.disconnect()
