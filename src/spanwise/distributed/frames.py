"""Encrypts and authenticates the messages from one rank to another, with AES-GCM."""

import itertools
import struct
from collections.abc import Callable, Iterator

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from spanwise.utils.units import MiB

_PAYLOAD, _TAG = 16 * MiB, 16
MAX_FRAME = _PAYLOAD + _TAG  # so a sender without the key can't make a rank allocate much


class Forged(Exception):
    """A frame isn't the next one that the sender sealed."""


class Frames:
    """One direction of a connection. A message is cut into frames, of which only the last is not full."""

    def __init__(self, key: bytes, sender: int, receiver: int) -> None:
        self._cipher = AESGCM(key)
        # A frame that is repeated, left out or sent to another rank meets the wrong nonce.
        self._nonces = (struct.pack(">HHQ", sender, receiver, count) for count in itertools.count())

    def seal(self, message: bytes) -> Iterator[bytes]:
        for start in range(0, len(message) + 1, _PAYLOAD):
            yield self._cipher.encrypt(next(self._nonces), memoryview(message)[start : start + _PAYLOAD], None)

    def open(self, receive: Callable[[], bytes | bytearray]) -> bytes:
        """Read the next message. `receive` gives the next frame."""
        parts: list[bytes] = []
        try:
            while not parts or len(parts[-1]) == _PAYLOAD:
                parts.append(self._cipher.decrypt(next(self._nonces), receive(), None))
        except InvalidTag:
            raise Forged from None
        return b"".join(parts)
