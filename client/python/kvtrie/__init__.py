"""A KV cache service for disaggregated LLM serving. Engines use it through `kvtrie.transformers`."""

from importlib.metadata import version

__version__ = version("kvtrie")
