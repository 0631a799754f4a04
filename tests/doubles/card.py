"""The imaginary GPU: its memory, its context stack, and the misuses that it has seen."""

import collections
import ctypes
import itertools
import threading

import numpy as np

POISON = 0xCD


class Misuse(BaseException):
    """What would corrupt memory or abort the process. No `except Exception` can hide it."""


class Context:
    """A second context on the card, as `pycuda.autoinit` makes."""

    def __init__(self, card):
        self.card = card

    def __int__(self):
        return id(self)


class Card:
    """It is also its own primary context."""

    card = property(lambda self: self)

    def __int__(self):
        return id(self)

    def __init__(self):
        self.blocks = {}
        self.streams = {}
        self.captures = {}  # by stream: the work that is being recorded
        self.owners = {}  # by stream or address: its context, if that is not the primary one
        self.name, self.capability = "Card", (8, 6)
        self.pinned = {}  # sizes, by address
        self.builder_warnings = []
        self.sessions = []  # ONNX Runtime's: the model's bytes, and each provider's options
        self.misuses = []
        self.counts = collections.Counter()
        self.capacity = 1 << 30
        self.pushed = 0
        self._next = 1 << 40
        self._handles = itertools.count(3)
        self._draining = threading.RLock()
        self._local = threading.local()

    def check(self, condition, misuse):
        if not condition:
            # Also kept, since Python drops an exception that a finaliser raises.
            self.misuses.append(misuse)
            raise Misuse(misuse)

    @property
    def stack(self):
        return self._local.__dict__.setdefault("stack", [])

    def need_context(self):
        self.check(self.stack, "no current context")

    def new_stream(self):
        self.streams[handle := next(self._handles)] = []
        return handle

    def enqueue(self, stream, work):
        self.captures.get(stream, self.streams[stream]).append(work)

    def drain(self, stream):
        self.check(stream not in self.captures, "a wait for a stream that is being captured")
        with self._draining:
            queue = self.streams.get(stream)
            while queue:
                queue.pop(0)()

    def allocate(self, size):
        with self._draining:
            address = self._next
            self._next += (size // 512 + 2) * 512 + 256
        self.blocks[address] = np.full(size, POISON, np.uint8)
        return address

    def memory(self, address, size):
        for start, block in list(self.blocks.items()):
            if start <= address < start + len(block):
                self.check(address + size <= start + len(block), "a short buffer")
                return block[address - start : address - start + size]
        return self.check(False, "freed or unknown device memory")

    def is_pinned(self, address, size):
        return any(
            start <= address and address + size <= start + length
            for start, length in list(self.pinned.items())
        )

    def host_memory(self, address, size):
        self.check(self.is_pinned(address, size), "freed or short host memory")
        return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


current = Card()


class Strict:
    """Refuses to grow attributes, as a compiled class does."""

    def __setattr__(self, name, value):
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(name)
        super().__setattr__(name, value)
