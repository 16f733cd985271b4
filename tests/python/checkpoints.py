"""Saves a small architecture as a checkpoint, and calibrates it in a second or two."""

import random
import string

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kvtrie.calibration.command import run


def letters(path, seed=0):
    path.write_text("".join(random.Random(seed).choices(string.ascii_letters, k=1700)))
    return path


def save(architecture, folder, **changes):
    """With a token for each byte, which survives whichever class of tokenizer the model's type picks."""
    architecture.model(torch.bfloat16, **{"max_position_embeddings": 128} | changes).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def calibrate(folder):
    run(str(folder), letters(folder / "text.txt"), folder / "model.kvprofile", "cpu", None)
    return folder / "model.kvprofile"
