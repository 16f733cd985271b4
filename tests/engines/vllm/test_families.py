"""vLLM picks its platform once in a process, so the tests of its NVIDIA models run in one of their own."""

import subprocess
import sys
from pathlib import Path


def test_the_connector_serves_vllms_nvidia_models():
    subprocess.run([sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("on_hopper.py")], check=True)
