"""What `kvtrie pin`, `unpin` and `explain` read from their flags and files."""

import argparse
import sys
from pathlib import Path
from typing import Any

from kvtrie.prompts.query import Query, is_token_ids, parse_json
from kvtrie.prompts.servers import Model
from kvtrie.prompts.tokenizers import ANY_MODEL, Tokenizers
from kvtrie.vllm.settings import ConnectorSettings


def text_of(path: Path) -> str:
    """With its line ends as they are, since they are tokens too."""
    try:
        return (sys.stdin.buffer.read() if path == Path("-") else path.read_bytes()).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None


def query_of(arguments: argparse.Namespace) -> Query:
    body: Any
    if arguments.prompt is not None:
        body = {"prompt": text_of(arguments.prompt)}
    elif arguments.tokens is not None:
        body = {"tokens": _ids_in(arguments.tokens)}
    elif isinstance(body := parse_json(text_of(arguments.messages), str(arguments.messages)), list):
        body = {"messages": body}
    elif not isinstance(body, dict):
        raise ValueError(f"{arguments.messages} holds neither a list of messages nor a request")
    salt = {} if arguments.salt is None else {"cache_salt": arguments.salt}
    return Query.of(body | {"model": arguments.model} | salt)


def credentials_of(arguments: argparse.Namespace) -> dict[str, Any]:
    names = "tls_ca", "tls_server_name", "tls_cert", "tls_key", "token_file"
    return {name: getattr(arguments, name) for name in names}


def model_of(arguments: argparse.Namespace) -> Model:
    return Model(ConnectorSettings(address=arguments.address, **credentials_of(arguments)), arguments.model)


def tokenizers_of(arguments: argparse.Namespace, usual: str | None = None) -> Tokenizers:
    source, template = arguments.tokenizer or usual, arguments.chat_template and text_of(arguments.chat_template)
    return Tokenizers({ANY_MODEL: source} if source else {}, template, trusts_servers=True)


def _ids_in(path: Path) -> Any:
    try:
        if is_token_ids(ids := parse_json(text_of(path), "")):
            return ids
    except ValueError:
        pass
    raise ValueError(f"{path} is not a JSON list of token ids, such as [1, 504, 29]")
