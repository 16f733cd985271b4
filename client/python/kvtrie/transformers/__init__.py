"""Stores and loads the KV cache of a Hugging Face transformers model."""

from kvtrie.transformers.store import Hit, Sent, Store, connect

__all__ = ["Hit", "Sent", "Store", "connect"]
