"""Records requests for `kvtrie replay`, in the format of Mooncake's traces."""

import hashlib
import itertools
import json
import logging
from pathlib import Path

from kvtrie.vllm.tracked import Tracked

_LINK_TOKENS = 16
_BLOCK_TOKENS = 256
_HEAD_TOKENS = 4096  # Past these, a block is at most a sixteenth of the hit that it may cut short.


class Trace:
    def __init__(self, path: str) -> None:
        # Each line is one write, so that several engines can share a file.
        self._file = Path(path).open("ab", buffering=0)  # noqa: SIM115 - `close` closes it.

    def record(self, tracked: Tracked) -> None:
        request = tracked.request
        prompt = tracked.prompt(request.num_prompt_tokens)
        chain = hashlib.blake2b(repr((prompt.salt, request.lora_request and request.lora_request.lora_name)).encode())
        length = len(prompt.tokens)
        begins = [*range(0, min(length, _HEAD_TOKENS), _LINK_TOKENS), *range(_HEAD_TOKENS, length, _BLOCK_TOKENS)]
        ids, link_ids = [], []
        for begin, end in itertools.pairwise([*begins, length]):
            chain.update(prompt.tokens[begin:end])
            chain.update(b"".join(digest for start, _, digest in prompt.media if begin <= start < end))
            name = int.from_bytes(chain.digest()[:8])
            if begin < _HEAD_TOKENS:
                link_ids.append(name >> 32)  # It need only differ from those after the same prefix.
            if end % _BLOCK_TOKENS == 0 or end == length:
                ids.append(name >> 11)  # What JSON's numbers hold everywhere.
        line = {
            "timestamp": round(request.arrival_time * 1000),
            "input_length": request.num_prompt_tokens,
            "output_length": request.num_tokens - request.num_prompt_tokens,
            "block_size": _BLOCK_TOKENS,
            "hash_ids": ids,
            "link_ids": link_ids,
        }
        try:
            if not self._file.closed:
                self._file.write(f"{json.dumps(line, separators=(',', ':'))}\n".encode())
        except OSError as error:
            logging.getLogger("vllm.kvtrie").warning("kvtrie's trace ends here: %s", error)
            self.close()

    def close(self) -> None:
        self._file.close()
