"""Links over unix socket pairs.

Nothing listens: a link's ends are inherited or handed over another link, so no other process,
of this user or any other, has an address to connect to.
"""

import collections
import contextlib
import errno
import functools
import itertools
import os
import socket
import struct
import threading
import weakref
from typing import TypeAlias

import trio

from .. import _linux
from .._wire.framing import FrameSplitter, frame
from .link import Arrival, Blob, Link, Receiver
from .shared_memory import Lease, ParkedBlob, SharedBlob

_PLAIN, _WITH_BLOB, _WITH_LINK, _RELEASE = range(4)
_BLOB = struct.Struct("<QQ")  # lease number, size
_RELEASED = struct.Struct("<Q?")  # lease number, whether the memory may be reused
_FD = struct.Struct("i")
_ROOM_FOR_ONE_FD = socket.CMSG_SPACE(_FD.size)
_CLOSE_ON_EXEC = int(socket.MSG_CMSG_CLOEXEC)
_NO_SIGPIPE = int(socket.MSG_NOSIGNAL)
_TRUNCATED = int(socket.MSG_CTRUNC)
_CHUNK = 96 * 1024  # larger reads make malloc map new pages every time
_RETRY_SECONDS = 0.01
_WAITING_BLOBS = 64  # each holds a descriptor, and no credit bounds the number of replies

_Attachment: TypeAlias = "SharedBlob | ParkedBlob | UnixLink | None"


class _Forks:
    """What a user's ``fork`` means for links. This is a fact of the process, so it is global."""

    def __init__(self) -> None:
        self.count = 0
        self.sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        os.register_at_fork(before=self._count, after_in_child=self._close_sockets)

    def _count(self) -> None:
        self.count += 1

    def _close_sockets(self) -> None:
        # A child that kept them would hide our death from the other end.
        for sock in list(self.sockets):
            sock.close()


_forks = _Forks()
close_in_forks = _forks.sockets.add


def link_pair() -> tuple["UnixLink", "UnixLink"]:
    left, right = socket.socketpair()
    return UnixLink(left), UnixLink(right)


