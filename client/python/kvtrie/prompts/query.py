"""A prompt as its sender gives it to vLLM: the body of a request for a completion or a chat."""

import json
from dataclasses import dataclass
from typing import Any, Self

from kvtrie import _native

# Each changes the prompt in a way that is not followed here.
_REFUSED = ("chat_template", "prompt_embeds", "truncate_prompt_tokens", "suffix")

_KINDS: dict[str, type] = {"model": str, "cache_salt": str, "messages": list, "tools": list, "documents": list}
_KINDS |= dict.fromkeys(("chat_template_kwargs", "kv_transfer_params", "vllm_xargs"), dict)
_KINDS |= dict.fromkeys(("add_generation_prompt", "add_special_tokens", "continue_final_message"), bool)
_KIND_NAMES = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}


def parse_json(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not JSON: {error}") from None


def is_token_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(one) is int and 0 <= one < 2**32 for one in value)


@dataclass(frozen=True)
class Query:
    body: dict[str, Any]  # Without its nulls. It has a `prompt` or `messages`.

    @classmethod
    def of(cls, given: object) -> Self:
        """Raises ValueError. `tokens` may stand for a `prompt` of token ids."""
        if not isinstance(given, dict):
            raise ValueError("the request must be a JSON object")
        body = {name: value for name, value in given.items() if value is not None}
        for name, kind in _KINDS.items():
            if not isinstance(body.get(name, kind()), kind):
                raise ValueError(f"{name} must be {_KIND_NAMES[kind]}")
        if not body.get("model") or not body["model"].isprintable():
            raise ValueError("the request must name a model, in printable text")
        if refused := next((name for name in _REFUSED if name in body), None):
            raise ValueError(f"kvtrie cannot tell the tokens of a request with {refused}: give the token ids")
        if len(body.keys() & {"tokens", "prompt", "messages"}) != 1:
            raise ValueError("the request must have exactly one of tokens, prompt and messages")
        if "messages" in body:
            _check_messages(body["messages"])
        elif not isinstance(body.get("prompt"), str):
            body["prompt"] = body.pop("tokens", body.get("prompt"))
            if not is_token_ids(body["prompt"]):
                raise ValueError("a prompt must be one string, or one list of token ids from 0 to 4294967295")
        return cls(body)

    @property
    def model(self) -> str:
        return str(self.body["model"])

    @property
    def salt(self) -> str:
        return str(self.body.get("cache_salt", ""))

    @property
    def token_ids(self) -> list[int] | None:
        """Unless it has to be tokenized."""
        prompt = self.body.get("prompt")
        return checked_length(prompt) if isinstance(prompt, list) else None


def checked_length(tokens: list[int]) -> list[int]:
    if not 0 < len(tokens) <= _native.MAX_PROMPT_TOKENS:
        raise ValueError(f"a prompt must have 1 to {_native.MAX_PROMPT_TOKENS} tokens, and this has {len(tokens)}")
    return tokens


def _check_messages(messages: list[Any]) -> None:
    if not messages:
        raise ValueError("there are no messages")
    for number, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"message {number} must be an object with a role")
        if not isinstance(content := message.get("content"), str | list | None):
            raise ValueError(f"the content of message {number} must be a string or a list of parts")
        for part in content if isinstance(content, list) else ():
            is_text = isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
            if not (is_text or isinstance(part, str)):
                raise ValueError(f"message {number} has a part that is not text, and only a server can key media")
