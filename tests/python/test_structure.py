"""The rules of CONTRIBUTING.md that a compiler does not check."""

import json
import re
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]

# What each folder may include beside itself. The longest prefix of a file's path decides.
FOUNDATION = ["common/base", "common/async", "common/buffer"]
PIPELINE = ["common", "kernels", "client/types", "client/profiles", "client/core"]
MAY_INCLUDE = {
    "common/base": [],
    "common/async": ["common/base"],
    "common/buffer": ["common/base"],
    "common/keys": ["common/base"],
    "common/frame": [*FOUNDATION, "common/keys"],
    "common": [],
    "kernels": ["common/base", "common/buffer/shared_bytes.h"],
    "services/eviction": ["common", "services/entry_id.h"],
    "services/storage": ["common", "services/entry_id.h", "services/metrics.h", "services/settings.h"],
    "services/cli": ["common", "kernels", "client", "services"],
    "services": ["common"],
    "client/types": ["common", "kernels"],
    "client/profiles": ["common", "kernels"],
    "client/core": PIPELINE,
    "client/lookup": PIPELINE,
    "client/publishing": [*PIPELINE, "client/lookup"],
    "client/events": [*PIPELINE, "client/lookup"],
    "client/read": [*PIPELINE, "client/lookup"],
    "client/write": [*PIPELINE, "client/lookup"],
    "client/parallel": [*PIPELINE, "client/lookup", "client/read", "client/write"],
    "client/extensions": [*PIPELINE, "client/lookup", "client/read", "client/write"],
    "client/api": ["common", "kernels", "client"],
    "client/python": ["common", "kernels", "client"],
}


def wrong_includes(path, text):
    folder = max((folder for folder in MAY_INCLUDE if Path(path).is_relative_to(folder)), key=len)
    allowed = [folder, *MAY_INCLUDE[folder]]
    included = re.findall(r'^#include "((?:client|common|kernels|services|tests)/.*)"', text, re.MULTILINE)
    return [f"{path}: {other}" for other in included if not any(map(Path(other).is_relative_to, allowed))]


def sources(*patterns):
    folders = ("client", "common", "kernels", "services")
    return [path for folder in folders for pattern in patterns for path in (CHECKOUT / folder).rglob(pattern)]


def test_includes_go_in_one_direction():
    paths = sources("*.h", "*.cpp", "*.cu", "*.cuh")
    assert len(paths) > 300
    assert [line for path in paths for line in wrong_includes(path.relative_to(CHECKOUT), path.read_text())] == []


@pytest.mark.parametrize(
    ("path", "other"),
    [
        ("services/rpc/node.cpp", "kernels/codecs/codec.h"),
        ("client/read/reader.cpp", "client/extensions/near_duplicates/base_cache.h"),
        ("kernels/codecs/raw/raw.cpp", "common/rpc/wire.h"),
    ],
)
def test_an_include_in_the_wrong_direction_is_found(path, other):
    assert wrong_includes(path, f'#include "{other}"\n') == [f"{path}: {other}"]


def test_the_index_has_a_compile_command_for_every_source_file(tmp_path):
    subprocess.run(["cmake", "--preset", "index", "-B", tmp_path], cwd=CHECKOUT, check=True, capture_output=True)
    listed = {Path(entry["file"]).resolve() for entry in json.loads((tmp_path / "compile_commands.json").read_text())}
    needs_nccl = CHECKOUT / "kernels/cuda/runtime/nccl_collective.cpp"
    assert {path.resolve() for path in sources("*.cpp") if path != needs_nccl} - listed == set()


def test_no_two_headers_define_one_name():
    """The program links the client and the node, and the linker would silently take one's members for the other's."""
    defined = {}
    for path in sources("*.h"):
        text = path.read_text()
        space = re.search(r"^namespace (\S+) \{", text, re.MULTILINE)
        pattern = r"^(?:class|struct|enum class) (?:alignas\(\d+\) )?(\w+)(?: final)?(?: :[^;{]*)? \{"
        for name in re.findall(pattern, text, re.MULTILINE):
            defined.setdefault((space and space[1], name), set()).add(path)
    assert len(defined) > 300
    assert {name: paths for name, paths in defined.items() if len(paths) > 1} == {}
