import os

import pytest
from engine_support import ENVIRONMENT, save_model

os.environ.update(ENVIRONMENT)
pytest.register_assert_rewrite("connector_cases", "hint_cases", "promise_cases", "oracle")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    os.environ["KVTRIE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    kinds = ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"]
    windows = {"layer_types": kinds, "sliding_window": 70, "head_dim": 32}
    return {
        "full": save_model(tmp_path_factory.mktemp("full")),
        "windows": save_model(tmp_path_factory.mktemp("windows"), "Gemma3TextConfig", **windows),
    }


@pytest.fixture(scope="session")
def checkpoints(models, tmp_path_factory):
    """That of the model `full`, and one that differs in its weights alone."""
    return models["full"], save_model(tmp_path_factory.mktemp("retrained"), seed=1)


@pytest.fixture
def start(models):
    """vLLM allows a process one connector, so each engine ends the one before it."""
    from oracle_vllm import OracleVllm

    patch, engines = pytest.MonkeyPatch(), []

    def stop():
        while engines:
            engines.pop().close()
        patch.undo()

    def start_engine(address, model="full", **options):
        stop()
        engines.append(OracleVllm(patch, models.get(model, model), address, **options))
        return engines[0]

    yield start_engine
    stop()
