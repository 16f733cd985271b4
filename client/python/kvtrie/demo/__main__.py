"""Runs the demo and prints what it measured."""

import argparse
import multiprocessing
import sys
import tempfile
import textwrap
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from kvtrie import _native
from kvtrie.demo import engine
from kvtrie.demo.quick_profile import quick_profile
from kvtrie.node_process import NodeProcess

T = TypeVar("T")

_QUESTIONS = ["What is the document above about? Answer in one sentence.", "What is the title of the document above?"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description="Prefill in one process, decode in another.")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name, or a folder"
    )
    parser.add_argument(
        "--prompt",
        type=Path,
        metavar="FILE",
        required=True,
        help="a UTF-8 document to ask about (default: the licence)",
    )
    parser.add_argument("--question", action="append", metavar="TEXT", help="a question about it; may be repeated")
    parser.add_argument("--quality", default="high", choices=["exact", "high", "medium", "low"])
    parser.add_argument("--profile", type=Path, help="from `kvtrie calibrate` (default: make a quick one)")
    parser.add_argument("--address", metavar="HOST:PORT", help="a node that is running (default: start one)")
    parser.add_argument("--keep-going", action="store_true", help="then store and load prompts until interrupted")
    parser.add_argument("--metrics-listen", metavar="HOST:PORT", help="where --keep-going serves Prometheus metrics")
    arguments = parser.parse_args()
    if arguments.metrics_listen is not None and not arguments.keep_going:
        parser.error("--metrics-listen needs --keep-going")
    try:
        with ExitStack() as held:
            _run(arguments, held)
    except (OSError, ValueError) as error:
        sys.exit(f"demo: {error}")


def _run(arguments: argparse.Namespace, held: ExitStack) -> None:
    document = _read(arguments.prompt)
    questions = arguments.question or _QUESTIONS
    questions = questions if len(questions) > 1 else [*questions, _QUESTIONS[1]]
    profile = arguments.profile
    if profile is None and arguments.quality != "exact":
        profile = quick_profile(arguments.model)

    address = arguments.address
    if address is None:
        address = held.enter_context(
            NodeProcess("--data-dir", held.enter_context(tempfile.TemporaryDirectory()))
        ).address
    job = engine.Job(address, arguments.model, engine.fastest_dtype(), arguments.quality, document, questions)
    print(f"\nThe node is at {address}. Model: {job.model} in {job.dtype}. Quality: {job.quality}.")
    print("Prefilling in one process...", flush=True)
    prefilled = _in_new_process(engine.prefill, job, profile)
    print("Decoding in another...", flush=True)
    decoded = _in_new_process(engine.decode, job)
    for number, results in enumerate(zip(questions, prefilled, decoded, strict=True), 1):
        _report(number, *results)
    left = 0 if arguments.quality == "exact" else _native.RECOMPUTED_TOKENS
    if any(read.hit_tokens < written.tokens - 1 - left for written, read in zip(prefilled, decoded, strict=True)):
        sys.exit("demo: the decode process did not get all that was prefilled")
    if arguments.keep_going:
        print("\nStoring and loading a prompt every second, until interrupted.", flush=True)
        with suppress(KeyboardInterrupt):
            engine.keep_going(job, profile, arguments.metrics_listen)


def _read(path: Path) -> str:
    try:
        document = path.read_text(encoding="utf-8-sig").strip()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    if not document:
        raise ValueError(f"{path} is empty")
    return document


def _in_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _report(number: int, question: str, written: engine.Prefilled, read: engine.Decoded) -> None:
    cached, uncached = read.cached.first_token_seconds, read.uncached.first_token_seconds
    sent = "nothing"
    if written.bytes:
        sent = (
            f"{written.bytes:,} bytes in {written.put_seconds * 1000:,.0f} ms, against {written.bf16_bytes:,} in bf16 "
            f"(ratio {written.bf16_bytes / written.bytes:.1f}x)"
        )
    rows = {
        "From fetched KV": read.cached.text,
        "Uncached": read.uncached.text,
        "Prompt": f"{written.tokens:,} tokens, of which the decoder fetched {read.hit_tokens:,}",
        "Reused": f"{written.already_stored:,} tokens were stored already, so neither computed nor sent",
        "Sent": sent,
        "First token": f"{cached:.3f} s, against {uncached:.3f} s recomputing (ratio {uncached / cached:.1f}x)",
    }
    print(f"\nQuestion {number}: {question}")
    for label, text in rows.items():
        print(textwrap.fill(text or "(nothing)", 110, initial_indent=f"  {label:17}", subsequent_indent=" " * 19))


if __name__ == "__main__":
    main()
