"""A small profile for the demo, from text that every Python installation has."""

import hashlib
import json
import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from kvtrie import _native
from kvtrie.calibration.command import run
from kvtrie.files import cache_folder
from kvtrie.transformers.identity import checkpoint_digest, settings

_TOKENS = 18_500
_SOURCE_FILES = ("argparse.py", "difflib.py")


def quick_profile(name: str) -> Path:
    """Makes it the first time, and finds it afterwards."""
    transformers_logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(name)
    key = hashlib.sha256(f"{_native.PROFILE_VERSION} {checkpoint_digest(model)} {settings(model)}".encode())
    del model
    path = cache_folder("demo") / f"{key.hexdigest()[:16]}.kvprofile"
    advice = "`kvtrie calibrate` on more text, and on text like yours, gives smaller frames and surer quality"
    if path.exists():
        print(f"Using the quick, small profile from an earlier run, {path}.\n{advice}.", flush=True)
        return path

    print(
        f"Making a quick, small profile from {_TOKENS:,} tokens of Python's own manual and source. This happens once, "
        f"and takes about 4 minutes for the default model on 2 cores.\n{advice}.",
        flush=True,
    )
    library = Path(sysconfig.get_path("stdlib"))
    documents = [*topics.values(), *((library / file).read_text(encoding="utf-8") for file in _SOURCE_FILES)]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder) / "text.jsonl"
        text.write_text("\n".join(json.dumps({"text": document}) for document in documents))
        run(name, text, path, "cpu", _TOKENS)
    return path
