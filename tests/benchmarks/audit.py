"""Counts the audit's alarms over sound hits, and over KV of LoRA adapters that has the base model's keys."""

import copy
import itertools
import logging
import re

import brevity
import peft
import torch
from real_model import parser_of
from speed import prefill
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvtrie.demo.engine import fastest_dtype
from kvtrie.node_process import NodeProcess
from kvtrie.offline.text import read_pieces
from kvtrie.transformers import connect

TOKENS, PROMPTS = 192, brevity.size(7, 1)  # An odd number, so that the audits meet each prompt.
SOUND_HITS, PLANTED_HITS = brevity.size(1000, 32), 100
STRENGTHS = brevity.size((0.05, 0.15, 0.3), (0.3,))


def adapted(model, strength):
    """A random adapter of rank 16, which changes every projection by this share of its norm."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(copy.deepcopy(model), config)
    for layer in tuned.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scaling["default"] *= float(strength * layer.weight.norm() / layer.get_delta_weight("default").norm())
    return tuned.merge_and_unload().eval()


def audited(store, prompts, caches, hits, salt):
    """The hit at which the store stopped, if it did, and the error of each audit."""
    for tokens, cache in zip(prompts, caches, strict=True):
        assert store.put(tokens, cache, salt=salt, verify=False).tokens == TOKENS
    totals = [0.0]
    for number, tokens in zip(range(1, hits + 1), itertools.cycle(prompts)):
        hit = store.get(tokens, salt=salt)
        totals.append(float(re.search(r"^kvtrie_client_audit_error_total (\S+)", store.metrics(), re.MULTILINE)[1]))
        if hit.reason == "mismatch":
            return f"stopped at hit {number}", totals
    return f"no alarm in {hits} hits", totals


@torch.no_grad()
def main():
    parser = parser_of(__doc__)
    parser.add_argument("--qualities", default="exact,high")
    arguments = parser.parse_args()
    logging.getLogger("kvtrie").disabled = True

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, fastest_dtype())).eval()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    documents = [
        x[:TOKENS] for x in tokenizer(list(read_pieces([arguments.text], tokenizer))).input_ids if len(x) >= TOKENS
    ]
    prompts = documents[:: max(len(documents) // PROMPTS, 1)][:PROMPTS]
    with NodeProcess() as node:
        for strength in (0, *STRENGTHS):
            writer = adapted(model, strength) if strength else model
            wanted, got = (x(torch.tensor(prompts[:1])).logits.float().log_softmax(-1) for x in (model, writer))
            print(
                f"weights changed by {strength:.0%}, for a KL of {(wanted.exp() * (wanted - got)).sum(-1).mean():.2f}"
            )
            caches = [prefill(writer, tokens) for tokens in prompts]
            for quality in arguments.qualities.split(","):
                store = connect(node.address, model, quality, None if quality == "exact" else arguments.profile)
                verdict, totals = audited(
                    store, prompts, caches, PLANTED_HITS if strength else SOUND_HITS, str(strength)
                )
                print(f"  {quality}: {verdict}, errors up to {max(b - a for a, b in itertools.pairwise(totals)):.3f}")


if __name__ == "__main__":
    main()
