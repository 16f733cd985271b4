"""The flags of `kvtrie lookup`, `pin`, `unpin` and `explain`. It imports little, so that --help is quick."""

import argparse
from pathlib import Path

from kvtrie.proxy.settings import server_url

# Those of `kvtrie explain` that only a reader in transformers has.
TRANSFORMERS_FLAGS = ("dtype", "device", "quality", "codec", "key_bits", "value_bits", "kv_dtype", "weights_id")

_TOKENIZER = "the URL of a vLLM server, whose /tokenize is asked, or a tokenizer's Hugging Face name or folder"


def add_pin(command: argparse.ArgumentParser, model_help: str = "the name that vLLM serves, or an adapter's") -> None:
    add = command.add_argument
    add("address", metavar="ADDRESS", help="any node, as HOST:PORT")
    add("model", metavar="MODEL", help=model_help)
    one = command.add_mutually_exclusive_group(required=True).add_argument
    one("--prompt", type=Path, metavar="FILE", help="the text, with any chat template applied; - reads standard input")
    one("--messages", type=Path, metavar="FILE", help="or a JSON list of messages, or a whole request with its tools")
    one("--tokens", type=Path, metavar="FILE", help="or the token ids, as a JSON list")
    add("--salt", help="the request's cache_salt, or the salt that a reader in transformers passes")
    add("--tokenizer", type=_source, metavar="SOURCE", help=f"{_TOKENIZER} (default: the one that the servers name)")
    _add_chat_template(command)
    add("--json", action="store_true", help="print JSON")
    add = _add_tls(command).add_argument
    add("--tls-cert", metavar="FILE", help="the caller's certificate (default: KVTRIE_TLS_CERT)")
    add("--tls-key", metavar="FILE", help="its key (default: KVTRIE_TLS_KEY)")
    add("--token-file", metavar="FILE", help="the caller's bearer token (default: KVTRIE_TOKEN_FILE)")


def add_explain(command: argparse.ArgumentParser, device_help: str) -> None:
    add_pin(command, "the name that vLLM serves, or an adapter's; for transformers, a Hugging Face name or a folder")
    command.add_argument(
        "--engine",
        choices=["vllm", "transformers"],
        help="whose keys to use (default: vllm if a running server has that name, and no flag below is given)",
    )
    add = command.add_argument_group("for transformers", "It loads the model, as the reader does.").add_argument
    dtypes = ["auto", "bfloat16", "float16", "float32"]
    add("--dtype", choices=dtypes, help="the one in which the reader loads the model (default: the checkpoint's)")
    add("--device", help=device_help)
    add("--quality", help="the reader's: exact, high, medium or low (default: exact)")
    add("--codec", help="the one that the reader names, such as turbo (default: the quality's own)")
    add("--kv-dtype", metavar="TYPE", help="that of the reader's cache, if it is float8_e4m3fn or float8_e5m2")
    add("--weights-id", metavar="ID", help="the reader's weights_id, if it passes one")
    for kind in ("key", "value"):
        add(f"--{kind}-bits", type=int, choices=[2, 3, 4], help=f"of each {kind} under the codec turbo")


def add_lookup(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("address", metavar="ADDRESS", help="any node, as HOST:PORT, or several with commas between")
    add(
        "--listen",
        type=_address,
        default="127.0.0.1:7430",
        metavar="HOST:PORT",
        help="where to serve HTTP; port 0 takes a free one (default: %(default)s)",
    )
    add("--grpc-listen", type=_address, metavar="HOST:PORT", help="where to serve gRPC too")
    add("--listen-cert", type=Path, metavar="FILE", help="serve both by TLS, with this certificate")
    add("--listen-key", type=Path, metavar="FILE", help="its key")
    add("--allow-anonymous", action="store_true", help="for a cluster without TLS: answer anyone who reaches it")
    add(
        "--tokenizer",
        type=_source_of_model,
        action="append",
        default=[],
        metavar="[MODEL=]SOURCE",
        help=f"{_TOKENIZER}; repeat it for each model (default, without --tls-ca: the one that the servers name)",
    )
    _add_chat_template(command)
    _add_tls(command)


def _add_chat_template(command: argparse.ArgumentParser) -> None:
    help_text = "the servers' own --chat-template, if they have one and --tokenizer is no URL"
    command.add_argument("--chat-template", type=Path, metavar="FILE", help=help_text)


def _add_tls(command: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = command.add_argument_group("for a cluster with TLS")
    group.add_argument("--tls-ca", metavar="FILE", help="who signed the nodes' certificates (default: KVTRIE_TLS_CA)")
    group.add_argument("--tls-server-name", metavar="NAME", help="the name in them (default: KVTRIE_TLS_SERVER_NAME)")
    return group


def _source(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return server_url(text) if "://" in text else text


def _source_of_model(text: str) -> tuple[str, str]:
    model, _, source = text.rpartition("=")
    return model, _source(source)


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.strip().rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:7430")
    return host.strip("[]"), int(port)
