"""Makes a wheel that runs only on the machine that built it into one that stands alone. scripts/build-wheel runs it."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

# The CUDA part opens cuBLASLt and NCCL at run time, from PyTorch's packages for CUDA 13 or 12 if they are not loaded.
_PYTORCH_FOLDERS = ["cu13", "cublas", "nccl"]
# The host's RDMA providers register with the host's libibverbs, so a bundled one would find no device.
_FROM_RDMA_CORE = ["libibverbs.so.*", "libmlx5.so.*"]
# Without rdmacm, since connections are always made over TCP.
_UCX_MODULES = ["uct_ib"]
# Their code reaches the binaries through headers, where auditwheel cannot see it.
_HEADERS = ["libcli11-dev", "nlohmann-json3-dev"]


def _run(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True).strip()


def _only(folder: Path, pattern: str) -> Path:
    (found,) = folder.glob(pattern)
    return found


@contextmanager
def _repacked(wheel: Path, destination: Path) -> Iterator[Path]:
    """Yields the wheel's files to change, then packs them into `destination` with a new RECORD."""
    with tempfile.TemporaryDirectory() as folder:
        _run("wheel", "unpack", "--dest", folder, wheel)
        root = _only(Path(folder), "*")
        yield root
        destination.mkdir(exist_ok=True)
        _run("wheel", "pack", "--dest-dir", destination, root)


def _move_program(root: Path) -> None:
    """Or auditwheel would, behind a shim that fails under `pip install --user` and hides Python from the program."""
    data = _only(root, "*.data")
    (data / "scripts").rename(root / "kvtrie/bin")
    shutil.rmtree(data)
    with (_only(root, "*.dist-info") / "entry_points.txt").open("a") as entry_points:
        entry_points.write("\n[console_scripts]\nkvtrie = kvtrie.launcher:main\n")


def _add_ucx(root: Path) -> None:
    """auditwheel sees nothing that is opened at run time, but it bundles what these files link."""
    system = Path(_run("pkg-config", "--variable=libdir", "ucx"))
    (root / "kvtrie.libs/ucx").mkdir(parents=True)
    # Under a name of its own, so that neither we nor an engine with another UCX gets the other's.
    ucp = shutil.copy(system / "libucp.so.0", root / "kvtrie.libs/libkvtrie_ucp.so")
    _run("patchelf", "--set-soname", "libkvtrie_ucp.so", ucp)
    # libucs looks in ucx/ beside itself, for names that end as its own does.
    ending = "".join((system / "libucs.so.0").resolve().suffixes)
    for module in _UCX_MODULES:
        copy = Path(shutil.copy(system / f"ucx/lib{module}.so.0", root / f"kvtrie.libs/ucx/lib{module}{ending}"))
        _run("patchelf", "--set-soname", f"libkvtrie_{module}.so", copy)


def _adopt_cuda_part(root: Path) -> Path:
    """Turns it from the toolkit's libraries to PyTorch's. Returns the licence of the CUDA runtime, which is in it."""
    library = root / "kvtrie/libkvtrie_cuda.so"
    if not library.exists() or b"libnccl.so" not in library.read_bytes():
        sys.exit("The build found no CUDA toolkit of release 12.8 or later with NCCL. Pass --without-cuda, or add one.")
    toolkit = Path(_run("patchelf", "--print-rpath", library).split(":")[0])
    _run("patchelf", "--set-rpath", ":".join(f"$ORIGIN/../nvidia/{name}/lib" for name in _PYTORCH_FOLDERS), library)
    for folder in toolkit.parents:
        for licence in (*folder.glob("EULA.txt"), *folder.glob("dist-info/nvidia_cuda_runtime*/licenses/License.txt")):
            return licence
    sys.exit(f"The CUDA toolkit above {toolkit} has no EULA.txt, which must go with its runtime.")


def _debian_licences(root: Path) -> dict[str, str]:
    # auditwheel's own list, in sboms/, misses what dpkg knows under /lib. dpkg fails on a file from elsewhere.
    files = [re.sub(r"-[0-9a-f]{8}\.so", ".so", path.name) for path in root.glob("kvtrie.libs/lib*.so.*")]
    owners = {line.split(": ")[0] for line in _run("dpkg", "--search", *(f"*/{name}" for name in files)).splitlines()}
    texts = {}
    for line in _run("dpkg-query", "--show", "--showformat=${Package} ${Version}\n", *owners, *_HEADERS).splitlines():
        name = line.split()[0]
        texts[name] = f"From the Debian package {line}.\n\n" + Path(f"/usr/share/doc/{name}/copyright").read_text()
    # Debian's notices only point to the text of a common licence, and libnuma's not to the version that it names.
    for cited in {"LGPL-2.1", *re.findall(r"/usr/share/common-licenses/([\w.-]*\w)", "".join(texts.values()))}:
        texts[f"common-licenses/{cited}"] = Path("/usr/share/common-licenses", cited).read_text()
    return texts


def _nanobind_licences() -> dict[str, str]:
    files = {file.name: file for file in metadata.files("nanobind") or []}
    return {"nanobind": files["LICENSE"].read_text(), "robin-map": files["robin_map.h"].read_text().split("#ifndef")[0]}


def _add_licences(root: Path, texts: dict[str, str]) -> None:
    information = _only(root, "*.dist-info")
    for name, text in texts.items():
        path = information / f"licenses/bundled/{name}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    fields, description = (information / "METADATA").read_text().split("\n\n", 1)
    fields += "".join(f"\nLicense-File: bundled/{name}.txt" for name in sorted(texts))
    (information / "METADATA").write_text(f"{fields}\n\n{description}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("destination", type=Path, help="a folder")
    parser.add_argument("--without-cuda", action="store_true")
    arguments = parser.parse_args()

    licences = _nanobind_licences()
    with tempfile.TemporaryDirectory() as folder:
        staged, repaired = Path(folder, "staged"), Path(folder, "repaired")
        with _repacked(arguments.wheel, staged) as root:
            _move_program(root)
            _add_ucx(root)
            if not arguments.without_cuda:
                licences["cuda-runtime"] = _adopt_cuda_part(root).read_text()
        exclusions = [f"--exclude={name}" for name in _FROM_RDMA_CORE]
        _run("auditwheel", "repair", *exclusions, "-z", "0", "--wheel-dir", repaired, _only(staged, "*.whl"))
        wheel = _only(repaired, "*.whl")
        with _repacked(wheel, arguments.destination) as root:
            _add_licences(root, licences | _debian_licences(root))
    print(f"Built {arguments.destination / wheel.name}")


if __name__ == "__main__":
    main()
