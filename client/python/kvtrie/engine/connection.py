"""Makes the native client of one process of an engine, and forwards its log."""

import contextlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kvtrie import _native, credentials
from kvtrie.engine.settings import Settings
from kvtrie.files import cache_folder


@dataclass(frozen=True)
class ModelFacts:
    name: str  # For `kvtrie status`. It has no part in the keys.
    checkpoint: str  # As `files_digest` gives it.
    settings: str  # All else that decides the KV, with the engine: each orders a head's dimensions in its own way.
    state_format: str = ""
    is_certain: bool = True  # That the engine read those very files. If not, it needs keys of its own.


@dataclass(frozen=True)
class Rank:
    tensor_rank: int = 0
    tensor_width: int = 1
    layers: tuple[int, ...] = ()  # Of its pipeline stage, as the geometry numbers them. Empty for all.


def client_options(settings: Settings, model: ModelFacts, geometry: _native.Geometry) -> _native.ClientOptions:
    weights = f"{model.checkpoint}/{settings.weights_id}" if settings.weights_id else model.checkpoint
    identity = _native.ModelIdentity(weights, model.settings, "", geometry, model.state_format)
    options = _native.ClientOptions(settings.address, identity, settings.quality, settings.codec)
    options.key_bits, options.value_bits = settings.key_bits, settings.value_bits
    options.checkpoint, options.model_name = model.checkpoint, model.name
    options.gpu_memory, options.threads = settings.gpu_memory, settings.threads or 0
    options.near_duplicates, options.peeks = settings.near_duplicates, settings.peeks
    options.set_transport(settings.transport)
    with contextlib.suppress(OSError):  # A read-only home costs only downloads.
        options.profile_cache = cache_folder("profiles")
    options.backend = os.environ.get("KVTRIE_BACKEND", "")
    if settings.profile is not None:
        options.profile = Path(settings.profile)
    options.credentials = credentials.of(
        tls_ca=settings.tls_ca,
        tls_cert=settings.tls_cert,
        tls_key=settings.tls_key,
        tls_server_name=settings.tls_server_name,
        token_file=settings.token_file,
    )
    return options


def connect(
    settings: Settings,
    model: ModelFacts,
    geometry: _native.Geometry,
    rank: Rank | None = None,
    published: Literal["used", "copied", "ignored"] = "used",
) -> _native.PagedClient:
    """No node need be up. Raises ValueError for settings that do not go together.

    `published` says what becomes of published profiles. They are copied by a ProfileCopier.
    """
    options = client_options(settings, model, geometry)
    options.follow_published = published != "ignored"
    options.published_checkpoint = model.checkpoint if published == "copied" else ""
    if rank is not None:
        options.set_rank(rank.tensor_rank, rank.tensor_width, rank.layers)
    return _native.PagedClient(options)


def forward_log(client: _native.ClientBase, logger: logging.Logger | None = None) -> None:
    for is_warning, line in client.take_log():
        (logger or logging.getLogger("kvtrie")).log(logging.WARNING if is_warning else logging.INFO, "%s", line)
