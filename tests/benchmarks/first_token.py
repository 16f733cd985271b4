"""Times the first token after a hit over a throttled link, at `high` and with raw bfloat16 KV, and after recomputing.

It moves itself into a network namespace whose loopback is throttled, so the model must be downloaded already.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys

import torch
from real_model import parser_of
from speed import Stopwatch, prefill
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvtrie.demo.engine import fastest_dtype
from kvtrie.node_process import NodeProcess
from kvtrie.transformers import connect


def first_token(model, prompt, store=None):
    """Returns the bytes that were fetched."""
    hit = store.get(prompt[:-1]) if store else None
    assert hit is None or hit.reason == "ok"
    pending = torch.tensor([prompt[hit.tokens if hit else 0 :]])
    model(input_ids=pending, cache=hit.cache if hit else None, use_cache=True, logits_to_keep=1).logits.argmax()
    return hit.bytes if hit else 0


@torch.no_grad()
def main():
    parser = parser_of(__doc__)
    parser.add_argument("--megabits", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.isolated:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--isolated"]
        os.execvpe(command[0], command, os.environ | {"HF_HUB_OFFLINE": "1"})
    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "9000"], check=True)
    throttle = ["tbf", "rate", f"{arguments.megabits}mbit", "burst", "32kb", "latency", "200ms"]
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *throttle], check=True)

    # Raw KV is always of 16 bits, and recomputing takes whichever type is faster here.
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).eval()
    fastest = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, fastest_dtype())).eval()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    lines = arguments.text.read_text(encoding="utf-8-sig").split("\n")
    documents = [tokenizer(json.loads(line)["text"]).input_ids for line in lines if line.strip()]
    prompts = [tokens[: arguments.tokens] for tokens in documents[::2] if len(tokens) >= arguments.tokens]

    timed, fetched = Stopwatch(), {"high": [], "raw": []}
    with NodeProcess() as node:
        # Shared memory would go round the throttle.
        stores = {
            "high": connect(node.address, model, "high", arguments.profile, transport="grpc"),
            "raw": connect(node.address, model, codec="raw", transport="grpc"),
        }
        for prompt in itertools.islice(itertools.cycle(prompts), arguments.rounds):
            cache = prefill(fastest, prompt[:-1])
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys.bfloat16(), layer.values.bfloat16()
            for store in stores.values():
                assert store.put(prompt[:-1], cache, verify=False).reason == "ok"
            for name, store in stores.items():
                fetched[name].append(timed(name, first_token, model, prompt, store))
            timed("recompute", first_token, fastest, prompt)

    print(f"{arguments.tokens} tokens, {arguments.megabits} Mb/s, medians of {arguments.rounds} rounds")
    for name, seconds in timed.seconds.items():
        megabytes = statistics.median(fetched.get(name, [0])) / 1e6
        print(f"{name:10} {statistics.median(seconds) * 1000:8.1f} ms {megabytes:7.2f} MB")
    print(f"high is {timed.ratio('raw', 'high')} faster than raw")
    print(f"high is {timed.ratio('recompute', 'high')} faster than recomputing in {fastest.dtype}")


if __name__ == "__main__":
    main()
