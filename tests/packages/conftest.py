"""The packages under test. scripts/test-packages runs this folder, with a Python that does not have kvtrie."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from environment import CHECKOUT, Environment


def pytest_addoption(parser):
    add = parser.getgroup("kvtrie").addoption
    add("--wheel", type=Path, metavar="FILE", help="test this one, in place of running scripts/build-wheel")
    add("--profile", type=Path, metavar="FILE", help="of the demo's model, to run it at high in place of exact")
    for extra in ("transformers", "vllm"):
        add(f"--{extra}-from", type=Path, metavar="SITE_PACKAGES", help=f"borrow what kvtrie[{extra}] would download")


@pytest.fixture(scope="session")
def wheel(pytestconfig):
    if given := pytestconfig.getoption("wheel"):
        return given.resolve()
    subprocess.run([CHECKOUT / "scripts/build-wheel"], env=os.environ | {"PYTHON": sys.executable}, check=True)
    return max(CHECKOUT.glob("dist/*.whl"), key=lambda path: path.stat().st_mtime)


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    def into_new_environment(package):
        environment = Environment(tmp_path_factory.mktemp("with a space"))
        environment.pip("install", package)
        imported = environment.python("-c", "import kvtrie; print(kvtrie.__file__)")
        assert Path(imported).is_relative_to(environment.site_packages)
        return environment

    return into_new_environment
