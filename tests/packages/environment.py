"""A new virtual environment, whose programs run in its own folder."""

import os
import subprocess
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


def run(*command, **options):
    finished = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True, with_pip=True)
        self.folder = folder
        self.command = folder / "bin/kvtrie"
        (self.site_packages,) = folder.glob("lib/python*/site-packages")
        dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
        self.variables = {name: value for name, value in os.environ.items() if name not in dropped} | {
            "DO_NOT_TRACK": "1",
            "KVTRIE_CACHE_DIR": str(folder / "cache"),
            "PIP_COMPILE": "0",  # Python compiles the few modules that are imported.
            "SKBUILD_BUILD_DIR": "build",  # As in scripts/build-wheel, so that ccache can serve one from the other.
            "VLLM_NO_USAGE_STATS": "1",
        }

    def borrow(self, site_packages):
        """Its packages count as installed, behind this environment's own."""
        (self.site_packages / "borrowed.pth").write_text(str(site_packages.resolve()))

    def python(self, *arguments):
        return run(self.folder / "bin/python", *arguments, cwd=self.folder, env=self.variables)

    def pip(self, *arguments):
        return self.python("-m", "pip", *arguments)

    def kvtrie(self, *arguments):
        return run(self.command, *arguments, cwd=self.folder, env={"PATH": "/nonexistent"})
