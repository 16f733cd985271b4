"""What the tests of all vLLM builds share."""

import random
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from kvtrie import _native
from kvtrie.node_process import NodeProcess, free_addresses

# Nothing may report usage, or look for an address of this machine.
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "LMCACHE_TRACK_USAGE": "false",
    "OMP_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "passive",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}

VOCABULARY = 320


def connector(address, role="kv_both", **settings):
    return {
        "kv_connector": "KVTrieConnector",
        "kv_connector_module_path": "kvtrie.vllm",
        "kv_role": role,
        "kv_connector_extra_config": {"address": address} | settings,
    }


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def make_clients_patient(monkeypatch):
    """So that on a busy machine no write leaves a replica out, or gives up on a frozen node while the test needs it."""
    usual = _native.ClientOptions

    def patient(*arguments, **named):
        options = usual(*arguments, **named)
        options.lookup_timeout = timedelta(minutes=1)
        return options

    monkeypatch.setattr(_native, "ClientOptions", patient)


@contextmanager
def cluster(count=3, memory="1GiB"):
    addresses = free_addresses(count)
    flags = "--peers", ",".join(addresses), "--replicas", "2", "--memory", memory
    with ExitStack() as nodes:
        yield [nodes.enter_context(NodeProcess(*flags, listen=address)) for address in addresses]


def save_model(folder, config_name="LlamaConfig", seed=0, **changes):
    """A small random checkpoint, whose next token depends strongly on its KV."""
    import torch
    import transformers

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    sizes |= {"initializer_range": 0.15, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(seed)
    config = getattr(transformers, config_name)(**sizes | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)
