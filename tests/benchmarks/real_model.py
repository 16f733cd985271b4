"""The arguments of the benchmarks that code a real model's KV."""

import argparse
from pathlib import Path


def parser_of(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("profile", type=Path)
    parser.add_argument("text", type=Path, help='JSON lines with a "text"')
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    return parser
