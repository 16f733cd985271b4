"""Size and quality of a profile through a real node, beside TurboQuant. docs/performance.md has the method."""

import argparse
import copy
import json
import random
import statistics
from collections import defaultdict
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvtrie.calibration.procedure import PROMISES
from kvtrie.calibration.runner import Runner, divergence
from kvtrie.calibration.turboquant import quantise_rows
from kvtrie.node_process import NodeProcess
from kvtrie.transformers import connect
from kvtrie.transformers.caches import cache_of
from kvtrie.transformers.layout import probe

PREFIX, CONTINUATION, LINK = 1024, 128, 16

# The published recall figures depend on these places, and on the sentences and the seed below.
PLACES = ("harbour", "library", "garden", "station")


class ThroughNode:
    """Stores and loads bfloat16 KV, while the model that is scored computes in float32."""

    def __init__(self, address, runner, quality, profile):
        self.runner = runner
        self.model = copy.deepcopy(runner.model)
        for parameter in self.model.parameters():
            parameter.data = parameter.data.bfloat16()
        self.layout = probe(self.model)
        self.writer = connect(address, self.model, quality, profile)
        self.reader = connect(address, self.model, quality)
        self.prompts = 0

    def __call__(self, tokens, rows, ends):
        self.prompts += 1
        salt = str(self.prompts)  # No prompt gains from another's prefix.
        cache = cache_of(self.model.config, self.layout, self.runner.layers(rows), len(rows))
        sent = self.writer.put(tokens, cache, salt=salt)
        hits = [self.reader.get(tokens[:end], salt=salt) for end in ends]
        assert [hit.tokens for hit in hits] == ends
        return [self.runner.rows_of(hit.cache) for hit in hits], sent.bytes


def turboquant(runner, bits):
    def code(tokens, rows, ends):
        quantised = quantise_rows(runner, rows, bits)
        norms = 2 * sum(plane.shape[0] for plane in runner.planes(rows)) * len(rows)
        return [quantised[:end] for end in ends], rows.numel() * bits / 8 + norms

    return code


def plant_codes(tokens, encode, generator):
    """Overwrites four stretches with six-digit codes. Returns the prefix, the questions, and where the answers lie."""
    prefix, questions, answers = tokens[:PREFIX], [], []
    starts = generator.sample(range(80, PREFIX - 160, 40), len(PLACES))
    for place, start in zip(PLACES, starts, strict=True):
        lead = encode(f"\nThe secret code for the {place} is")
        code = encode(f" {generator.randrange(100_000, 1_000_000)}")
        sentence = lead + code + encode(".\n")
        prefix[start : start + len(sentence)] = sentence
        answers.append(range(len(questions) + len(lead), len(questions) + len(lead) + len(code)))
        questions += sentence
    return prefix, questions, answers


def score_hits(runner, codecs, tokens, cut, figures):
    rows, ends = runner.prefill(tokens[:PREFIX]), [PREFIX, cut]
    references = [runner.log_probs(rows[:end], tokens[end : end + CONTINUATION]) for end in ends]
    for name, codec in codecs.items():
        hits, size = codec(tokens[:PREFIX], rows, ends)
        whole, short = (runner.log_probs(hit, tokens[len(hit) : len(hit) + CONTINUATION]) for hit in hits)
        figures[name]["bits a value"].append(8 * size / rows.numel())
        figures[name]["KL"].append(divergence(references[0], whole))
        figures[name]["KL, cut"].append(divergence(references[1], short))
        figures[name]["top-1"].append(float((whole.argmax(-1) == references[0].argmax(-1)).float().mean()))


def score_recall(runner, codecs, planted, figures):
    prefix, questions, answers = planted
    rows = runner.prefill(prefix)
    loaded = {name: codec(prefix, rows, [PREFIX])[0][0] for name, codec in codecs.items()}
    for name, kv in (loaded | {"original": rows}).items():
        predicted = runner.log_probs(kv, questions)
        for answer in answers:
            figures[name]["recall"].append(float(all(predicted[i - 1].argmax() == questions[i] for i in answer)))
            figures[name]["recall loss"].append(-sum(float(predicted[i - 1, questions[i]]) for i in answer))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", type=Path)
    parser.add_argument("text", type=Path, help='JSON lines with a "text" that calibration never saw')
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--qualities", nargs="+", default=list(PROMISES), choices=list(PROMISES))
    arguments = parser.parse_args()

    runner = Runner(AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)

    def encode(text):
        return tokenizer(text).input_ids

    lines = arguments.text.read_text(encoding="utf-8-sig").split("\n")
    documents = [encode(json.loads(line)["text"]) for line in lines if line.strip()]
    documents = [tokens for tokens in documents if len(tokens) >= PREFIX + CONTINUATION]
    figures = defaultdict(lambda: defaultdict(list))
    codes, cuts = random.Random(0), random.Random(1)
    with NodeProcess() as node:
        codecs = {}
        for quality in arguments.qualities:
            bits = PROMISES[quality][0]
            codecs[quality] = ThroughNode(node.address, runner, quality, arguments.profile)
            codecs[f"TurboQuant, {bits} bits"] = turboquant(runner, bits)
        for tokens in tqdm(documents, unit="document"):
            score_hits(runner, codecs, tokens, cuts.randrange(1, PREFIX // LINK) * LINK, figures)
            score_recall(runner, codecs, plant_codes(tokens, encode, codes), figures)

    print(f"{len(documents)} documents; means, with standard errors")
    for name, columns in figures.items():
        cells = [
            f"{key} {statistics.mean(x):.4g} ±{statistics.stdev(x) / len(x) ** 0.5:.2g}" for key, x in columns.items()
        ]
        if "bits a value" in columns:
            cells.insert(0, f"{16 / statistics.mean(columns['bits a value']):.1f}x")
        print(f"{name:20}", " | ".join(cells))


if __name__ == "__main__":
    main()
