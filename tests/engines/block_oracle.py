"""The oracle for any kind of cache: it fills and checks bytes, and knows nothing of the paths that they take."""

import zlib

import numpy as np
import torch


def _bytes(name, states, first_head, shape):
    """[state, head, byte], each of which depends on all three."""
    heads, width = shape
    columns = np.arange(first_head * width, (first_head + heads) * width).reshape(heads, width)
    states = np.array(states, np.int64).reshape(-1, 1, 1) + zlib.crc32(name.encode())
    return (states % 65521 * (columns % 8191 + 1) % 65521 % 120).astype(np.uint8)  # Every float is finite.


def _array(pages):
    return pages.view(torch.uint8).numpy()


class AttentionOracle:
    def __init__(self, name, pages, group, block_tokens, first_head=0, **traits):
        """`pages` is [page, head, row, content], and `block_tokens` counts the tokens that this rank has of a block."""
        self.name, self.group, self._block_tokens, self._first_head = name, group, block_tokens, first_head
        self._window, self._chunk = traits.get("window", 0), traits.get("chunk", 0)
        self._lookahead, self._tokens_per_row = traits.get("lookahead", 0), traits.get("tokens_per_row", 1)
        self._rank, self._ranks, self._interleave = traits.get("context", (0, 1, 1))
        self._is_lazy, self._is_rebuilt = traits.get("is_lazy"), traits.get("is_rebuilt")
        # As where a page has all its values first, and then all its scales.
        if traits.get("is_shuffled") and pages[0, 0].is_contiguous():
            pages = pages.view(torch.uint8)
            pages = pages.view(*pages.shape[:2], pages.shape[3], pages.shape[2]).transpose(2, 3)
        self._pages = _array(pages)

    def attend(self, run, begin, end, blocks):
        """Checks the rows before `begin`, and writes those up to `end`."""
        if begin == (run.params or {}).get("remote_tokens"):  # Another connector has loaded them.
            self._write(run, 0, begin, blocks)
        is_routine = begin > len(run.prompt) and run.ends.get(self) == begin and begin % 32
        run.ends[self] = end
        if run.checks_kv and not is_routine:
            first = begin - begin % self._chunk if self._chunk else max(begin - (self._window or begin + 1) + 1, 0)
            if self._is_rebuilt:
                first = begin
            elif self._is_lazy:  # A draft that attends only from the prompt's end on.
                first = min(max(first, len(run.prompt) - self._window + 1), begin) if end >= len(run.prompt) else begin
            where, rows = self._places(run, first, begin, blocks)
            assert np.array_equal(self._pages[where], rows), f"{self.name} has wrong KV before token {begin}"
        self._write(run, begin, end, blocks)

    def spoil(self, run, begin, end, blocks):
        """For drafted tokens that were rejected."""
        self._pages[self._places(run, begin, end, blocks)[0]] = 255

    def _write(self, run, begin, end, blocks):
        where, rows = self._places(run, begin, end, blocks)
        self._pages[where] = rows

    def _places(self, run, begin, end, blocks):
        _, heads, page_rows, width = self._pages.shape
        positions = np.arange(begin, end)
        positions = positions[(positions + 1) % self._tokens_per_row == 0]
        index, offset = divmod(positions, self._block_tokens * self._ranks)
        is_own = offset // self._interleave % self._ranks == self._rank
        offset = offset // (self._interleave * self._ranks) * self._interleave + offset % self._interleave
        block_rows = self._block_tokens // self._tokens_per_row
        rows = (np.array(blocks[self.group])[index] * block_rows + offset // self._tokens_per_row)[is_own]
        states = np.array(run.states[begin + self._lookahead : end + self._lookahead])[positions[is_own] - begin]
        where = rows // page_rows, slice(None), rows % page_rows
        return where, _bytes(self.name, states, self._first_head, (heads, width))


class StateOracle:
    def __init__(self, name, components, group, block_tokens):
        """`components` has each one's [block, head, row, byte], with the number of its first head, by its name."""
        self.name, self.group, self._block_tokens = name, group, block_tokens
        self._components = {part: (_array(view), first) for part, (view, first) in components.items()}

    def attend(self, run, begin, end, blocks):
        if begin > 0:
            for place, wanted in self._contents(run, begin, self._block(blocks, begin)):
                assert np.array_equal(place, wanted), f"{self.name} has a wrong state after token {begin}"
        # Only decoding leaves the state of a boundary that it passes.
        boundary = end - end % self._block_tokens
        for length in {end, boundary} if len(run.prompt) <= begin < boundary else {end}:
            self.write(run, length, self._block(blocks, length))

    def spoil(self, run, begin, end, blocks):
        """A rejected token leaves no state."""

    def write(self, run, length, block):
        for place, wanted in self._contents(run, length, block):
            place[...] = wanted

    def _block(self, blocks, length):
        return blocks[self.group][(length - 1) // self._block_tokens]

    def _contents(self, run, length, block):
        for part, (view, first) in self._components.items():
            place = view[block]
            wanted = _bytes(self.name + part, [run.states[length - 1]], first, (len(place), place[0].size))
            yield place, wanted.reshape(place.shape)
