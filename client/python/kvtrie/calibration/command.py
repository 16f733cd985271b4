"""`kvtrie calibrate`."""

import os
import sys
from pathlib import Path

import torch

from kvtrie import __version__
from kvtrie.calibration.estimate import estimate
from kvtrie.calibration.grouping import group_layers
from kvtrie.calibration.procedure import Measured, calibrate
from kvtrie.checkpoint import files_digest, weight_files
from kvtrie.files import write_whole
from kvtrie.offline.cost import ModelSize, matmul_rate
from kvtrie.offline.loading import choose_placement, load_config, load_model, load_tokenizer, model_fingerprint
from kvtrie.offline.promises import PROMISES
from kvtrie.offline.runner import Runner
from kvtrie.offline.sampling import sample_documents
from kvtrie.offline.text import read_pieces, text_files
from kvtrie.offline.windows import WindowShape, cut_windows, draw_split, tokenise
from kvtrie.offline.work import Work
from kvtrie.transformers.identity import checkpoint_digest

_DEFAULT_TEXT_TOKENS = 300_000
_DEFAULT_SAMPLED_TOKENS = 60_000


def run(name: str, text: Path | None, output: Path, device: str | None, max_tokens: int | None) -> None:
    """Raises ValueError or OSError for bad input, before any long work and without touching `output`."""
    files = text_files(text) if text else []
    if output.is_dir() or not os.access(output.parent, os.W_OK) or not output.parent.is_dir():
        raise ValueError(f"cannot write the profile to {output}: name a file in a folder that exists and is writable")
    if max_tokens is None:
        max_tokens = _DEFAULT_TEXT_TOKENS if text else _DEFAULT_SAMPLED_TOKENS

    placement, config = choose_placement(device), load_config(name)
    size = ModelSize.of(config)
    if not size.kv_width:
        raise ValueError(f"the model {name} has no attention layer, so it keeps no KV to make a profile of")
    text_config, tokenizer = config.get_text_config(decoder=True), load_tokenizer(name)
    shape = WindowShape.for_model(text_config)
    shape.require(max(max_tokens, 0) // shape.tokens, "--max-tokens")
    split, windows = None, max_tokens // shape.tokens
    if text:
        documents = tokenise(read_pieces(files, tokenizer), tokenizer)
        split = draw_split(cut_windows(documents, tokenizer, shape), shape, max_tokens)
        windows = len(split.fitting) + len(split.held_out)
    rate = matmul_rate(placement.device, placement.dtype)
    expected = estimate(size, text_config.hidden_size, shape, windows, placement, rate, torch.get_num_threads())
    print(expected, "" if text else "Sampling the text comes on top.", file=sys.stderr)

    source = [split.fitting, split.held_out] if split else max_tokens
    with Work("calibrate", __version__, before := model_fingerprint(name, placement), source) as work:
        runner = Runner(load_model(name, placement, gradients=True))
        # The files name it, whatever loading has made of their tensors.
        checkpoint = files_digest(weights) if (weights := weight_files(name)) else checkpoint_digest(runner.model)
        if model_fingerprint(name, placement) != before:
            raise ValueError(f"the files of {name} changed while they were read: run the command again")
        if split is None:
            torch.manual_seed(0)
            sampled = work.stage("text").json(lambda: list(sample_documents(runner, tokenizer, shape, max_tokens)))
            split = draw_split(cut_windows(sampled, tokenizer, shape), shape, max_tokens)
        groups = group_layers(runner.layout.layers, size.active_parameters)
        profile, measured = calibrate(runner, checkpoint, groups, shape, split, work)
        write_whole(output, profile)
    print(f"Wrote {output} ({len(profile) / 2**20:.1f} MiB), fitted on {len(split.fitting) * shape.tokens:,} tokens.")
    print(
        f"On {len(split.held_out)} held-out prompts of {shape.prefix:,} tokens, with KL in nats for whole / cut hits:"
    )
    print(_table(measured))


def _table(measured: dict[str, Measured]) -> str:
    lines = [f"  {'quality':8} {'vs bf16':>8}   {'KL':17}   TurboQuant's KL"]
    lines += [
        f"  {quality:8} {row.ratio:7.1f}x   {row.kl:.5f} / {row.cut_kl:.5f}   "
        f"{row.turboquant_kl:.5f} / {row.turboquant_cut_kl:.5f} at {PROMISES[quality][0]} bits"
        for quality, row in measured.items()
    ]
    return "\n".join(lines)
