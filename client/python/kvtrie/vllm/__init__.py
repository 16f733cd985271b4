"""The connector for vLLM. docs/vllm.md describes it.

Only `connector`, `idle` and `stats` import vLLM as they load. The rest takes its objects as they come.
"""

import logging
from typing import Any

from kvtrie.engine.containment import Containment
from kvtrie.vllm import dynamo, frontend, releases


def __getattr__(name: str) -> Any:
    if name.endswith(("OffloadingConnector", "OffloadConnector", "LMCacheMPConnector")):
        raise ValueError(
            f"--kv-offloading-size has put {name} in the place of KVTrieConnector: name both in a MultiConnector"
        )
    if name != "KVTrieConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not releases.is_tested() and (faults := releases.probe()):
        logging.getLogger("vllm.kvtrie").warning("%s", releases.describe_refusal("; ".join(faults)))
        from kvtrie.vllm.idle import IdleConnector

        return IdleConnector
    from kvtrie.vllm.connector import KVTrieConnector

    return KVTrieConnector


def register() -> None:
    """vLLM's plug-in hook, which runs in every process of every vLLM that has kvtrie installed."""
    with Containment("kvtrie could not register its connector"):
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        # MultiConnector finds a connector's metrics only by a registered name.
        if "KVTrieConnector" not in KVConnectorFactory._registry:
            KVConnectorFactory.register_connector("KVTrieConnector", __name__, "KVTrieConnector")
    with Containment("kvtrie cannot tell how vLLM names images, so it will store no KV from the first one on"):
        frontend.install()
    with Containment("kvtrie could not tell Dynamo how it hands off"):
        dynamo.register()
