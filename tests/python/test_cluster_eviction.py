"""Real nodes that evict by one model."""

import random
from contextlib import ExitStack
from urllib.request import urlopen

import pytest
from support import series, wait_until
from trace_player import Player, await_cluster

from kvtrie.node_process import NodeProcess, free_addresses

NODES = 3


def requests():
    """Short conversations that return too late for LRU, among long prompts that never do."""
    chance = random.Random(1)
    timed = []
    for start in range(1200):  # The guard waits 1,024 requests before it trusts a policy that has had no effect.
        returns = chance.random() < 0.4
        ids = [chance.getrandbits(53) for _ in range(3 if returns else chance.randrange(50, 90))]
        for turn in range(4 if returns else 1):
            timed.append((start + 85.5 * turn, ids))
            ids = [*ids, chance.getrandbits(53)]
    return [ids for _, ids in sorted(timed)]


def test_nodes_share_one_score_against_lru_and_keep_it_through_a_restart(tmp_path):
    addresses, pages = free_addresses(NODES), free_addresses(NODES)

    def start(held):
        for index, (address, page) in enumerate(zip(addresses, pages, strict=True)):
            flags = ["--peers", ",".join(addresses), "--replicas", "1", "--metrics-listen", page]
            held.enter_context(
                NodeProcess("--data-dir", tmp_path / str(index), "--disk", "8MiB", *flags, listen=address)
            )
        await_cluster(addresses)

    def gain_of(page):
        with urlopen(f"http://{page}/metrics") as reply:
            return series(reply.read().decode(), 'kvtrie_tenant_eviction_gain{tenant="default"}')

    def agree_on(wanted):
        gains = [gain_of(page) for page in pages]
        return wanted(gains[0]) and gains == pytest.approx([gains[0]] * NODES)

    with ExitStack() as held:
        start(held)
        player = Player(addresses[0])
        for ids in requests():
            player.serve(ids)
        wait_until(lambda: agree_on(lambda gain: gain > 1.2))
        before = gain_of(pages[0])
    with ExitStack() as held:
        start(held)
        wait_until(lambda: agree_on(lambda gain: gain >= 0.99 * before))
