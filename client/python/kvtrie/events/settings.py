"""The command's flags. This module needs no ZeroMQ, so that --help works without it."""

import argparse
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

MEDIUM = "SHARED_STORAGE"


@dataclass(frozen=True)
class Settings:
    address: str
    model: str
    indexer: list[str]
    listen: str | None
    replay_listen: str | None
    allow_anonymous: bool
    topic: str
    node_timeout: float
    buffer_mib: float
    max_blocks: float
    tls_ca: str | None
    tls_server_name: str | None
    tls_cert: str | None
    tls_key: str | None
    token_file: str | None

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> Self:
        """Raises ValueError for flags that do not go together, or that would let strangers in unasked."""
        given = {each.name: getattr(arguments, each.name) for each in fields(cls)}
        given["topic"] = (
            arguments.topic or f"kv@{MEDIUM}@{arguments.model.replace('@', '_')}"
        )  # llm-d splits at each @.
        settings = cls(**given)
        if not settings.model:
            raise ValueError("--model is empty")
        if not 1 <= settings.node_timeout <= 3600:
            raise ValueError("--node-timeout must be 1 to 3600 seconds")
        if settings.replay_listen and not settings.listen:
            raise ValueError("--replay-listen needs --listen")
        if not settings.listen and not settings.indexer:
            raise ValueError("say where the events go, by --indexer or --listen")
        for endpoint in filter(None, (settings.listen, settings.replay_listen)):
            is_file = endpoint.startswith("ipc://") and not endpoint.startswith("ipc://@")
            if is_file and (path := Path(endpoint.removeprefix("ipc://"))).exists() and not path.is_socket():
                raise ValueError(f"{path} is not a socket, and listening there would delete it")
            if not is_file and not settings.allow_anonymous:
                raise ValueError(
                    f"{endpoint} would tell anyone who reaches it which prompts are cached: "
                    "listen on ipc://FILE, or else give --allow-anonymous"
                )
        return settings


def _endpoint(text: str) -> str:
    if not text.startswith(("tcp://", "ipc://")):
        raise argparse.ArgumentTypeError("write tcp://HOST:PORT or ipc://FILE")
    return text


def _positive(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError("write a positive number")
    return number


def add_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("address", metavar="ADDRESS", help="any node as HOST:PORT, or several with commas between")
    add("--model", required=True, help="the name that vLLM serves, or an id or weights from kvtrie status")
    add(
        "--indexer",
        type=_endpoint,
        action="append",
        default=[],
        metavar="ENDPOINT",
        help="connect to a subscriber that listens, such as llm-d's zmqEndpoint; repeat it for several",
    )
    add("--listen", type=_endpoint, metavar="ENDPOINT", help="publish here, as tcp://HOST:PORT or ipc://FILE")
    add("--replay-listen", type=_endpoint, metavar="ENDPOINT", help="where subscribers of --listen catch up")
    add("--allow-anonymous", action="store_true", help="listen on TCP, where anyone who reaches it may subscribe")
    add("--topic", help=f"of every message (default: kv@{MEDIUM}@MODEL)")
    add(
        "--node-timeout",
        type=float,
        default=5,
        metavar="SECONDS",
        help="count a silent node's blocks as gone after this (default: 5)",
    )
    add(
        "--buffer-mib",
        type=_positive,
        default=64,
        metavar="MIB",
        help="of changes to keep for replays, and for each indexer that is behind (default: 64)",
    )
    add(
        "--max-blocks",
        type=_positive,
        default=1e8,
        metavar="N",
        help="stop with an error rather than index more of the engines' blocks (default: 1e8)",
    )
    add = command.add_argument_group("towards the nodes", "Each also comes from KVTRIE_TLS_CA and so on.").add_argument
    add("--tls-ca", metavar="FILE", help="who signed the nodes' certificates; it turns TLS on")
    add("--tls-server-name", metavar="NAME", help="as the nodes have it")
    add("--tls-cert", metavar="FILE", help="the caller's certificate")
    add("--tls-key", metavar="FILE", help="and its key")
    add("--token-file", metavar="FILE", help="or a bearer token")
