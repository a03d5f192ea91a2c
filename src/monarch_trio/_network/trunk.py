"""The link between two daemons, which outlives the connections that carry it."""

import enum
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Generic

import attrs
import trio

from .bulk_stream import BlobT
from .dialler import Dialler
from .errors import ProtocolError, TrunkLost
from .frame_stream import Signal
from .handshake import Purpose
from .line import Line
from .seam import Connection
from .traffic import BulkTraffic, Burst, FrameTraffic, TrunkStatistics

_BEATS_PER_LEASE = 8
_SILENT_BEATS_TO_REDIAL = 2.5
_SILENT_BEATS_TO_HANG_UP = 4.5

# This bounds silence, not a transfer: a path that only frames get through must not hang one.
_LEASES_FOR_BULK = 4


class _State(enum.Enum):
    OPEN = enum.auto()
    CLOSING = enum.auto()  # our frames have ended
    SETTLING = enum.auto()  # so have the peer's, and only acknowledgements are missing
    ENDED = enum.auto()


class Trunk(Generic[BlobT]):
    """Carries frames, in order and exactly once, and bulk data beside them.

    Trunks are made by a `Station`, in whose nursery they keep their lease until they end.
    What is sent after a trunk has begun to close is dropped.
    """

    def __init__(
        self, liveness: float, allocate: Callable[[int], BlobT], dialler: Dialler | None
    ) -> None:
        self._liveness = liveness
        self._dialler = dialler
        self._state = _State.OPEN
        self._error: BaseException | None = None
        self._scope = trio.CancelScope()
        self._ended = trio.Event()
        self._statistics = TrunkStatistics()
        self._early_frames: list[bytes] = []
        self._early_blobs: list[tuple[int, BlobT]] = []
        self._frames = FrameTraffic(
            self._statistics, self._early_frames.append, self._on_signal, self._on_settled
        )
        self._bulk: BulkTraffic[BlobT] = BulkTraffic(
            self._statistics, allocate, lambda *arrival: self._early_blobs.append(arrival)
        )
        self._lines = {Purpose.FRAMES: Line(self._frames), Purpose.BULK: Line(self._bulk)}

    def send(self, frame: bytes) -> None:
        if self._state is _State.OPEN:
            self._frames.send(frame)

    def send_bulk(self, bulk_id: int, data: memoryview) -> None:
        """Send contiguous ``data``, which must stay unchanged for as long as it is referred to."""
        if self._state is not _State.OPEN:
            return
        self._bulk.send(bulk_id, data)
        self._want_bulk_line()

    def _want_bulk_line(self) -> None:
        if self._lines[Purpose.BULK].in_use:
            return
        if self._dialler is None:
            self._frames.signal(Signal.WANT_BULK)
        else:
            self._lines[Purpose.BULK].need_connection()

    def close(self) -> None:
        """End the trunk once both ends have the frames sent so far. Bulk data is not waited for.

        If the peer is lost before it has confirmed that, `run` raises `TrunkLost`.
        """
        if self._state is _State.OPEN:
            self._state = _State.CLOSING
            self._frames.signal(Signal.END)

    def statistics(self) -> TrunkStatistics:
        return attrs.evolve(self._statistics)

    async def run(
        self,
        on_frame: Callable[[bytes], object],
        on_bulk: Callable[[int, BlobT], object],
        burst: Burst = nullcontext,
    ) -> None:
        """Deliver what arrives until either end closes the trunk, or raise `TrunkLost`.

        Frames that come together are delivered inside ``with burst():``.

        Cancellation ends the trunk at once, with no goodbye. So does an exception from a
        callback or from ``allocate``, which is raised here.
        """
        try:
            if self._state is not _State.ENDED:
                self._frames.on_frame, self._bulk.on_bulk = on_frame, on_bulk
                self._frames.burst = burst
            for frame in self._early_frames:
                on_frame(frame)
            self._early_frames.clear()
            while self._early_blobs:
                on_bulk(*self._early_blobs.pop(0))
            await self._ended.wait()
        finally:
            self.abort("the trunk was abandoned")
        if self._error is not None:
            raise self._take_error()

    def abort(self, reason: str) -> None:
        """End the trunk at once. Unless it was closing anyway, `run` raises `TrunkLost`."""
        self._end(TrunkLost(reason) if self._state is _State.OPEN else None)

    def attach(self, purpose: Purpose, connection: Connection) -> None:
        """For the station: move to a new connection."""
        if self._state is _State.ENDED:
            connection.close()
        else:
            self._statistics.connections += 1
            self._lines[purpose].attach(connection)

    async def live(self) -> None:
        """For the station: do the trunk's work until it ends. Errors go to `run`."""
        try:
            with self._scope:
                await self._work()
        except* Exception as group:
            self._end(_first_cause(group))
        finally:
            self.abort("this end of the trunk was stopped")
            self._bulk.clear()

    async def _work(self) -> None:
        async with trio.open_nursery(strict_exception_groups=True) as nursery:
            for purpose, line in self._lines.items():
                nursery.start_soon(line.carry)
                if self._dialler is not None:
                    nursery.start_soon(line.mend, partial(self._redial, self._dialler, purpose))
            await self._keep_lease()

    async def _redial(self, dialler: Dialler, purpose: Purpose) -> None:
        self.attach(purpose, await dialler.join(purpose))

    async def _keep_lease(self) -> None:
        frames, bulk = self._lines[Purpose.FRAMES], self._lines[Purpose.BULK]
        bulk_lease = self._liveness * _LEASES_FOR_BULK
        while (left := frames.alive_at + self._liveness - trio.current_time()) > 0:
            if bulk.in_use and trio.current_time() > bulk.alive_at + bulk_lease:
                raise self._loss(f"answers, but no bulk data has passed for {bulk_lease:g} s")
            await trio.sleep(min(left, self._liveness / _BEATS_PER_LEASE))
            for line in self._lines.values():
                if line.in_use:
                    line.beat()
                    self._check_for_stall(line)
        raise self._loss(f"has been silent for {self._liveness:g} s")

    def _loss(self, symptom: str) -> TrunkLost:
        if self._dialler is None:
            return TrunkLost(f"the peer {symptom}")
        cause = self._dialler.last_failure or "no answer"
        return TrunkLost(f"{self._dialler.address} {symptom} (redialling: {cause})")

    def _check_for_stall(self, line: Line) -> None:
        silent_beats = (trio.current_time() - line.heard_at) / self._liveness * _BEATS_PER_LEASE
        if self._dialler is not None and silent_beats > _SILENT_BEATS_TO_REDIAL:
            line.need_connection()  # the old one stays meanwhile, as it may only be slow
        elif self._dialler is None and silent_beats > _SILENT_BEATS_TO_HANG_UP:
            line.hang_up()  # the dialler may still hear us, and then suspects nothing

    def _on_signal(self, signal: Signal) -> None:
        if signal is Signal.END:
            self.close()
            if self._state is _State.CLOSING:
                self._state = _State.SETTLING
        elif self._dialler is not None:
            self._want_bulk_line()

    def _on_settled(self) -> None:
        if self._state is _State.SETTLING:
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        if self._state is _State.ENDED:
            return
        # The last word of a goodbye can always go missing, which is no error.
        if self._state is not _State.SETTLING or not isinstance(error, TrunkLost):
            self._error = error
        self._state = _State.ENDED
        self._frames.on_frame = self._bulk.on_bulk = _discard
        self._frames.burst = nullcontext
        self._scope.cancel()
        for line in self._lines.values():
            line.hang_up()
        self._ended.set()

    def _take_error(self) -> BaseException:
        # Its traceback will refer to this trunk, which must not refer back.
        error, self._error = self._error, None
        assert error is not None
        return error


def _discard(*arrival: object) -> None:
    pass


def _first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ProtocolError):
        return TrunkLost(f"the peer broke the protocol: {error}")
    return error