class UnixLink:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        _forks.sockets.add(sock)
        self.closed = False
        self._socket = sock
        self._token = trio.lowlevel.current_trio_token()
        self._serving = trio.CancelScope()

        self._write_lock = threading.Lock()
        self._backlog: collections.deque[tuple[bytes, _Attachment]] = collections.deque()
        self._corked = False
        self._backlog_changed = trio.lowlevel.ParkingLot()
        self._lease_numbers = itertools.count()
        self._leases: dict[int, Lease] = {}

        self._splitter = FrameSplitter()
        self._fds: collections.deque[int] = collections.deque()
        self._delivering = False

    @property
    def fd(self) -> int:
        return self._socket.fileno()

    def bind(self, receiver: Receiver) -> None:
        self._receiver = receiver

    async def serve(self) -> None:
        try:
            with self._serving:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._write_backlog)
                    while not self.closed:
                        await trio.lowlevel.wait_readable(self.fd)
                        self._read()
        finally:
            self.close()

    def close(self) -> None:
        if self.closed:
            return
        self._serving.cancel()
        self.uncork()
        with self._write_lock:
            self.closed = True
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()
            self._drop_backlog()
        self._backlog_changed.unpark_all()
        # The other end, or a child of it, may still have these mapped.
        for lease in self._leases.values():
            lease.reusable = False
        self._leases.clear()
        while self._fds:
            os.close(self._fds.pop())
        vars(self).pop("_receiver", None)

    # Writing

    def send(self, frame_body: bytes, attachment: Blob | Link | None = None, /) -> None:
        if attachment is None:
            self._send(frame(_PLAIN, frame_body), None)
        elif isinstance(attachment, SharedBlob):
            number = next(self._lease_numbers)
            if not self.closed:
                self._leases[number] = attachment.lease
            header = _BLOB.pack(number, attachment.size)
            crowded = min(len(self._backlog), len(self._leases)) > _WAITING_BLOBS
            blob = ParkedBlob(attachment) if crowded else attachment
            self._send(frame(_WITH_BLOB, header + frame_body), blob)
        else:
            assert isinstance(attachment, UnixLink)
            self._send(frame(_WITH_LINK, frame_body), attachment)

    def _send(self, data: bytes, attachment: _Attachment) -> None:
        # Writing at once, not from a task, means that a sender who goes on to block the loop,
        # say in a collective, has still been heard.
        with self._write_lock:
            if self._backlog or self._corked:
                self._backlog.append((data, attachment))
                return
            written = self._write(data, attachment)
            if written < len(data):
                self._backlog.append((data[written:], None if written else attachment))
                self._token.run_sync_soon(self._backlog_changed.unpark_all)

    def cork(self) -> None:
        self._corked |= not self._backlog  # behind a backlog, frames gather anyway

    def uncork(self) -> None:
        with self._write_lock:
            while self._corked and self._backlog and self._write_batch():
                pass
            self._corked = False
        if self._backlog:
            self._backlog_changed.unpark_all()

    def _write(self, data: bytes, attachment: _Attachment) -> int:
        """Return how many bytes need no further attention."""
        try:
            if attachment is None:
                return self._socket.send(data, _NO_SIGPIPE)
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(attachment.fd))
            written = self._socket.sendmsg([data], [rights], _NO_SIGPIPE)
        except OSError as error:
            # The kernel caps the descriptors that one user has in flight.
            if error.errno in (errno.EAGAIN, errno.ETOOMANYREFS):
                return 0
            if error.errno not in (errno.EPIPE, errno.ECONNRESET, errno.EBADF):
                raise
            written = len(data)
        if isinstance(attachment, UnixLink):
            attachment.close()
        return written

    async def _write_backlog(self) -> None:
        while True:
            while not self._backlog:
                await self._backlog_changed.park()
            await trio.lowlevel.wait_writable(self.fd)
            with self._write_lock:
                progressed = self.closed or self._write_batch()
            if not progressed:
                await trio.sleep(_RETRY_SECONDS)
            elif not self._backlog:
                self._backlog_changed.unpark_all()

    def _write_batch(self) -> bool:
        data, attachment = self._backlog.popleft()
        batch = bytearray(data)
        while self._backlog and self._backlog[0][1] is None and len(batch) < _CHUNK:
            batch += self._backlog.popleft()[0]
        data = bytes(batch)
        written = self._write(data, attachment)
        if written < len(data):
            self._backlog.appendleft((data[written:], None if written else attachment))
        return written > 0

    def _drop_backlog(self) -> None:
        while self._backlog:
            _, attachment = self._backlog.pop()
            if isinstance(attachment, UnixLink):
                attachment.close()

    async def flush(self) -> None:
        await trio.lowlevel.checkpoint()
        while self._backlog:
            await self._backlog_changed.park()

    # Reading

    def poll(self) -> None:
        while not self._delivering and self._read():
            pass

    def _read(self) -> bool:
        if self.closed:
            return False
        try:
            data, rights, flags, _ = self._socket.recvmsg(_CHUNK, _ROOM_FOR_ONE_FD, _CLOSE_ON_EXEC)
        except BlockingIOError:
            return False
        except ConnectionResetError:
            data = b""
        if not data:
            self.close()
            return False
        if flags & _TRUNCATED:
            raise OSError(errno.EMFILE, "too many open files to receive a message; see `ulimit -n`")
        if rights:
            self._fds.append(_FD.unpack(rights[0][2])[0])
        self._delivering = True
        try:
            for kind, body in self._splitter.feed(data):
                if self.closed:
                    break
                if kind == _PLAIN:
                    self._receiver(body, None)
                else:
                    self._deliver_special(kind, body)
        finally:
            self._delivering = False
        return True

    def _deliver_special(self, kind: int, body: bytes) -> None:
        if kind == _WITH_BLOB:
            self._receiver(body[_BLOB.size :], self._map_blob(*_BLOB.unpack_from(body)))
        elif kind == _WITH_LINK:
            self._receiver(body, UnixLink(socket.socket(fileno=self._fds.popleft())))
        else:
            number, reusable = _RELEASED.unpack(body)
            self._leases.pop(number).reusable &= reusable

    def _map_blob(self, number: int, size: int) -> Arrival:
        fd = self._fds.popleft()
        try:
            on_unmap = functools.partial(self._release, number, _forks.count)
            return _linux.map_file(fd, size, private=True, on_unmap=on_unmap)
        finally:
            os.close(fd)

    def _release(self, number: int, forks_when_mapped: int) -> None:
        # A forked child still sees the segment's pages wherever it has not written.
        released = frame(_RELEASE, _RELEASED.pack(number, _forks.count == forks_when_mapped))
        # A finalizer can run anywhere, even under the write lock, so it only leaves a note.
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._send, released, None)
