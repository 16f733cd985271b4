"""`kvtrie pin` and `kvtrie unpin`."""

import argparse
import contextlib
import json

from kvtrie import _native
from kvtrie.prompts.command_line import model_of, query_of, tokenizers_of
from kvtrie.prompts.query import Query
from kvtrie.prompts.servers import UnknownModelError
from kvtrie.vllm.onlooker import check, hold_name

_SECONDS = 30.0


def pin(arguments: argparse.Namespace) -> None:
    query, model = query_of(arguments), model_of(arguments)
    all_servers = model.servers()
    tokens = tokenizers_of(arguments).tokens(query, model.names, model.frontend)
    name = _name_of(query, tokens)
    pinned = max(one.onlooker.hold(one.track(query, tokens, is_prefix=True), name) for one in all_servers)
    if not pinned:
        raise ValueError("nothing of this prompt is stored: send it to a server first, or ask `kvtrie explain` why")
    figures = {"prompt_tokens": len(tokens), "pinned_tokens": pinned}
    print(json.dumps(figures, indent=2) if arguments.json else f"{pinned} of {len(tokens)} tokens are pinned.")


def unpin(arguments: argparse.Namespace) -> None:
    query, model = query_of(arguments), model_of(arguments)
    with contextlib.suppress(UnknownModelError):  # It needs a server only to name the tokenizer.
        model.servers()
    tokens = tokenizers_of(arguments).tokens(query, model.names, model.frontend)
    check(*_native.end_hold(model.client, _name_of(query, tokens), _native.HoldEnd.UNPIN, _SECONDS))
    text = f"No pin of this prompt of {len(tokens)} tokens is left."
    print(json.dumps({"prompt_tokens": len(tokens)}, indent=2) if arguments.json else text)


def _name_of(query: Query, tokens: list[int]) -> int:
    """No root has a part in it, so a pin can be taken away after its servers or its weights have gone."""
    return hold_name("pin", query.model, query.salt, tokens)
