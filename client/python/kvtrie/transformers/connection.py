"""Connects a model to a cluster."""

import os
from typing import Any

import torch

from kvtrie import credentials, metrics
from kvtrie.engine.settings import Settings
from kvtrie.transformers import adapters
from kvtrie.transformers.adapted_cache import Scales
from kvtrie.transformers.session import Sessions
from kvtrie.transformers.store import Store


def connect(
    address: str,
    model: Any,
    quality: str = "exact",
    profile: str | os.PathLike[str] | None = None,
    *,
    codec: str | None = None,
    key_bits: int | None = None,
    value_bits: int | None = None,
    kv_dtype: str | torch.dtype | None = None,
    kv_scales: Scales = 1.0,
    transport: str = "auto",
    near_duplicates: bool = False,
    weights_id: str | None = None,
    timeout: float = 30.0,
    gpu_memory: int = 2 << 30,
    tls_ca: credentials.Given = None,
    tls_cert: credentials.Given = None,
    tls_key: credentials.Given = None,
    tls_server_name: str | None = None,
    token_file: credentials.Given = None,
    metrics_listen: str | None = None,
) -> Store:
    """Connects a causal language model to a cluster, which need not be up yet.

    Args:
        address: HOST:PORT of any node, or of several with commas between.
        quality: "exact", "high", "medium" or "low". Writers and readers share KV only at the same quality.
        profile: a file from `kvtrie calibrate`. Only a writer of a lossy quality needs one. At "exact" it
            makes frames smaller and slower.
        codec: "exact", "raw", "predictive" or "turbo", in place of the one that the quality implies. "tokens" and
            "token_ids" store no KV, and `get` computes it again.
        key_bits, value_bits: 2, 3 or 4, for turbo, in place of the quality's own. A reader must name the same.
        kv_dtype: "float8_e4m3fn" or "float8_e5m2", to keep the cache in fp8. Prefill into `Store.new_cache()`.
        kv_scales: what an fp8 element is multiplied by: one number, or for each layer that of its keys and values.
        transport: "auto" (shared memory, then TCP), "tcp", "ucx" (RDMA) or "grpc".
        near_duplicates: store a prompt that is nearly a stored one as a residual against it. Readers need not set it.
        weights_id: joins the digest of the weights. It names what the hooks inside the model do, if it has any.
        timeout: the seconds that one call, or one hand-off with its prefill, may take.
        gpu_memory: the most bytes that the codecs allocate on the GPU of a model that lies on one.
        tls_ca, tls_cert, tls_key, tls_server_name, token_file: for nodes with TLS. Each defaults to its variable in
            the environment, such as KVTRIE_TLS_CA.
        metrics_listen: HOST:PORT at which to serve this store's Prometheus series.
    """
    if not isinstance(near_duplicates, bool):
        raise TypeError(f"near_duplicates must be True or False, not {near_duplicates!r}")
    if not timeout > 0:
        raise ValueError(f"the timeout must be a positive number of seconds, not {timeout}")
    if not isinstance(gpu_memory, int) or gpu_memory < 1 << 20:
        raise ValueError(f"gpu_memory must be a whole number of bytes, and a MiB at least, not {gpu_memory!r}")
    if kv_dtype is None and kv_scales != 1:
        raise ValueError("kv_scales needs a kv_dtype")
    # Not through `Settings.parse`: an engine's configuration cannot name path objects or the codecs of tokens.
    given: dict[str, Any] = {
        "address": address,
        "quality": quality,
        "codec": codec,
        "key_bits": key_bits,
        "value_bits": value_bits,
        "profile": profile,
        "transport": transport,
        "near_duplicates": near_duplicates,
        "weights_id": weights_id,
        "gpu_memory": gpu_memory,
        "tls_ca": tls_ca,
        "tls_cert": tls_cert,
        "tls_key": tls_key,
        "tls_server_name": tls_server_name,
        "token_file": token_file,
    }
    sessions = Sessions(adapters.unwrapped(model), Settings(**given), kv_dtype, kv_scales)
    store = Store(sessions, timeout)
    if metrics_listen is not None:
        metrics.serve(sessions.metrics, metrics_listen, store)
    return store
