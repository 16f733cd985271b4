"""Gives messages and tools the form in which vLLM passes them to a chat template."""

import contextlib
import json
import re
from typing import Any

# vLLM passes a list of parts to a template that loops over a message's content, and one string to any other.
_LOOPS_OVER_CONTENT = re.compile(r"""{%[-+]?\s*for\s+\w+\s+in\s+(\w+(\.content|\[["']content["']])|content)(?!\w)""")

_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n?")  # vLLM drops it from a system message.


def conversation_for(template: str, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    takes_parts = _LOOPS_OVER_CONTENT.search(template) is not None
    conversation = [_message(message, takes_parts) for message in messages]
    if re.search("""["']developer["']""", template) or all(one["role"] != "developer" for one in conversation):
        return conversation
    conversation = [one | {"role": "system"} if one["role"] == "developer" else one for one in conversation]
    if all(one["role"] != "system" for one in conversation[1:]):
        return conversation
    texts = ("\n".join(_texts(one["content"])) for one in conversation if one["role"] == "system")
    system = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [system, *(one for one in conversation if one["role"] != "system")]


def tools_for_template(tools: list[Any]) -> list[dict[str, Any]]:
    """A template prints a tool's fields in their order, which is that of vLLM's own type."""
    listed = []
    for tool in tools:
        if not isinstance(tool, dict) or not isinstance(given := tool.get("function"), dict) or "name" not in given:
            raise ValueError("each tool must have a function with a name")
        function = {name: given.get(name) for name in ("name", "description", "parameters")}
        function |= {name: given[name] for name in ("strict", "defer_loading") if given.get(name) is not None}
        listed.append({"type": "function", "function": function})
    return listed


def _texts(content: Any) -> list[str]:
    parts = [content] if isinstance(content, str) else content or []
    return [part if isinstance(part, str) else part["text"] for part in parts]


def _message(given: dict[str, Any], takes_parts: bool) -> dict[str, Any]:
    role, texts = given["role"], _texts(given.get("content"))
    if role == "system":
        texts = [rest for text in texts if (rest := _BILLING_LINE.sub("", text)) or not text]
    message: dict[str, Any] = {"role": role}
    if takes_parts and role != "tool":
        message["content"] = [{"type": "text", "text": text} for text in texts]
    else:
        message["content"] = "\n".join(texts if takes_parts else filter(None, texts))
    if role == "assistant" and given.get("tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in given["tool_calls"]]
    if role == "assistant" and (reasoning := given.get("reasoning", given.get("reasoning_content"))) is not None:
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if role == "tool" and "tool_call_id" in given:
        message["tool_call_id"] = given["tool_call_id"]
    return message | {name: given[name] for name in ("name", "task") if isinstance(given.get(name), str)}


def _tool_call(call: Any) -> dict[str, Any]:
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        raise ValueError("each tool call must have a function")
    if isinstance(arguments := function.get("arguments"), str):
        with contextlib.suppress(ValueError):
            arguments = json.loads(arguments)
    return call | {"function": function | {"arguments": arguments if isinstance(arguments, dict) else {}}}
