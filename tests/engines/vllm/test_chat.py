"""Chats become the same text in `kvtrie lookup` as in vLLM's own renderer."""

import copy

import pytest
from prompt_support import CHAT, TOOL_TEMPLATE
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast
from vllm.config import ModelConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers import hf
from vllm.renderers.chat_utils import parse_chat_messages

from kvtrie.prompts.tokenizers import LocalTokenizer

_LOOP = "{% if message.content is string %}{{ message.content }}{% else %}"
_LOOP += "{% for part in message['content'] %}[{{ part.text }}]{% endfor %}{% endif %}"
TEMPLATES = {
    "strings": TOOL_TEMPLATE,
    "parts": TOOL_TEMPLATE.replace("{{ message.content }}", _LOOP),
    "developer": TOOL_TEMPLATE + "{# 'developer' #}",
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_has_the_tokens_that_vllm_gives_it(name, models, tmp_path):
    bytewise = Tokenizer(BPE({one: at for at, one in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer, template = PreTrainedTokenizerFast(tokenizer_object=bytewise), TEMPLATES[name]
    tokenizer.save_pretrained(tmp_path)
    config = ModelConfig(models["full"], tokenizer=str(tmp_path))

    request = ChatCompletionRequest(**copy.deepcopy(CHAT))
    tools = [tool.model_dump() for tool in request.tools]
    form = hf.resolve_chat_template_content_format(template, tools, "auto", tokenizer, model_config=config)
    assert (form == "openai") == (name == "parts")
    conversation, *_ = parse_chat_messages(request.messages, config, form)
    options = {"chat_template": template, "add_generation_prompt": True} | CHAT["chat_template_kwargs"]
    expected = hf.safe_apply_chat_template(config, tokenizer, conversation, tools=tools, **options)
    assert LocalTokenizer(str(tmp_path), "", template).encode(CHAT) == expected
    assert len(expected) > 300
