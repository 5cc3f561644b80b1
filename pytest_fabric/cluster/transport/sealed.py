"""Authenticated messages over TCP, between node 0 and a process that joins it. They are not encrypted.

1. Node 0 sends an opening: `MAGIC`, one byte that says whether it has a token, and a random nonce. The other end
   sends nothing until it has seen that, so it never writes to another program's port. It then sends its own opening.
2. Each end derives one key for each direction, by HMAC of both openings under the token.
3. Each message is its length, its JSON, and an HMAC of its sequence number and its JSON. So the first message in each
   direction proves the token without sending it, and no message can be changed, repeated, reflected or left out.

Without a token the keys are public, and the same steps only keep out what is not pytest-fabric.
"""

import hashlib
import hmac
import json
import secrets
import select
import socket
import struct
import threading
import time
from dataclasses import dataclass, field

from pytest_fabric.errors import InputError
from pytest_fabric.node.protocol import ChannelClosed, Message

TOKEN_VARIABLE = "PYTEST_FABRIC_TOKEN"
MAGIC = b"pytest-fabric join 1\n"

_SHORTEST_TOKEN = 16
"""Anyone who records a connection can test guesses at the token, so it must be too long to guess."""
_NONCE_SIZE = _TAG_SIZE = 32
_OPENING_SIZE = len(MAGIC) + 1 + _NONCE_SIZE
_LENGTH = struct.Struct("!I")
_LONGEST_FIRST_MESSAGE, _LONGEST_MESSAGE = 8 << 10, 512 << 20


@dataclass(frozen=True)
class Token:
    """The shared secret. It has no readable form, so that no traceback shows it."""

    secret: bytes = field(default=b"", repr=False)

    @classmethod
    def of(cls, text: str | None) -> "Token":
        """Read the variable's value. A Kubernetes secret that was made from a file ends with a line break."""
        if text is not None and len(text.strip()) < _SHORTEST_TOKEN:
            raise InputError(
                f"{TOKEN_VARIABLE} is set, but has fewer than {_SHORTEST_TOKEN} characters. "
                "Make one with `openssl rand -hex 32`, and give it to every node."
            )
        return cls((text or "").strip().encode(errors="surrogateescape"))

    def __bool__(self) -> bool:
        return bool(self.secret)


class NotAuthentic(ChannelClosed):
    """A message was not made with this end's token, or was changed on the way."""

    def __init__(self, claim: Message) -> None:
        super().__init__("a message failed authentication")
        self.claim = claim
        """What the message says. It may be used only to explain the refusal."""


class SealedChannel:
    """One end of a connection. Any thread may send, and one thread at a time may receive."""

    def __init__(self, connection: socket.socket, token: Token, *, is_listener: bool) -> None:
        connection.setblocking(False)
        self._socket, self._token, self._is_listener = connection, token, is_listener
        self._opening = MAGIC + bytes([bool(token)]) + secrets.token_bytes(_NONCE_SIZE)
        self._unsent, self._unread = bytearray(self._opening), bytearray()
        self._sending_key = self._receiving_key = b""
        self._sent = self._received = 0
        self._writing = threading.Lock()
        self._has_failed = False
        self.peer_has_token = False

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def is_open(self) -> bool:
        """Whether the other end's opening has arrived. No message can be sent before that."""
        return bool(self._sending_key)

    def send(self, message: Message, timeout: float, *, is_sealed: bool = True) -> None:
        """Raise ChannelClosed at the timeout. What is left is kept for the next call, so the stream stays whole.

        A stranger gets messages that are not sealed, since it could test guesses at the token against a seal.
        """
        body = json.dumps(message).encode()
        with self._writing:
            tag = _tag(self._sending_key, self._sent, body) if is_sealed else bytes(_TAG_SIZE)
            self._sent += 1
            self._unsent += _LENGTH.pack(len(body)) + body + tag
            self.flush(timeout)

    def flush(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._unsent:
            try:
                del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
            except BlockingIOError:
                if not self.wait_for(select.POLLOUT, deadline - time.monotonic()):
                    raise ChannelClosed("the other end has stopped reading") from None
            except OSError as error:
                raise ChannelClosed(error.strerror) from None

    def wait_for(self, event: int, timeout: float) -> bool:
        poll = select.poll()
        poll.register(self._socket, event)
        return bool(poll.poll(max(0.0, timeout) * 1000))

    def has_hung_up(self) -> bool:
        """Whether the other end has closed. This reads nothing, so any thread may ask."""
        return self.wait_for(select.POLLRDHUP, 0)

    def receive(self) -> list[Message]:
        """Read once, and return the messages that are now complete."""
        try:
            chunk = self._socket.recv(1 << 18 if self._received else _LONGEST_FIRST_MESSAGE)
        except BlockingIOError:
            return []
        except OSError as error:
            raise ChannelClosed(error.strerror) from None
        if not chunk or self._has_failed:
            raise ChannelClosed("the other end has closed")
        self._unread += chunk
        try:
            if not self.is_open:
                self._read_opening()
            return list(iter(self._next_message, None)) if self.is_open else []
        except ChannelClosed:
            self._has_failed = True
            raise

    def _read_opening(self) -> None:
        if not MAGIC.startswith(self._unread[: len(MAGIC)]):
            raise ChannelClosed("the other end is not pytest-fabric")
        if len(self._unread) >= _OPENING_SIZE:
            theirs, self._unread = bytes(self._unread[:_OPENING_SIZE]), self._unread[_OPENING_SIZE:]
            self.peer_has_token = bool(theirs[len(MAGIC)])
            openings = self._opening + theirs if self._is_listener else theirs + self._opening
            down, up = (hmac.digest(self._token.secret, way + openings, hashlib.sha256) for way in (b"down", b"up"))
            self._sending_key, self._receiving_key = (down, up) if self._is_listener else (up, down)

    def _next_message(self) -> Message | None:
        if len(self._unread) < _LENGTH.size:
            return None
        [length] = _LENGTH.unpack_from(self._unread)
        if length > (_LONGEST_MESSAGE if self._received else _LONGEST_FIRST_MESSAGE):
            raise ChannelClosed("a message was too long")
        end = _LENGTH.size + length
        if len(self._unread) < end + _TAG_SIZE:
            return None
        body, tag = bytes(self._unread[_LENGTH.size : end]), self._unread[end : end + _TAG_SIZE]
        del self._unread[: end + _TAG_SIZE]
        if not hmac.compare_digest(tag, _tag(self._receiving_key, self._received, body)):
            raise NotAuthentic({} if self._received else _parsed(body))
        self._received += 1
        return _parsed(body)

    def stop_sending(self) -> None:
        """Tell the other end that nothing more will come. This end can still receive."""
        try:
            self._socket.shutdown(socket.SHUT_WR)
        except OSError as error:
            raise ChannelClosed(error.strerror) from None

    def close(self) -> None:
        with self._writing:
            self._socket.close()


def _tag(key: bytes, number: int, body: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8, "big") + body, hashlib.sha256)


def _parsed(body: bytes) -> Message:
    try:
        message = json.loads(body)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise ChannelClosed("a message arrived garbled")
    return message


def token_problem(*, node_0_has_one: bool, other_has_one: bool) -> str:
    if node_0_has_one == other_has_one:
        return f"its {TOKEN_VARIABLE} is not the same as node 0's"
    return f"{TOKEN_VARIABLE} is set on " + ("node 0 but not on it" if node_0_has_one else "it but not on node 0")
