"""Stores each tensor of LMCache's objects as a prompt of its own, since a chunk comes with no position or parent."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvtrie import _native
from kvtrie.checkpoint import weight_files
from kvtrie.engine.connection import ModelFacts, connect, forward_log
from kvtrie.engine.containment import Containment
from kvtrie.engine.lossy_keys import LossyKeys
from kvtrie.engine.stored_model import stored_model
from kvtrie.lmcache.planes import Heads, Planes
from kvtrie.lmcache.settings import KEYED_SALT, AdapterSettings

THREADS = 4  # How many may call the same method at once.
_WINDOW = 8  # Calls that one thread has under way.
_ONE_PAGE = np.zeros(1, np.uint32)
_LAYOUT_MARK = "##"  # After it, LMCache adds to a model's name how context parallelism orders the tokens.

Answer = list[_native.Outcome] | None  # For each tensor of a chunk, or None unless all were served whole.


@dataclass(frozen=True)
class Chunk:
    key: Any  # LMCache's ObjectKey.
    layout: Sequence[tuple[Sequence[int], torch.dtype]]  # Of the tensors that lie one after another in its object.
    data: torch.Tensor | None = None  # The object's bytes. A lookup needs none.


@dataclass(frozen=True)
class _Part:
    """One tensor of a chunk."""

    client: _native.PagedClient
    planes: Planes
    key: Any
    salt: str
    data: torch.Tensor | None

    def prompt(self) -> _native.Prompt:
        # The key is the salt, not a digest of media: under one root, only the newest 64 short prompts could be found.
        return _native.Prompt(np.zeros(self.planes.tokens, np.uint32), self.salt, salt_tag=_native.UNKNOWN_SALT)

    def pages(self) -> _native.Pages:
        if self.data is None or self.data.device.type != "cpu":
            raise ValueError("kvtrie needs LMCache's L1 in the host's memory")
        layers = list(zip(*self.planes.cut(self.data), strict=True))
        return _native.Pages(self.client, layers, [0] * len(layers), 1)


class ChunkStore:
    """Calls block until a `deadline` of time.monotonic at most, and never raise."""

    def __init__(self, settings: AdapterSettings) -> None:
        folder = settings.checkpoint or settings.model
        model = stored_model(folder, weight_files(folder), settings.weights_id)
        keyed = {"engine": ["lmcache", settings.engine], "config": model.config}
        self._settings = settings
        self._model = ModelFacts(settings.model, model.checkpoint, json.dumps(keyed, sort_keys=True))
        self._heads = Heads.of(model.config) if settings.codec == "turbo" else None
        self._clients: dict[Planes, _native.PagedClient] = {}
        self._lock = threading.Lock()
        self._lossy = LossyKeys()
        self._contained = Containment("a chunk from LMCache misses")
        # No shape is known before the first chunk, but wrong settings are to be refused now.
        dim = self._heads.dim if self._heads else 1
        connect(settings, self._model, Planes((2, 1, 1, dim), torch.bfloat16, self._heads).geometry())

    def find(self, chunks: Sequence[Chunk], deadline: float) -> list[Answer]:
        """The outcomes hold leases on what was found."""
        return self._run(chunks, deadline, lambda part, seconds: part.client.lookup(part.prompt(), seconds))

    def load(self, chunks: Sequence[Chunk], deadline: float) -> list[Answer]:
        def start(part: _Part, seconds: float) -> _native.Call:
            return part.client.get(part.prompt(), part.pages(), _ONE_PAGE, seconds)

        answers = self._run(chunks, deadline, start)
        if self._settings.quality != "exact":
            self._lossy.add(chunk.key for chunk, answer in zip(chunks, answers, strict=True) if answer)
        return answers

    def save(self, chunks: Sequence[Chunk], deadline: float) -> list[Answer]:
        def start(part: _Part, seconds: float) -> _native.Call:
            # Tokens that count as decoded are stored exactly.
            exactly = self._heads is not None and (not part.planes.are_heads or self._lossy.reach([part.key]) > 0)
            provenance = _native.Provenance(self._settings.quality, part.planes.tokens if exactly else 0)
            ttl = self._settings.ttl or 0
            return part.client.put(part.prompt(), part.pages(), _ONE_PAGE, provenance, seconds, ttl=ttl)

        return self._run(chunks, deadline, start)

    def close(self) -> None:
        with self._lock:
            self._clients.clear()

    def _run(
        self, chunks: Sequence[Chunk], deadline: float, start: Callable[[_Part, float], _native.Call]
    ) -> list[Answer]:
        outcomes: list[list[_native.Outcome]] = [[] for _ in chunks]
        under_way: deque[tuple[int, _Part, _native.Call]] = deque()

        def finish_oldest() -> None:
            index, part, call = under_way.popleft()
            with self._contained:
                if (outcome := call.wait()).tokens == part.planes.tokens:
                    outcomes[index].append(outcome)
                forward_log(part.client)

        for index, chunk in enumerate(chunks):
            with self._contained:
                for part in self._parts(chunk):
                    if len(under_way) == _WINDOW:
                        finish_oldest()
                    if (seconds := deadline - time.monotonic()) > 0:
                        under_way.append((index, part, start(part, seconds)))
        while under_way:
            finish_oldest()
        return [hit if hit and len(hit) == len(one.layout) else None for one, hit in zip(chunks, outcomes, strict=True)]

    def _parts(self, chunk: Chunk) -> list[_Part]:
        key = chunk.key
        name, _, order = key.model_name.partition(_LAYOUT_MARK)
        if name != self._settings.model:
            raise ValueError(f"this adapter serves the model {self._settings.model!r}, not {name!r}")
        if not key.cache_salt.startswith(KEYED_SALT) and not self._settings.trust_engines:
            raise ValueError(
                "LMCache's own keys leave out LoRA adapters and much else: give vLLM the connector "
                "KvtrieLMCacheConnector of the module kvtrie.lmcache, or set trust_engines"
            )
        layout = [Planes(tuple(shape), dtype, self._heads) for shape, dtype in chunk.layout]
        # The rank has the world's size in it.
        identity = [key.cache_salt, key.chunk_hash.hex(), key.kv_rank, key.object_group_id, order]
        identity.append([(planes.shape, str(planes.dtype)) for planes in layout])
        parts, offset = [], 0
        for index, planes in enumerate(layout):
            data = None if chunk.data is None else chunk.data.narrow(0, offset, planes.size)
            parts.append(_Part(self._client(planes), planes, key, json.dumps([*identity, index]), data))
            offset += planes.size
        return parts

    def _client(self, planes: Planes) -> _native.PagedClient:
        with self._lock:
            if planes not in self._clients:
                self._clients[planes] = connect(self._settings, self._model, planes.geometry())
            return self._clients[planes]
