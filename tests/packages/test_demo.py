"""The main job from each package: a real model prefills in one process, and decodes in another from a node's KV."""

import re

import pytest
from environment import CHECKOUT


@pytest.fixture(scope="module")
def lenders(pytestconfig):
    """The folders that have the extra's packages already, so that PyTorch is installed once at most."""
    return [given] if (given := pytestconfig.getoption("transformers_from")) else []


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_real_model_answers_from_fetched_kv(origin, install, lenders, request, pytestconfig):
    package = request.getfixturevalue("wheel") if origin == "wheel" else f"git+{CHECKOUT.as_uri()}"
    environment = install(package)
    if lenders:
        environment.borrow(lenders[0])
    environment.pip("install", "kvtrie[transformers]")
    lenders.append(environment.site_packages)
    document = environment.folder / "document.txt"
    document.write_text((CHECKOUT / "LICENSE").read_text()[:1800])
    profile = pytestconfig.getoption("profile")
    quality = ["--profile", profile.resolve()] if profile else ["--quality", "exact"]

    printed = environment.python("-m", "kvtrie.demo", "--prompt", document, *quality)
    print(printed)
    prompts = re.findall(r"(\d+) tokens, of which the decoder fetched (\d+)", printed)
    assert [int(asked) - int(fetched) for asked, fetched in prompts] == [1, 1]
    assert "Apache" in " ".join(re.findall(r"From fetched KV(.*?)Uncached", printed, re.DOTALL))
    assert "--max-tokens" in environment.kvtrie("calibrate", "--help")
