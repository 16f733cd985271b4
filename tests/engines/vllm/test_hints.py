"""KV hints, as an orchestrator gives them to vLLM's engine."""

import functools

import msgspec
import oracle_core
import pytest
from connector_cases import _slow_model  # noqa: F401
from hint_cases import *  # noqa: F403
from vllm.v1.kv_hints import KvHintsEnvelope


@pytest.fixture
def hinted(monkeypatch):
    def ask(engine, tokens, envelope, **more):
        with monkeypatch.context() as patch:
            request = functools.partial(oracle_core.Request, kv_hints=msgspec.convert(envelope, KvHintsEnvelope))
            patch.setattr(oracle_core, "Request", request)
            return engine.ask(tokens, **more)

    return ask
