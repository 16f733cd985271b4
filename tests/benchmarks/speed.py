"""Times put and get against prefill in interleaved rounds, and at ten times the tokens."""

import itertools
import json
import re
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import brevity
import torch
from kvtrie._native import loadable_tokens
from real_model import parser_of
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from kvtrie.demo.engine import fastest_dtype
from kvtrie.node_process import NodeProcess
from kvtrie.transformers import connect

TOKENS = brevity.size(1024, 128)


def prefill(model, tokens, cache=None):
    """Without the output layer, which a prefill needs for one token only."""
    cache = DynamicCache(config=model.config) if cache is None else cache
    if rest := tokens[cache.get_seq_length() :]:
        model.base_model(input_ids=torch.tensor([rest]), cache=cache, use_cache=True)
    return cache


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


class Stopwatch:
    def __init__(self):
        self.seconds = defaultdict(list)

    def __call__(self, name, function, *arguments, **keywords):
        start = time.perf_counter()
        result = function(*arguments, **keywords)
        self.seconds[name].append(time.perf_counter() - start)
        return result

    def ratio(self, slower, faster):
        ratios = [a / b for a, b in zip(self.seconds[slower], self.seconds[faster], strict=True)]
        return f"{statistics.median(ratios):.1f}x (rounds {min(ratios):.1f} to {max(ratios):.1f})"


def working_memory(connect_store, tokens, cache):
    """The peak that a new store's first put and get add to the process, beside the KV that the get returns."""
    store = connect_store()
    peaks = []
    before = resident_mib("VmRSS")
    for call in (lambda: store.put(tokens, cache, salt="memory"), lambda: store.get(tokens, salt="memory")):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        assert call().tokens >= loadable_tokens(len(tokens))
        peaks.append(resident_mib("VmHWM") - before)
    return peaks[0], peaks[1] - sum(x.keys.nbytes + x.values.nbytes for x in cache.layers) / 2**20


@torch.no_grad()
def main():
    parser = parser_of(__doc__)
    parser.add_argument("--quality", default="high")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    dtype = fastest_dtype()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, dtype)).eval()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    lines = arguments.text.read_text(encoding="utf-8-sig").split("\n")
    documents = [tokenizer(json.loads(line)["text"]).input_ids for line in lines if line.strip()]
    prompts = itertools.cycle(tokens[:TOKENS] for tokens in documents[::3] if len(tokens) >= TOKENS)
    long_prompt = list(itertools.islice(itertools.cycle(itertools.chain(*documents)), 10 * TOKENS))

    timed = Stopwatch()
    with tempfile.TemporaryDirectory() as folder, NodeProcess("--data-dir", folder, "--memory", "2GiB") as node:

        def connect_writer():
            return connect(node.address, model, arguments.quality, arguments.profile)

        writer, reader = connect_writer(), connect(node.address, model, arguments.quality)
        long_cache = prefill(model, long_prompt)
        put_memory, get_memory = working_memory(connect_writer, long_prompt, long_cache)
        writer.put(long_prompt, long_cache)
        reader.get(long_prompt)
        for round_number in range(arguments.rounds):
            prompt, salt = next(prompts), str(round_number)
            cache = timed("prefill", prefill, model, prompt)
            for size, tokens, kv in (("", prompt, cache), (" x10", long_prompt, long_cache)):
                sent = timed("put" + size, writer.put, tokens, kv, salt=salt + size)
                hit = timed("get" + size, reader.get, tokens, salt=salt + size)
                assert hit.tokens >= loadable_tokens(len(tokens))
                assert hit.bytes == sent.bytes > 0
                if not size:
                    timed("the rest", prefill, model, tokens, hit.cache)
                del hit

    print(f"{arguments.quality}, {dtype}, {torch.get_num_threads()} threads, medians of {arguments.rounds} rounds")
    for name, seconds in timed.seconds.items():
        print(f"{name:8} {statistics.median(seconds) * 1000:8.1f} ms")
    for name in ("put", "get"):
        print(f"{name} is {timed.ratio('prefill', name)} faster than prefill")
        print(f"  ten times the tokens take {timed.ratio(f'{name} x10', name)}")
    timed.seconds["hit"] = [a + b for a, b in zip(timed.seconds["get"], timed.seconds["the rest"], strict=True)]
    print(f"with the tokens that it leaves to the model, get is {timed.ratio('prefill', 'hit')} faster than prefill")
    print(f"working memory for {10 * TOKENS} tokens: put {put_memory:.0f} MiB, get {get_memory:.0f} MiB")


if __name__ == "__main__":
    main()
