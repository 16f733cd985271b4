"""Stores edited prompts beside their originals and alone, through a real node, and compares bytes, KL and time.

The model computes in float32, and its KV is rounded to bfloat16.
"""

import hashlib
import json
import statistics
import time
from collections import defaultdict
from pathlib import Path

import torch
from brevity import size
from kvtrie._native import loadable_tokens
from real_model import parser_of
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from kvtrie.node_process import NodeProcess
from kvtrie.transformers import connect

PREFIX, CONTINUATION = size(1024, 768), 128
FIRST_LINE = "Date: 3 March. You are helping Ana from accounts.\n"


def edits_of(document, encode):
    """By name. Each is the whole document, of which a prompt takes the start."""
    first = encode(FIRST_LINE)
    replaced, inserted = encode(" the twelfth of June"), encode(" (Please note that this was corrected later on.)")
    return {
        "first line": encode("Date: 21 October. You are helping a new customer today.\n") + document,
        "first token too": encode("Ticket 88213, opened by Ravi.\n") + document,
        "three edits": first + document[:100] + replaced + document[104:400] + inserted + document[400:700]
        + document[720:],
    }  # fmt: skip


class Model:
    """Keeps what it has computed in `folder`, if there is one."""

    def __init__(self, name, folder):
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        self._name, self._folder = name, folder

    def kv(self, tokens):
        """As [layer, keys or values, batch, head, token, dim]."""

        def prefill():
            cache = self._model.base_model(input_ids=torch.tensor([tokens]), use_cache=True).cache
            return stacked(cache).bfloat16()

        return self._kept("kv", tokens, prefill)

    def cache_of(self, kv):
        cache = DynamicCache(config=self._model.config)
        for layer, (keys, values) in enumerate(kv):
            cache.update(keys, values, layer)
        return cache

    def log_probs(self, kv, tokens):
        def predict():
            cache = self.cache_of(kv.float())
            return self._model(input_ids=torch.tensor([tokens]), cache=cache).logits[0].log_softmax(-1)

        return self._kept("log-probs", (tokens, hashlib.sha256(kv.view(torch.uint8).numpy()).hexdigest()), predict)

    def _kept(self, kind, inputs, compute):
        if self._folder is None:
            return compute()
        path = self._folder / f"{kind}-{hashlib.sha256(repr((self._name, inputs)).encode()).hexdigest()[:16]}.pt"
        if not path.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            torch.save(compute(), path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
        return torch.load(path)


def stacked(cache):
    return torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])


def measure(model, writer, reader, tokens, salt):
    prompt, rest = tokens[:PREFIX], tokens[PREFIX : PREFIX + CONTINUATION]
    kv = model.kv(prompt)
    cache = model.cache_of(kv)
    began = time.process_time()
    sent = writer.put(prompt, cache, salt=salt, verify=False)
    written = time.process_time()
    hit = reader.get(prompt, salt=salt)
    read = time.process_time()
    assert (sent.tokens, hit.tokens) == (PREFIX, loadable_tokens(PREFIX)), (sent.reason, hit.reason)
    wanted = model.log_probs(kv, rest)
    got = model.log_probs(stacked(hit.cache), prompt[hit.tokens :] + rest)[-len(rest) :]
    divergence = float((wanted.exp() * (wanted - got)).sum(-1).mean())
    return {"sent": sent.bytes, "kl": divergence, "fetched": hit.bytes, "put": written - began, "get": read - written}


def report(name, beside, alone):
    def compared(field, unit, digits):
        ours, theirs = (statistics.mean(row[field] for row in rows) for rows in (beside, alone))
        return f"{ours * unit:.{digits}f} / {theirs * unit:.{digits}f} = {ours / theirs:.3f}"

    shares = [one["sent"] / other["sent"] for one, other in zip(beside, alone, strict=True)]
    print(f"{name}: means of {len(beside)} documents, beside the original / alone")
    print(f"  kB sent     {compared('sent', 1e-3, 1)}, from {min(shares):.3f} to {max(shares):.3f}")
    print(f"  KL          {compared('kl', 1, 5)}")
    print(f"  kB fetched  {compared('fetched', 1e-3, 1)}")
    print(f"  CPU ms      put {compared('put', 1e3, 0)}, get {compared('get', 1e3, 0)}", flush=True)


@torch.no_grad()
def main():
    parser = parser_of(__doc__)
    parser.add_argument("--quality", default="high")
    parser.add_argument("--edit", action="append", help="only these edits")
    parser.add_argument("--documents", type=int, help="only the first so many")
    parser.add_argument("--keep", type=Path, help="a folder for KV and predictions, which later runs reuse")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)

    def encode(text):
        return tokenizer(text, add_special_tokens=False).input_ids

    lines = arguments.text.read_text(encoding="utf-8-sig").split("\n")
    documents = [encode(json.loads(line)["text"]) for line in lines if line.strip()]
    documents = [tokens for tokens in documents if len(tokens) >= PREFIX + CONTINUATION][: arguments.documents]
    model = Model(arguments.model, arguments.keep)
    stored_as = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).eval()
    beside, alone, originals = defaultdict(list), defaultdict(list), []
    with NodeProcess() as node:
        near = connect(node.address, stored_as, arguments.quality, arguments.profile, near_duplicates=True, timeout=600)
        plain = connect(node.address, stored_as, arguments.quality, arguments.profile, timeout=600)
        for number, document in enumerate(documents):
            original = (encode(FIRST_LINE) + document)[:PREFIX]
            cache = model.cache_of(model.kv(original))
            for name, tokens in edits_of(document, encode).items():
                if arguments.edit and name not in arguments.edit:
                    continue
                # Both ways have the original, so that exact prefix sharing counts for neither.
                salts = f"{number} {name} beside", f"{number} {name} alone"
                originals.append(
                    [
                        x.put(original, cache, salt=y, verify=False).bytes
                        for x, y in zip((near, plain), salts, strict=True)
                    ]
                )
                beside[name].append(measure(model, near, plain, tokens, salts[0]))
                alone[name].append(measure(model, plain, plain, tokens, salts[1]))
    for name in beside:
        report(name, beside[name], alone[name])
    findable, bare = map(statistics.mean, zip(*originals, strict=True))
    print(f"an original takes {bare / 1e3:.1f} kB, and {(findable - bare) / 1e3:.1f} kB more to be found")


if __name__ == "__main__":
    main()
