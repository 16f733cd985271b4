"""The step of Dockerfile.vllm that installs kvtrie, on empty packages. tests/packages runs it on the real ones."""

import os
import sys
import zipfile

import pytest
from tools import CHECKOUT, attempt, run


def write_wheel(folder, name, version, *fields):
    folder.mkdir(exist_ok=True)
    files = {
        "METADATA": ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *fields],
        "WHEEL": ["Wheel-Version: 1.0", "Root-Is-Purelib: true", "Tag: py3-none-any"],
        "RECORD": [],
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file, lines in files.items():
            wheel.writestr(f"{name}-{version}.dist-info/{file}", "".join(f"{line}\n" for line in lines))


@pytest.mark.parametrize(("needed_torch", "added"), [("1", {"accelerate==1"}), ("2", set())])
def test_it_adds_what_the_extras_need_and_never_replaces_vllm_or_pytorch(tmp_path, needed_torch, added):
    index, dist = tmp_path / "index", tmp_path / "dist"
    for version in ("1", "2"):
        write_wheel(index, "torch", version)
        write_wheel(index, "vllm", version, f"Requires-Dist: torch=={version}")
    write_wheel(index, "accelerate", "1", f"Requires-Dist: torch>={needed_torch}")
    extras = [f"Provides-Extra: {name}" for name in ("proxy", "transformers", "vllm")]
    needs = ["Requires-Dist: accelerate; extra == 'transformers'", "Requires-Dist: vllm; extra == 'vllm'"]
    write_wheel(dist, "kvtrie", "1", *extras, *needs)

    run(sys.executable, "-m", "venv", tmp_path / "venv")
    path = f"{tmp_path}/venv/bin:{os.environ['PATH']}"
    variables = {"PATH": path, "PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index)}
    run("pip", "install", "vllm==1", env=variables)
    installed = attempt("sh", CHECKOUT / "deploy/install-beside-vllm.sh", dist, env=variables)
    assert (installed.returncode == 0) == bool(added), installed.stderr
    listed = run("pip", "list", "--format=freeze", "--exclude=pip", "--exclude=setuptools", env=variables)
    assert set(listed.split()) == {"kvtrie==1", "torch==1", "vllm==1"} | added
