"""The programs that these tests run, and ways to run and await them."""

import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
TOOLS = CHECKOUT / ".tools/deploy/bin"
PROGRAM = Path(os.environ.get("KVTRIE_PROGRAM", CHECKOUT / ".venv/bin/kvtrie")).resolve()


def attempt(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=120, **options)


def run(*command, **options):
    finished = attempt(*command, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@contextmanager
def background(log, *command, **options):
    with log.open("a") as file, subprocess.Popen(command, stdout=file, stderr=file, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def eventually(condition, seconds=60):
    """Returns the first true value. A server that is not listening yet counts as false."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if value := condition():
                return value
        except OSError as error:
            value = error
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(0.2)
