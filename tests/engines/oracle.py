"""Requests for a model's stand-in, whose KV follows from all that real KV does. block_oracle.py has its layers."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path

from engine_support import VOCABULARY

from kvtrie.vllm.request_params import MEDIA_ARE_HASHED


@dataclass(eq=False)
class Run:
    """One request, and what became of it."""

    prompt: list[int]
    new_tokens: int = 1
    params: dict | None = None
    salt: str | None = None
    lora: tuple[str, int, str] | None = None  # Its name, number and folder.
    images: list[tuple[int, int, str]] = field(default_factory=list)  # The first token of each, its length and name.
    pixels: str | None = None  # What the images show, if their names are a client's own.
    xargs: dict = field(default_factory=dict)
    weights: str = ""  # Those that the engine has when it runs the request.
    checks_kv: bool = True  # Off where a test plants wrong KV.

    computed: int = 0
    wrong_steps: int = 0  # Those that met wrong KV inside a layerwise load, and so gave a wrong token.
    reply: dict | None = None
    has_finished: bool = False

    def __post_init__(self):
        weights = Path(self.lora[2], "adapter_model.safetensors").read_bytes() if self.lora else b""
        shift = (self.params or {}).get("mrope_position_delta") or self.xargs.get("steer") or 0
        state = zlib.crc32(weights + repr((self.salt, self.weights, float(shift))).encode())
        self.tokens, self.states, self.ends, self.generated = list(self.prompt), [], {}, []
        for position in range(len(self.prompt) + self.new_tokens + 16):  # Drafts reach past the end.
            if position == len(self.tokens):
                self.tokens.append(3 + state % (VOCABULARY - 3))
            shown = [self.pixels or name for first, length, name in self.images if 0 <= position - first < length]
            state = zlib.crc32(repr((self.tokens[position], shown)).encode(), state)
            self.states.append(state)

    @property
    def extra_args(self):
        hashed = {MEDIA_ARE_HASHED: self.pixels is None} if self.images else {}
        return self.xargs | hashed | {"kv_transfer_params": self.params}

    @property
    def conversation(self):
        return self.tokens[: len(self.prompt) + self.new_tokens]


class OracleEngine:
    """What the cases need of an engine.

    A subclass has `submit`, `abort`, `step`, `reset`, `is_busy`, `blocks_in_use` and `worker`, which is vLLM's.
    """

    def ask(self, prompt, **more):
        run = self.submit(Run(prompt, **more))
        self.drain()
        return run

    def run_to_end(self, run):
        """Its saves may still be under way."""
        self.submit(run)
        while not run.has_finished:
            self.step()
        return run

    def drain(self):
        while self.is_busy:
            self.step()
        assert self.blocks_in_use == 0
