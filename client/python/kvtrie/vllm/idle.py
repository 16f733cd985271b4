"""Stands in for the connector in a release of vLLM that it cannot serve."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA


class IdleConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    def get_num_new_matched_tokens(self, *args: Any, **kwargs: Any) -> tuple[int, bool]:
        return 0, False

    def build_connector_meta(self, *args: Any, **kwargs: Any) -> Any:
        return KVConnectorMetadata()

    def request_finished_all_groups(self, *args: Any, **kwargs: Any) -> tuple[bool, None]:
        return False, None


# vLLM's abstract hooks, with any that are new, have empty bodies.
IdleConnector.__abstractmethods__ = frozenset()
