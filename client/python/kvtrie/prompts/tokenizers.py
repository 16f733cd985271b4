"""Turns text and messages into the tokens that vLLM would: by asking a server, or by the model's own tokenizer."""

import json
import os
import threading
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from http.client import HTTPException
from typing import Any, Protocol

from kvtrie.prompts.chat import conversation_for, tools_for_template
from kvtrie.prompts.query import Query, checked_length, is_token_ids, parse_json
from kvtrie.vllm.kv_layout import Frontend

ANY_MODEL = ""

_SECONDS = 30.0
_MOST_LOADED = 64
_TEMPLATE_FIELDS = ("add_generation_prompt", "continue_final_message", "documents", "reasoning_effort")
_FIELDS = ("model", "prompt", "messages", "tools", "add_special_tokens", "chat_template_kwargs", "response_format")

# These would choose the template, or the form of the result, and not what the template prints.
_RESERVED = frozenset({"chat_template", "conversation", "tokenize", "return_dict", "return_tensors", "tools"})


class Tokenizer(Protocol):
    def encode(self, body: Mapping[str, Any]) -> list[int]: ...

    def decode(self, model: str, tokens: list[int]) -> str: ...


class ServerTokenizer:
    """vLLM's /tokenize, which knows the server's own template and flags."""

    def __init__(self, url: str) -> None:
        self._url = url

    def encode(self, body: Mapping[str, Any]) -> list[int]:
        fields = {name: body[name] for name in (*_FIELDS, *_TEMPLATE_FIELDS) if name in body}
        if not is_token_ids(tokens := self._post("tokenize", fields).get("tokens")):
            raise OSError(f"{self._url}/tokenize has given no tokens")
        return list(tokens or ())

    def decode(self, model: str, tokens: list[int]) -> str:
        return str(self._post("detokenize", {"model": model, "tokens": tokens}).get("prompt"))

    def _post(self, route: str, fields: dict[str, Any]) -> dict[str, Any]:
        url = f"{self._url}/{route}"
        request = urllib.request.Request(url, json.dumps(fields).encode(), {"Content-Type": "application/json"})
        if key := os.environ.get("VLLM_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=_SECONDS) as response:
                answer = parse_json(response.read(), "its answer")
        except urllib.error.HTTPError as error:
            with error:
                kind = ValueError if error.code in (400, 422) else OSError
                raise kind(f"{url} has answered {error.code}: {error.read(500).decode(errors='replace')}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise OSError(f"{url} has failed: {error}") from None
        return answer if isinstance(answer, dict) else {}


class LocalTokenizer:
    """It reads no weights, and runs no code of the model's."""

    def __init__(self, name: str, revision: str, chat_template: str | None, may_download: bool = False) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would warn that PyTorch is missing.
        from transformers import AutoTokenizer

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(
                name, revision=revision or None, trust_remote_code=False, local_files_only=not may_download
            )
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise OSError(f"cannot load the tokenizer {name!r}, so name another by --tokenizer: {reason}") from None
        self._chat_template = chat_template

    def encode(self, body: Mapping[str, Any]) -> list[int]:
        is_chat = "messages" in body
        try:
            text = self._render(body) if is_chat else body["prompt"]
            return list(self._tokenizer.encode(text, add_special_tokens=body.get("add_special_tokens", not is_chat)))
        except ImportError:
            raise
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"the tokenizer refuses the prompt: {error}") from None

    def decode(self, model: str, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def _render(self, body: Mapping[str, Any]) -> str:
        tools = tools_for_template(body["tools"]) if body.get("tools") else None
        template = self._tokenizer.get_chat_template(self._chat_template, tools)
        options = {name: value for name, value in body.get("chat_template_kwargs", {}).items() if name not in _RESERVED}
        options |= {"add_generation_prompt": True} | {name: body[name] for name in _TEMPLATE_FIELDS if name in body}
        conversation = conversation_for(template, body["messages"])
        return str(
            self._tokenizer.apply_chat_template(conversation, tools, chat_template=template, tokenize=False, **options)
        )


class Tokenizers:
    """`sources` has a URL, a name or a folder for each model, or for ANY_MODEL.

    Without one, it loads what the servers name if it `trusts_servers`, but downloads nothing for them: any writer
    can store a description, and a chat template is a program.
    """

    def __init__(self, sources: Mapping[str, str], chat_template: str | None, trusts_servers: bool) -> None:
        self._sources, self._chat_template, self._trusts_servers = sources, chat_template, trusts_servers
        self._loaded: dict[tuple[str, str], LocalTokenizer] = {}
        self._loading = threading.Lock()

    def load_all(self) -> None:
        for model in self._sources:
            self.of([model], None)

    def tokens(self, query: Query, names: Sequence[str], frontend: Frontend | None) -> list[int]:
        return query.token_ids or checked_length(self.of(names, frontend).encode(query.body))

    def of(self, names: Sequence[str], frontend: Frontend | None) -> Tokenizer:
        """`names` are an adapter's and its model's. `frontend` is that of a server, if one is known."""
        source = next((self._sources[name] for name in (*names, ANY_MODEL) if name in self._sources), None)
        if source is not None and source.startswith(("http://", "https://")):
            return ServerTokenizer(source)
        if source is not None:
            return self._load(source, "", may_download=True)
        if frontend is None or not self._trusts_servers:
            raise ValueError(f"no --tokenizer is given for {names[0]!r}, so only token ids can be looked up")
        if frontend.tokenizer_mode not in ("auto", "hf", "slow"):
            raise ValueError(
                f"the servers have the tokenizer mode {frontend.tokenizer_mode!r}: give the URL of one as --tokenizer"
            )
        return self._load(frontend.tokenizer, frontend.tokenizer_revision, may_download=False)

    def _load(self, name: str, revision: str, may_download: bool) -> LocalTokenizer:
        if loaded := self._loaded.get(key := (name, revision)):
            return loaded
        with self._loading:  # The lazy imports of transformers fail if two threads begin them at once.
            self._loaded[key] = self._loaded.get(key) or LocalTokenizer(
                name, revision, self._chat_template, may_download
            )
            if len(self._loaded) > _MOST_LOADED:
                del self._loaded[next(iter(self._loaded))]
            return self._loaded[key]
