"""Reads the page's small types: numbers, varints, bit planes and bit streams."""

import numpy as np

VERSION = 1


class FormatError(ValueError):
    """The bytes are not what the page specifies."""


def require(condition, complaint):
    if not condition:
        raise FormatError(complaint)


class Reader:
    def __init__(self, data):
        self.data = data
        self.at = 0

    @property
    def left(self):
        return len(self.data) - self.at

    def take(self, size):
        require(0 <= size <= self.left, "the bytes end early")
        self.at += size
        return self.data[self.at - size : self.at]

    def rest(self):
        return self.take(self.left)

    def finish(self):
        require(self.left == 0, "bytes are left over")

    def u(self, bits):
        return int.from_bytes(self.take(bits // 8), "little")

    def version(self, latest=VERSION):
        version = self.u(8)
        require(1 <= version <= latest, "unknown version")
        return version

    def varint(self):
        value = 0
        for shift in range(0, 35, 7):
            byte = self.u(8)
            value |= (byte & 127) << shift
            if byte < 128:
                break
        require(byte < 128 and value < 2**32, "a varint has more than 32 bits")
        return value

    def sized(self):
        """A varint size and that many bytes."""
        return self.take(self.varint())

    def array(self, dtype, count):
        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize), dtype)

    def planes(self, count, bits):
        values = np.zeros(count, np.int64)
        for p in range(bits):
            plane = np.unpackbits(self.array("u1", (count + 7) // 8), bitorder="little")
            require(not plane[count:].any(), "a plane's padding is not zero")
            values |= plane[:count].astype(np.int64) << p
        return values


class BitStream:
    """A u32 count of words and that many u32 words, lowest bit first."""

    def __init__(self, reader):
        self.data = reader.take(4 * reader.u(32))
        self.at = 0

    def take(self, bits):
        begin, end = self.at, self.at + bits
        require(end <= 8 * len(self.data), "the bit stream ends early")
        self.at = end
        return int.from_bytes(self.data[begin // 8 : (end + 7) // 8], "little") >> begin % 8 & (1 << bits) - 1

    def finish(self):
        require((self.at + 31) // 32 * 4 == len(self.data), "words are left over")
