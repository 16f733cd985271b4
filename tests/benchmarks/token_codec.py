"""Measures the codec tokens against the model's cross-entropy, through a real node and in an archive."""

import argparse
import copy
import math
import statistics
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from kvtrie import _native
from kvtrie.evaluation.documents import read_documents
from kvtrie.evaluation.trials import length_trials
from kvtrie.node_process import NodeProcess
from kvtrie.offline.windows import WindowShape
from kvtrie.transformers import Archiver, connect
from kvtrie.transformers.layout import probe
from kvtrie.transformers.odds import Predictor

BLOCK = _native.BLOCK_TOKENS

# Of a whole block's frame: its header, its links, its checksum and its payload's version.
HEADER_BYTES = 64 + 16 * 16 + 16 + 1


class CpuClock:
    def __init__(self):
        self.seconds = defaultdict(list)

    def __call__(self, name, function, *arguments):
        start = time.process_time()
        result = function(*arguments)
        self.seconds[name].append(time.process_time() - start)
        return result


def prefill(model, tokens):
    cache = DynamicCache(config=model.config)
    return cache, model.base_model(input_ids=torch.tensor([tokens]), cache=cache, use_cache=True).last_hidden_state[0]


def surprisals(model, hidden, tokens):
    """In bits. The first token has no prediction, and counts as free."""
    pieces = zip(hidden[:-1].split(BLOCK), torch.tensor(tokens[1:]).split(BLOCK), strict=True)
    nats = [
        torch.nn.functional.cross_entropy(model.lm_head(rows).float(), ids, reduction="none") for rows, ids in pieces
    ]
    return np.concatenate([[0], torch.cat(nats) / math.log(2)])


def same_kv(one, other):
    pairs = zip(one.layers, other.layers, strict=True)
    return all(torch.equal(a.keys, b.keys) and torch.equal(a.values, b.values) for a, b in pairs)


def tally(tokens, bits, frame_bytes):
    coded = 8 * (frame_bytes - tokens // BLOCK * HEADER_BYTES)
    return Counter(prompts=1, tokens=tokens, entropy=float(bits[:tokens].sum()), coded=coded, framed=8 * frame_bytes)


def show(name, total):
    entropy, coded, framed = (total[key] / total["tokens"] for key in ("entropy", "coded", "framed"))
    print(
        f"{name:12} {total['prompts']:3} prompts: cross-entropy {entropy:.3f}, coded {coded:.3f} "
        f"({coded / entropy - 1:+.2%}), with headers {framed:.2f} bits a token",
        flush=True,
    )


def measure_documents(model, address, documents, length, timed):
    """Each document is stored in two turns, under a salt of its own. The first of each source is read back."""
    store, totals, sources = connect(address, model, codec="tokens"), defaultdict(Counter), defaultdict(Counter)
    for number, document in enumerate(documents):
        tokens, salt = document.tokens[:length], str(number)
        cache, hidden = timed("prefill", prefill, model, tokens)
        bits, opening = surprisals(model, hidden, tokens), copy.deepcopy(cache)
        opening.crop(BLOCK - length)
        first = store.put(tokens[:BLOCK], opening, salt=salt).bytes
        sent = first + timed("put", lambda *both, salt=salt: store.put(*both, salt=salt), tokens, cache).bytes
        if document.domain not in sources:
            hit = timed("get", lambda ids, salt=salt: store.get(ids, salt=salt), tokens)
            assert (hit.tokens, hit.bytes) == (length, sent)
            assert same_kv(hit.cache, cache)
        totals[BLOCK].update(tally(BLOCK, bits, first))
        totals[length].update(tally(length, bits, sent))
        sources[document.domain].update(tally(length, bits, sent))
    for name, total in (totals | sources).items():
        show(str(name), total)


def measure_long(model, address, tokens):
    cache, hidden = prefill(model, tokens)
    sent = connect(address, model, codec="tokens", timeout=600).put(tokens, cache, salt="long")
    show(str(len(tokens)), tally(len(tokens), surprisals(model, hidden, tokens), sent.bytes))


def measure_packed(model, address, tokens, timed):
    store, (cache, _) = connect(address, model, codec="token_ids"), prefill(model, tokens)
    sent, hit = timed("token_ids put", store.put, tokens, cache), timed("token_ids get", store.get, tokens)
    assert same_kv(hit.cache, cache)
    print(f"token_ids: {8 * sent.bytes / len(tokens):.2f} bits a token with headers")


def measure_archive(model, tokens, timed):
    archiver, stepwise = Archiver(model), []
    archive = timed("archive pack", archiver.pack, tokens)
    hook = model.register_forward_hook(lambda _model, _ids, output: stepwise.append(output.logits[0, -1].numpy()))
    restored = timed("archive unpack", archiver.unpack, archive)
    hook.remove()
    assert restored.token_ids == tokens

    batched, cache = Predictor(model, probe(model)).predict(tokens)
    assert same_kv(restored.cache, cache)
    stepped = np.empty_like(batched[1:])
    _native.fill_odds(np.stack(stepwise), tokens[1:], stepped)
    finite = np.isfinite(stepped)
    drift = np.abs(stepped[finite] - batched[1:][finite]).max()
    print(f"archive: {len(archive)} bytes for {len(tokens)} tokens")
    print(
        f"log-odds in steps differ from the batch's by {drift:.1e} at most, of {_native.ODDS_TOLERANCE:.1e} tolerated"
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help='JSON lines with a "text", and optionally a "domain"')
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--documents", type=int, default=24)
    parser.add_argument("--long-blocks", type=int, default=31, help="of one prompt of joined documents; 0 for none")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).eval()
    tokenizer, shape = AutoTokenizer.from_pretrained(arguments.model), WindowShape.for_model(model.config)
    documents = read_documents(arguments.text, tokenizer, shape, arguments.documents)
    length, timed = shape.prefix // BLOCK * BLOCK, CpuClock()
    with NodeProcess() as node:
        measure_documents(model, node.address, documents, length, timed)
        measure_packed(model, node.address, documents[0].tokens[:length], timed)
        measure_archive(model, documents[0].tokens[:length], timed)
        if long := arguments.long_blocks * BLOCK:
            measure_long(model, node.address, length_trials(documents, [], tokenizer, shape, long)[0].tokens[:long])

    prefill_seconds = statistics.median(timed.seconds["prefill"])
    for name, all_seconds in timed.seconds.items():
        seconds = statistics.median(all_seconds)
        print(f"{name:15} {seconds:6.2f} CPU s, {seconds / prefill_seconds:5.2f} prefills ({len(all_seconds)} runs)")


if __name__ == "__main__":
    main()
