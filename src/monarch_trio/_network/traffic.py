"""Moves the two streams of a trunk over whichever connections they have at the moment."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeAlias

import attrs
import trio

from .bulk_stream import BlobT, BulkStream, Label
from .frame_stream import FrameStream, Signal
from .seam import Connection

# Frames that follow a write this closely are a burst. They wait for the writing task, and so share
# a message; a frame that comes alone is spared that trip through the scheduler.
_BURST_GAP = 25e-6

Burst: TypeAlias = Callable[[], AbstractContextManager[None]]


@attrs.define
class TrunkStatistics:
    """What a trunk has carried. Messages include heartbeats and repeats."""

    frames_sent: int = 0
    frames_received: int = 0
    messages_sent: int = 0
    messages_received: int = 0
    bulk_bytes_sent: int = 0
    bulk_bytes_received: int = 0
    connections: int = 0


class FrameTraffic:
    def __init__(
        self,
        statistics: TrunkStatistics,
        on_frame: Callable[[bytes], object],
        on_signal: Callable[[Signal], None],
        on_settled: Callable[[], None],
    ) -> None:
        self.on_frame = on_frame
        self.burst: Burst = nullcontext
        self._on_signal = on_signal
        self._on_settled = on_settled
        self._statistics = statistics
        self._stream = FrameStream()
        self._writer = trio.lowlevel.ParkingLot()
        self._idle: Connection | None = None  # set while the writing task has nothing to do
        self._burst_ends = -math.inf

    def send(self, frame: bytes) -> None:
        self._stream.put(frame)
        self._statistics.frames_sent += 1
        if (connection := self._idle) is None:
            return
        if trio.current_time() > self._burst_ends:
            self._transmit(connection)
        if self._stream.has_message or connection.backlogged:
            self._wake_writer()

    def signal(self, signal: Signal) -> None:
        self._stream.put_signal(signal)
        self._wake_writer()

    def beat(self) -> None:
        self._stream.report()
        self._wake_writer()

    def _wake_writer(self) -> None:
        self._idle = None
        self._writer.unpark()

    def _transmit(self, connection: Connection) -> None:
        message = self._stream.next_message()
        connection.send(message)
        self._statistics.messages_sent += 1
        self._burst_ends = trio.current_time() + _BURST_GAP

    async def write(self, connection: Connection) -> None:
        self._stream.rewind()
        try:
            while True:
                if connection.backlogged:
                    await connection.drain()
                elif self._stream.has_message:
                    self._transmit(connection)
                else:
                    self._check_settled(connection)
                    self._idle = connection
                    await self._writer.park()
        finally:
            self._idle = None

    async def read(self, connection: Connection) -> None:
        while True:
            message = await connection.receive()
            self._statistics.messages_received += 1
            if len(items := self._stream.receive(message)) > 1:
                with self.burst():
                    self._deliver(items)
            else:
                self._deliver(items)
            if self._stream.has_message:
                self._wake_writer()
            else:
                self._check_settled(connection)

    def _deliver(self, items: list[bytes | Signal]) -> None:
        for item in items:
            if isinstance(item, bytes):
                self._statistics.frames_received += 1
                self.on_frame(item)
            else:
                self.beat()
                self._on_signal(item)

    def _check_settled(self, connection: Connection) -> None:
        if self._stream.settled and not connection.backlogged:
            self._on_settled()


class BulkTraffic(Generic[BlobT]):
    def __init__(
        self,
        statistics: TrunkStatistics,
        allocate: Callable[[int], BlobT],
        on_bulk: Callable[[int, BlobT], object],
    ) -> None:
        self.on_bulk = on_bulk
        self._statistics = statistics
        self._stream = BulkStream(allocate)
        self._writer = trio.lowlevel.ParkingLot()

    def send(self, bulk_id: int, data: memoryview) -> None:
        self._stream.put(bulk_id, data)
        self._writer.unpark()

    def beat(self) -> None:
        self._stream.report()
        self._writer.unpark()

    def clear(self) -> None:
        self._stream.clear()

    async def write(self, connection: Connection) -> None:
        self._stream.rewind()
        while True:
            if self._stream.has_messages:
                self._transmit(connection)
                await connection.drain()
            else:
                await self._writer.park()

    def _transmit(self, connection: Connection) -> None:
        messages = self._stream.next_messages()
        connection.send(*messages)
        self._statistics.bulk_bytes_sent += sum(map(len, messages))

    async def read(self, connection: Connection) -> None:
        while True:
            message = await connection.receive()
            self._statistics.bulk_bytes_received += len(message)
            if label := self._stream.receive(message):
                await self._read_piece(connection, label)

    async def _read_piece(self, connection: Connection, label: Label) -> None:
        with self._stream.place_for(label) as place:
            await connection.receive_into(place)
        self._statistics.bulk_bytes_received += label.size
        blob = self._stream.placed(label)
        if self._stream.has_messages:
            self._writer.unpark()
        if blob is not None:
            self.on_bulk(label.bulk_id, blob)
