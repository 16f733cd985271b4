"""Runs a program much as a container engine would, on this system's libraries in place of an image's."""

import json
import os
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

from network import GATEWAY
from tools import PROGRAM, TOOLS, background, eventually

_SYSTEM = ["/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/ld.so.cache", "/etc/nsswitch.conf", "/etc/ssl/openssl.cnf"]


class Container:
    """Its program is process 1 and not root, with a read-only root, no capabilities and 8 MiB of locked memory."""

    def __init__(self, folder, host, command, variables, mounts):
        """`mounts` has, for each path inside, the path outside and whether it is read-only."""
        self.host, self.mounts = host, mounts
        self._folder = Path(tempfile.mkdtemp(prefix=f"{host}-", dir=folder))
        self._held = ExitStack()
        resolver = self._folder / "resolv.conf"
        resolver.write_text(f"nameserver {GATEWAY}\n")
        options = ["--unshare-user", "--unshare-pid", "--unshare-ipc", "--as-pid-1", "--die-with-parent"]
        options += ["--uid", "10001", "--gid", "10001", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
        for path in _SYSTEM:
            options += ["--ro-bind-try", path, path]
        own = {"/image/kvtrie": PROGRAM, "/image/prometheus": TOOLS / "prometheus", "/etc/resolv.conf": resolver}
        for inside, (outside, read_only) in ({path: (file, True) for path, file in own.items()} | mounts).items():
            options += ["--ro-bind" if read_only else "--bind", outside, inside]
        options += ["--remount-ro", "/", "--clearenv"]
        for name, value in ({"PATH": "/image:/usr/bin:/bin"} | variables).items():
            options += ["--setenv", name, value]
        self._options, self._command = options, command

    def start(self):
        enter = ["ip", "netns", "exec", self.host, "prlimit", f"--memlock={8 << 20}", "bwrap"]
        with (self._folder / "info").open("w") as info:
            command = [*enter, "--info-fd", str(info.fileno()), *self._options, *self._command]
            self._process = self._held.enter_context(
                background(self._folder / "log", *command, pass_fds=[info.fileno()])
            )
        return self

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        status = self._process.poll()
        self._held.close()
        print(f"{self.host}, whose exit status was {status}, logged:", *self.logged().splitlines()[-20:], sep="\n  ")

    def pid(self):
        return json.loads(eventually((self._folder / "info").read_text))["child-pid"]

    def wait(self, seconds=120):
        return self._process.wait(seconds)

    def stop(self, seconds):
        os.kill(self.pid(), signal.SIGTERM)
        return self.wait(seconds)

    def logged(self):
        return (self._folder / "log").read_text()
