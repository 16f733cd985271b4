"""`kvtrie calibrate`."""

import os
import shlex
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from kvtrie import __version__, _native, credentials
from kvtrie.calibration.cases import CODES
from kvtrie.calibration.estimate import estimate
from kvtrie.calibration.grouping import group_layers
from kvtrie.calibration.procedure import Material, Measured, calibrate
from kvtrie.checkpoint import files_digest, weight_files
from kvtrie.files import cache_folder, write_whole
from kvtrie.offline.cost import ModelSize, matmul_rate
from kvtrie.offline.fingerprint import fingerprint
from kvtrie.offline.loading import choose_placement, load_config, load_model, load_tokenizer, model_fingerprint
from kvtrie.offline.questions import read_quizzes
from kvtrie.offline.runner import Runner
from kvtrie.offline.sampling import sample_documents
from kvtrie.offline.text import read_pieces, text_files
from kvtrie.offline.windows import WindowShape, cut_windows, draw_split, tokenise
from kvtrie.offline.work import Work
from kvtrie.transformers.identity import checkpoint_digest

_DEFAULT_TEXT_TOKENS = 300_000
_DEFAULT_SAMPLED_TOKENS = 60_000
_QUESTIONS = 100
_LONG_SECONDS = 7200


def run(
    name: str,
    text: Path | None,
    output: Path | None,
    device: str | None,
    max_tokens: int | None,
    *,
    publish: str | None = None,
    questions: Path | None = None,
) -> None:
    """Raises ValueError or OSError for bad input, before any long work and without touching `output`."""
    files = text_files(text) if text else []
    if output is None and publish is None:
        raise ValueError("say where the profile goes, with --publish ADDRESS or --output FILE")
    if output and (output.is_dir() or not os.access(output.parent, os.W_OK) or not output.parent.is_dir()):
        raise ValueError(f"cannot write the profile to {output}: name a file in a folder that exists and is writable")
    if publish is not None:
        _publisher(publish)
    if max_tokens is None:
        max_tokens = _DEFAULT_TEXT_TOKENS if text else _DEFAULT_SAMPLED_TOKENS

    placement, config = choose_placement(device), load_config(name)
    size = ModelSize.of(config)
    if not size.kv_width:
        raise ValueError(f"the model {name} has no attention layer, so it keeps no KV to make a profile of")
    placement = placement.for_parameters(size.parameters)
    text_config, tokenizer = config.get_text_config(decoder=True), load_tokenizer(name)
    shape = WindowShape.for_model(text_config)
    shape.require(max(max_tokens, 0) // shape.tokens, "--max-tokens")
    split, windows = None, max_tokens // shape.tokens
    if text:
        documents = tokenise(read_pieces(files, tokenizer), tokenizer)
        split = draw_split(cut_windows(documents, tokenizer, shape), shape, max_tokens)
        windows = len(split.fitting) + len(split.held_out)
    quizzes = read_quizzes(questions, tokenizer, shape.prefix, _QUESTIONS) if questions else []
    rate = matmul_rate(placement.device, placement.dtype)
    expected = estimate(size, text_config.hidden_size, shape, windows, placement, rate, torch.get_num_threads())
    print(expected, "" if text else "Sampling the text comes on top.", file=sys.stderr)
    if expected.seconds > _LONG_SECONDS:
        print("A GPU, or a smaller --max-tokens, would shorten that.", file=sys.stderr)

    source = [split.fitting, split.held_out] if split else max_tokens
    before = model_fingerprint(name, placement)
    with Work("calibrate", __version__, _native.PROFILE_VERSION, before, source, list(map(asdict, quizzes))) as work:
        runner = Runner(load_model(name, placement, gradients=True))
        # The files name it, whatever loading has made of their tensors.
        checkpoint = files_digest(weights) if (weights := weight_files(name)) else checkpoint_digest(runner.model)
        if model_fingerprint(name, placement) != before:
            raise ValueError(f"the files of {name} changed while they were read: run the command again")
        if split is None:
            torch.manual_seed(0)
            sampled = work.stage("text").json(lambda: list(sample_documents(runner, tokenizer, shape, max_tokens)))
            split = draw_split(cut_windows(sampled, tokenizer, shape), shape, max_tokens)
        groups = group_layers(runner.layout.layers)
        names = {"checkpoint": checkpoint, "model": name}
        profile, measured = calibrate(runner, names, groups, Material(tokenizer, shape, split, quizzes), work)
        output = output or cache_folder("calibrated") / f"{fingerprint(profile)}.kvprofile"
        write_whole(output, profile)
    print(f"Wrote {output} ({len(profile) / 2**20:.1f} MiB), fitted on {len(split.fitting) * shape.tokens:,} tokens.")
    print(
        f"On {len(split.held_out)} held-out prompts of {shape.prefix:,} tokens, with TurboQuant's figure in brackets:"
    )
    print(_table(measured))
    if publish is not None:
        _publish(publish, output)


def _publisher(address: str) -> _native.Publisher:
    try:
        publisher = _native.Publisher(address, credentials.of())
        publisher.check_right()
    except ValueError as error:
        raise ValueError(f"cannot publish at {address}: {error}") from None
    return publisher


def _publish(address: str, profile: Path) -> None:
    try:
        published = _publisher(address).publish(profile)
    except ValueError as error:
        again = shlex.join(["kvtrie", "profiles", address, "--publish", str(profile)])
        raise ValueError(f"{error}. The current profile stays. To try again, run: {again}") from None
    print(f"Published it as {published[:12]}. Writers of a lossy quality take it up within seconds.")


def _table(measured: dict[str, Measured]) -> str:
    rows = [["", *measured], ["smaller than bf16", *(f"{x.ratio:.1f}x" for x in measured.values())]]
    for kind in measured["high"].scores:
        name = "loss on codes" if kind == CODES else f"KL on {kind}"
        rows.append([name, *(f"{x.scores[kind]:.4f} ({x.turboquant[kind]:.4f})" for x in measured.values())])
    return "\n".join(f"  {name:36}" + "".join(f"{cell:20}" for cell in cells).rstrip() for name, *cells in rows)
