"""Both packages on a minimal Debian that has only Python. It needs mmdebstrap, and root or user namespaces."""

import platform
import shlex
import shutil
import sys
from pathlib import Path

from environment import CHECKOUT, run


def test_the_wheel_serves_there_and_a_source_install_names_all_that_it_lacks(wheel, tmp_path):
    system = platform.freedesktop_os_release()
    assert system["ID"] == "debian", "the root is of this system's release, which must be Debian's"
    shutil.copy(wheel, tmp_path)
    shutil.copy(Path(__file__).with_name("on_clean_system.sh"), tmp_path)
    run("git", "-C", CHECKOUT, "archive", "--prefix=kvtrie/", "--output", tmp_path / "source.tar", "HEAD")
    build_tools = ["cmake", "nanobind", "ninja", "scikit-build-core"]
    run(sys.executable, "-m", "pip", "download", "--dest", tmp_path / "index", *build_tools)

    hooks = [f"sync-in {shlex.quote(str(tmp_path))} /root", 'chroot "$1" env -i bash /root/on_clean_system.sh']
    options = ["--variant=minbase", "--include=python3-venv", *(f"--customize-hook={hook}" for hook in hooks)]
    print(run("mmdebstrap", *options, system["VERSION_CODENAME"], "/dev/null"))
