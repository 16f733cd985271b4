import json
import os
import random

import pytest
import torch
from support import WORDS, tiny_config
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from kvtrie.calibration.command import run
from kvtrie.node_process import NodeProcess
from kvtrie.transformers import connect

pytest.register_assert_rewrite("connector_cases", "hint_cases", "promise_cases", "oracle")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    os.environ["KVTRIE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A checkpoint of a small random Llama, with a tokenizer of made-up words."""
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(tiny_config()).to(torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token=WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@pytest.fixture
def model(model_folder):
    return AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32).eval()


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    generator = random.Random(0)
    path = tmp_path_factory.mktemp("text") / "text.jsonl"
    path.write_text("\n".join(json.dumps({"text": " ".join(generator.choices(WORDS, k=900))}) for _ in range(40)))
    return path


@pytest.fixture(scope="session")
def profile(model_folder, text_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "tiny.kvprofile"
    run(str(model_folder), text_file, path, "cpu", None)
    return path


@pytest.fixture
def node(tmp_path):
    with NodeProcess("--data-dir", tmp_path / "data") as started:
        yield started


@pytest.fixture(scope="module")
def address():
    with NodeProcess() as node:
        yield node.address


@pytest.fixture
def open_store(address, request):
    """Each test has keys of its own."""
    return lambda model, **options: connect(address, model, weights_id=request.node.name, **options)
