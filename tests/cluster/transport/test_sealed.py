"""The authenticated channel, with the test carrying the bytes between its two ends."""

import socket
from contextlib import ExitStack, suppress

import pytest

from pytest_fabric.cluster.transport.sealed import SealedChannel, Token
from pytest_fabric.errors import InputError
from pytest_fabric.node.protocol import ChannelClosed
from tests.support.joining import TOKEN


class End:
    def __init__(self, cleanup, *, is_listener):
        own, self._wire = map(cleanup.enter_context, socket.socketpair())
        self.channel = SealedChannel(own, Token.of(TOKEN), is_listener=is_listener)

    def sent(self, message=None):
        self.channel.send(message, 1) if message else self.channel.flush(1)
        return self._wire.recv(1 << 20)

    def given(self, data):
        self._wire.sendall(data)
        return self.channel.receive()


@pytest.fixture
def connect():
    """Returns both ends of a new connection, and all that the member has sent."""

    def connect():
        head, member = End(cleanup, is_listener=True), End(cleanup, is_listener=False)
        member.given(head.sent())
        hello = member.sent({"op": "hello"})
        assert head.given(hello) == [{"op": "hello"}]
        return head, member, hello

    with ExitStack() as cleanup:
        yield connect


def test_messages_arrive_however_the_stream_is_cut_and_the_token_is_not_in_it(connect):
    head, member, hello = connect()
    stream = head.sent({"n": 1}) + head.sent({"n": "é"})
    assert [message for byte in stream for message in member.given(bytes([byte]))] == [{"n": 1}, {"n": "é"}]
    assert TOKEN.encode() not in hello + stream
    assert TOKEN not in repr(Token.of(TOKEN))


def test_no_changed_byte_gives_a_message(connect):
    for place in range(len(connect()[0].sent({"n": 1}))):
        head, member, _ = connect()
        data = bytearray(head.sent({"n": 1}))
        data[place] ^= 1
        with pytest.raises(ChannelClosed):
            member.given(data + bytes(300))


@pytest.mark.parametrize("fault", ["repeated", "left out", "reflected", "from another connection"])
def test_a_message_counts_only_in_its_own_place(connect, fault):
    head, member, _ = connect()
    first, second = head.sent({"n": 1}), head.sent({"n": 2})
    streams = {
        "repeated": first + first,
        "left out": second,
        "reflected": first + member.sent({"n": 2}),
        "from another connection": connect()[0].sent({"n": 1}),
    }
    with pytest.raises(ChannelClosed, match="failed authentication"):
        member.given(streams[fault])


def test_a_recorded_hello_does_not_prove_the_token_again(connect):
    with ExitStack() as cleanup, pytest.raises(ChannelClosed, match="failed authentication"):
        End(cleanup, is_listener=True).given(connect()[2])


def test_a_send_that_times_out_leaves_the_stream_whole():
    with ExitStack() as cleanup:
        ours, theirs = map(cleanup.enter_context, socket.socketpair())
        head, member = SealedChannel(ours, Token(), is_listener=True), SealedChannel(theirs, Token(), is_listener=False)
        for sender, receiver in (head, member), (member, head):
            sender.flush(1)
            receiver.receive()
        sent, received = [{"n": 0}, {"text": "x" * (1 << 20)}], []
        head.send(sent[0], 0)
        with pytest.raises(ChannelClosed, match="stopped reading"):
            head.send(sent[1], 0)
        for _ in range(100):
            received += member.receive()
            with suppress(ChannelClosed):
                head.flush(0)
        assert received == sent


def test_a_token_is_read_as_people_store_it_and_a_weak_one_is_refused():
    assert Token.of(f" {TOKEN}\r\n") == Token.of(TOKEN)
    for text in ("", "hunter2"):
        with pytest.raises(InputError, match="fewer than 16 characters"):
            Token.of(text)
