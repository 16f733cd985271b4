"""What a user writes in `adapter_params`, and for the connector."""

from dataclasses import dataclass

from kvtrie.engine.settings import Settings
from kvtrie.vllm.settings import RequestSettings

KEYED_SALT = "kvtrie-"  # The connector's salts begin so.


@dataclass(frozen=True, kw_only=True)
class AdapterSettings(Settings):
    model: str  # As the engines name it to LMCache.
    checkpoint: str | None = None  # The folder of the model's files, unless `model` leads to them.
    trust_engines: bool = False  # Those without kvtrie's connector. They serve no adapters or embeddings.
    engine: str = ""  # The user's label for all that changes their KV and that LMCache does not see.

    def __post_init__(self) -> None:
        if self.is_predictive or self.profile is not None:
            raise ValueError(
                "LMCache gives no chunk's position, so kvtrie can use neither the codec predictive nor a profile: "
                'choose the quality exact, or "codec": "turbo"'
            )
        if self.trust_engines and not self.engine:
            raise ValueError("kvtrie's setting 'engine' must name the engine, and any of its flags that change KV")


@dataclass(frozen=True, kw_only=True)
class EngineSettings(RequestSettings):
    weights_id: str | None = None
