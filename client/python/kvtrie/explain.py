"""`kvtrie explain`: asks the cluster why a prompt misses, for vLLM's servers or for a reader in transformers."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any

from kvtrie import _native
from kvtrie.prompts.causes import Cause, cause_of
from kvtrie.prompts.command_line import credentials_of, model_of, query_of, tokenizers_of
from kvtrie.prompts.flags import TRANSFORMERS_FLAGS
from kvtrie.prompts.query import Query
from kvtrie.prompts.servers import Model, UnknownModelError, answer_of, look_up
from kvtrie.vllm.onlooker import ClusterError


def run(arguments: argparse.Namespace) -> None:
    query = query_of(arguments)
    flag = next((name for name in TRANSFORMERS_FLAGS if getattr(arguments, name) is not None), None)
    if flag and arguments.engine == "vllm":
        raise ValueError(f"--{flag.replace('_', '-')} is for transformers, and a vLLM server says its own")
    if not flag and arguments.engine != "transformers":
        try:
            return _explain_for_vllm(arguments, query, model_of(arguments))
        except ClusterError as error:
            cause = Cause(0, "unreachable", [], f"No node has said which servers there are ({error}).")
            return _print(arguments, cause, {"prompt_tokens": query.token_ids and len(query.token_ids)})
        except UnknownModelError as error:
            if arguments.engine == "vllm":
                raise
            print(f"kvtrie explain: {error}, so this is for a reader in transformers", file=sys.stderr)
    return _explain_for_transformers(arguments, query)


def _explain_for_vllm(arguments: argparse.Namespace, query: Query, model: Model) -> None:
    all_servers, tokenizers = model.servers(), tokenizers_of(arguments)
    tokens = tokenizers.tokens(query, model.names, model.frontend)
    hits = look_up(all_servers, query, tokens)
    answer, causes = answer_of(hits), [cause_of(hit, hits) for hit in hits]
    for summary, cause in zip(answer["servers"], causes, strict=True):
        summary |= {"cause": cause.cause, "text": cause.text}
    worst = min(causes, key=lambda cause: (cause.cause in ("none", "shadow"), cause.cause == "shadow", cause.tokens))
    _print(arguments, worst, answer)
    if arguments.json:
        return
    _quote(worst, tokens, query, lambda part: tokenizers.of(model.names, model.frontend).decode(query.model, part))
    for summary in answer["servers"] if len(hits) > 1 else ():
        facts = "".join(f", {name} {summary['facts'][name]}" for name in answer["mismatch"])
        print(
            _printable(f"{', '.join(summary['roles'])}{facts}: {summary['cause']}, {summary['cached_tokens']} stored")
        )


def _explain_for_transformers(arguments: argparse.Namespace, query: Query) -> None:
    from transformers.utils import logging

    from kvtrie.offline import loading
    from kvtrie.transformers import connect

    logging.disable_progress_bar()
    tokenizers = tokenizers_of(arguments, arguments.model)
    tokens = tokenizers.tokens(query, [query.model], None)
    placement = loading.choose_placement(arguments.device)
    model = loading.load_model(arguments.model, placement, dtype=arguments.dtype or "auto")
    options = {name: getattr(arguments, name) for name in ("codec", "key_bits", "value_bits", "kv_dtype", "weights_id")}
    store = connect(arguments.address, model, arguments.quality or "exact", **options, **credentials_of(arguments))
    found = store.explain(tokens, salt=query.body.get("cache_salt"))
    cause = Cause(found.tokens, found.cause, list(found.fields), found.text)
    _print(arguments, cause, {"prompt_tokens": len(tokens)})
    if not arguments.json:
        _quote(cause, tokens, query, lambda part: tokenizers.of([query.model], None).decode(query.model, part))


def _print(arguments: argparse.Namespace, cause: Cause, more: dict[str, Any]) -> None:
    text = _printable(f"{cause.cause}: {cause.text}")
    print(json.dumps(more | dataclasses.asdict(cause), indent=2) if arguments.json else text)


def _quote(cause: Cause, tokens: list[int], query: Query, decode: Callable[[list[int]], str]) -> None:
    if cause.cause == "tokens":
        hit, link = cause.tokens, _native.LINK_TOKENS
        for label, part in ("Shared:  ", tokens[max(hit - link, 0) : hit]), ("Parts in:", tokens[hit : hit + link]):
            print(label, repr(part if query.token_ids else decode(part)))


def _printable(text: str) -> str:
    """Some of it is what other callers have written."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
