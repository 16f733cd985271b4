import os
import sysconfig

import pytest

os.environ["DO_NOT_TRACK"] = "1"
os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]  # SGLang runs ninja.


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KVTRIE_CACHE_DIR", str(tmp_path / "cache"))
