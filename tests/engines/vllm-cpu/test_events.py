"""What a router hears from two vLLM servers and from the store that they share."""

import json
import time
from contextlib import ExitStack

import zmq
from engine_support import cluster, connector, prompt, save_model
from event_subscriber import Events, Subscriber
from msgspec import msgpack
from servers import NAME, Server

PROMPTS = [prompt(257, seed) for seed in range(40)]  # Each is one block of the store's, and the token to compute.


class OwnEvents:
    """Of one server."""

    def __init__(self, context, folder):
        folder.mkdir()
        self._socket, endpoint = context.socket(zmq.SUB), f"ipc://{folder}/own"
        self._socket.subscribe("")
        self._socket.connect(endpoint)
        self.flags = "--kv-events-config", json.dumps({"enable_kv_cache_events": True, "endpoint": endpoint})
        self.media, self.hashes = set(), {}

    def hashes_of(self, tokens):
        """The names that it gave the blocks of a prompt that it has just served."""
        while (key := tuple(tokens[:-1])) not in self.hashes or self._socket.poll(0):
            assert self._socket.poll(60_000)
            for event in msgpack.decode(self._socket.recv_multipart()[2])[1]:
                self.media.add(event["medium"])
                if event["type"] == "BlockStored":
                    self.hashes[tuple(event["token_ids"])] = set(event["block_hashes"])
        return self.hashes[key]


def test_a_subscribers_index_is_what_another_server_then_loads(tmp_path):
    model = save_model(tmp_path / "model")
    with ExitStack() as stack:
        context = zmq.Context()
        stack.callback(context.destroy, linger=0)
        nodes = stack.enter_context(cluster(memory="8MiB"))
        writers_own, readers_own = (OwnEvents(context, tmp_path / name) for name in "wr")
        flags = "--skip-tokenizer-init", "--enable-prefix-caching", "--block-size", "32"
        writer, reader = (
            stack.enter_context(Server.vllm(model, connector(node.address, mode=mode), *flags, *own.flags))
            for node, mode, own in ((nodes[0], "on", writers_own), (nodes[1], "read_only", readers_own))
        )
        indexer = stack.enter_context(Subscriber(f"ipc://{tmp_path}/indexer"))
        events = stack.enter_context(Events(nodes[2].address, tmp_path, NAME, "--indexer", f"ipc://{tmp_path}/indexer"))
        subscriber = stack.enter_context(Subscriber(*events.endpoints))
        writer.ready(), reader.ready()

        def write(prompts):
            saved = writer.count("kvtrie_saved_tokens")
            for tokens in prompts:
                writer.complete(tokens)
                writers_own.hashes_of(tokens)
                saved, deadline = saved + 256, time.monotonic() + 60
                while writer.count("kvtrie_saved_tokens") < saved:
                    assert time.monotonic() < deadline
                    time.sleep(0.05)

        def named(prompts):
            return set().union(*map(writers_own.hashes_of, prompts))

        write(PROMPTS[:3])
        reader.complete(PROMPTS[0])
        assert readers_own.hashes_of(PROMPTS[0]) == writers_own.hashes_of(PROMPTS[0])
        assert len(named(PROMPTS[:3])) == 3 * 256 // 32
        for one in (subscriber, indexer):
            one.wait_for(named(PROMPTS[:3]))
            one.disconnect()
        write(PROMPTS[3:])

        loaded = [reader.complete(one, wish="measure").usage.prompt_tokens_details.cached_tokens for one in PROMPTS]
        assert set(loaded) == {0, 256}
        hits = [tokens for tokens, count in zip(PROMPTS, loaded, strict=True) if count]
        for one in (subscriber, indexer):
            one.connect()
            one.wait_for(named(hits))
        assert subscriber.removed

        # A server's own stream has only what is in its own memory, where a load puts a hit.
        assert len(readers_own.hashes_of(hits[-1])) == 256 // 32
        assert writers_own.media == readers_own.media == {"GPU"}
