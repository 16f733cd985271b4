"""Dynamo's prefill worker refuses a connector that is not in its table of protocols."""

import sys


def register() -> None:
    """Does nothing outside a worker of Dynamo, which imports that table before vLLM loads its plug-ins."""
    if (protocols := sys.modules.get("dynamo.vllm.kv_connector_protocols")) is None:
        return
    # As with NIXL, decode gets the prefill's reply. In a MultiConnector, the flag lets NIXL or Mooncake go first.
    protocol = type("KVTrieProtocol", (protocols.NixlConnectorProtocol,), {"produces_kv_transfer_params": False})
    protocols.KV_CONNECTOR_PROTOCOLS.setdefault("KVTrieConnector", protocol)
