"""`kvtrie calibrate`."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvtrie.calibration.procedure import PROMISES, Measured, calibrate
from kvtrie.calibration.runner import Runner
from kvtrie.calibration.sampling import sample_documents
from kvtrie.calibration.text import read_pieces, text_files
from kvtrie.calibration.windows import WindowShape, cut_windows, draw_split, tokenise
from kvtrie.files import write_whole

_DEFAULT_TEXT_TOKENS = 300_000
_DEFAULT_SAMPLED_TOKENS = 60_000


def run(name: str, text: Path | None, output: Path, device: str | None, max_tokens: int | None) -> None:
    """Raises ValueError or OSError for bad input, before any long work and without touching `output`."""
    files = text_files(text) if text else []
    if output.is_dir() or not os.access(output.parent, os.W_OK) or not output.parent.is_dir():
        raise ValueError(f"cannot write the profile to {output}: name a file in a folder that exists and is writable")
    if max_tokens is None:
        max_tokens = _DEFAULT_TEXT_TOKENS if text else _DEFAULT_SAMPLED_TOKENS

    torch.manual_seed(0)
    runner = Runner(_load(name, _choose_device(device)))
    tokenizer = AutoTokenizer.from_pretrained(name)
    shape = WindowShape.for_model(runner.model.config)
    shape.require(max(max_tokens, 0) // shape.tokens, "--max-tokens")
    if text:
        documents = tokenise(read_pieces(files, tokenizer), tokenizer)
    else:
        documents = sample_documents(runner, tokenizer, shape, max_tokens)
    split = draw_split(cut_windows(documents, tokenizer, shape), shape, max_tokens)

    profile, measured = calibrate(runner, shape, split)
    write_whole(output, profile)
    print(f"Wrote {output} ({len(profile) / 2**20:.1f} MiB), fitted on {len(split.fitting) * shape.tokens:,} tokens.")
    print(
        f"On {len(split.held_out)} held-out prompts of {shape.prefix:,} tokens, with KL in nats for whole / cut hits:"
    )
    print(_table(measured))


def _choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"the device {name} is not usable: {error}") from None
    return device


def _load(name: str, device: torch.device) -> Any:
    # Many CPUs are ten times slower in bfloat16. A profile serves every dtype, whichever made it.
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the model {name}: {error}") from None
    return model.to(device).eval().requires_grad_(False)


def _table(measured: dict[str, Measured]) -> str:
    lines = [f"  {'quality':8} {'vs bf16':>8}   {'KL':17}   TurboQuant's KL"]
    lines += [
        f"  {quality:8} {row.ratio:7.1f}x   {row.kl:.5f} / {row.cut_kl:.5f}   "
        f"{row.turboquant_kl:.5f} / {row.turboquant_cut_kl:.5f} at {PROMISES[quality][0]} bits"
        for quality, row in measured.items()
    ]
    return "\n".join(lines)
