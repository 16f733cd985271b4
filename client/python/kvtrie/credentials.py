"""How a client checks the nodes, and proves who it is."""

import os

from kvtrie import _native

Given = str | os.PathLike[str] | None

_NAMES = ("tls_ca", "tls_cert", "tls_key", "tls_server_name", "token_file")


def of(**given: Given) -> _native.Credentials:
    """What is None or left out comes from the environment: tls_ca from KVTRIE_TLS_CA, and so on."""
    chosen = {name: os.environ.get(f"KVTRIE_{name.upper()}", "") for name in _NAMES}
    return _native.Credentials(
        **chosen | {name: os.fspath(value) for name, value in given.items() if value is not None}
    )
