"""The proxy's flags. This module needs no web library, so that --help works without one."""

import argparse
import math
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

BY_DNS = "dns+"  # Before a URL whose name has an address for each server.
_KEY_VARIABLE = "VLLM_API_KEY"


@dataclass(frozen=True)
class Settings:
    prefill: list[str]
    decode: list[str]
    listen: tuple[str, int]
    api_key: list[str] = field(repr=False)
    allow_anonymous: bool
    tls_cert: Path | None
    tls_key: Path | None
    server_ca: Path | None
    prefill_timeout: float
    decode_timeout: float
    health_interval: float
    trial_interval: float
    stop_timeout: float
    max_body_mib: float

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> Self:
        """Raises ValueError for a key that no client could send, and for flags that do not fit together."""
        given = {each.name: getattr(arguments, each.name) for each in fields(cls)}
        if not given["api_key"] and _KEY_VARIABLE in os.environ:
            given["api_key"] = [os.environ[_KEY_VARIABLE]]
        if not all(key and key == key.strip() for key in given["api_key"]):
            raise ValueError(f"a key of --api-key or {_KEY_VARIABLE} is empty, or has a space or a newline at an end")
        if given["api_key"] and given["allow_anonymous"]:
            raise ValueError(f"--allow-anonymous cannot be combined with --api-key or {_KEY_VARIABLE}")
        if (given["tls_cert"] is None) != (given["tls_key"] is None):
            raise ValueError("--tls-cert and --tls-key need each other")
        return cls(**given)


def add_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    for role in ("prefill", "decode"):
        meaning = f"the {role} servers; {BY_DNS}http://NAME:PORT follows all the addresses of NAME"
        add(f"--{role}", type=_urls, action="extend", required=True, metavar="URL[,URL]", help=meaning)
    add(
        "--listen",
        type=_address,
        default="127.0.0.1:8080",
        metavar="HOST:PORT",
        help="where to serve; port 0 takes a free one (default: %(default)s)",
    )
    add(
        "--api-key",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY",
        help=f"clients must send one of these as a bearer token (default: {_KEY_VARIABLE}, which ps does not show)",
    )
    add("--allow-anonymous", action="store_true", help="listen beyond loopback without a key")
    add("--tls-cert", type=Path, metavar="FILE", help="serve HTTPS with this PEM certificate chain")
    add("--tls-key", type=Path, metavar="FILE", help="the certificate's private key")
    add("--server-ca", type=Path, metavar="FILE", help="the authority of https servers (default: the system's)")
    for flag, unit, default, meaning in [
        ("--prefill-timeout", "SECONDS", 60, "after this, decode serves the request alone"),
        ("--decode-timeout", "SECONDS", 600, "how long a decode server may send nothing"),
        ("--health-interval", "SECONDS", 2, "the pause between two checks of a server, or of a name in DNS"),
        ("--trial-interval", "SECONDS", 5, "the pause between two prefills on a server that cannot hand off"),
        ("--stop-timeout", "SECONDS", 120, "how long open requests may run on after SIGTERM"),
        ("--max-body-mib", "N", 32, "the largest request body"),
    ]:
        add(flag, type=_positive, default=default, metavar=unit, help=f"{meaning} (default: %(default)s)")


def server_url(text: str) -> str:
    """The root of an OpenAI-compatible server. The /v1 that OpenAI's clients want is dropped."""
    try:
        url = urlsplit(text.strip())
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and not (url.query or url.fragment)
        (url.hostname or "").encode("idna")  # As the resolver will, which refuses an empty or a long label.
    except ValueError:
        valid = False
    if "@" in text:
        raise argparse.ArgumentTypeError("a server's URL must not hold a user name or a password")
    if not valid or " " in text.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not a server's URL, such as http://127.0.0.1:8000")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"


def _urls(text: str) -> list[str]:
    urls = [each.strip() for each in text.split(",")]
    return [
        BY_DNS + server_url(url.removeprefix(BY_DNS)) if url.startswith(BY_DNS) else server_url(url) for url in urls
    ]


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.strip().rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:8080")
    return host.strip("[]"), int(port)


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above zero")
