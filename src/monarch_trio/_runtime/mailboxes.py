"""All the actors of one node, and the messages that reach them."""

from __future__ import annotations

import collections
import functools
import pickle
from collections.abc import Container
from typing import TYPE_CHECKING

import trio

from .._wire import messages as wire
from .cell import Cell
from .mailbox import Door, Letter, Mailbox, turn_away
from .platform import BOARD_SLOTS
from .switchboard import Handler, Peer

if TYPE_CHECKING:
    from .node import Node

_TALLIED, _OPEN = wire.Kinship.TALLIED, Door.OPEN


class Mailboxes:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.by_mesh: dict[int, Mailbox] = {}
        self.cells: dict[Cell, None] = {}
        """Every actor that has not ended, oldest first."""
        self.bootstrapped = trio.Event()
        self.closing = False
        self._free_slots: list[int] = []
        self._stopped = node.new_cause("stopped", "it was stopped")

    def handlers(self) -> dict[type, Handler]:
        return {
            wire.Call: self._on_call,
            wire.Cancel: self._on_cancel,
            wire.Spawn: self._on_spawn,
            wire.Drain: functools.partial(self._node.start_task, self._on_drain),
            wire.Stop: self._on_stop,
        }

    def _on_call(self, peer: Peer, call: wire.Call, bulk: memoryview | None) -> None:
        mailbox = self.by_mesh.get(call.mesh) or self._await_spawn(peer, call)
        if mailbox is None:
            return
        mailbox.correspondents[peer.address] = peer
        if mailbox.door is not _OPEN and (mailbox.door is Door.SHUT or not call.kinship):
            mailbox.refuse(peer, call)
            return
        cell = mailbox.cell
        if call.chain and cell is not None and (cycle := self._cycle(cell, call.chain)):
            peer.answer(wire.Deadlocked(call.id, cycle))
            if call.receipt:
                # Out of turn, but it cannot wait behind the message that is waiting for it.
                peer.send(wire.Receipt(call.mesh, call.receipt))
            return
        letter = Letter(peer, call, bulk)
        if call.id:
            mailbox.unanswered[call.id] = letter
        else:
            mailbox.casters[peer.address] = None
        if call.kinship is _TALLIED or not call.kinship:
            mailbox.tally += 1
        mailbox.queue.append(letter)
        if cell is not None:
            cell.engine.wake()

    def _await_spawn(self, peer: Peer, call: wire.Call) -> Mailbox | None:
        if not self._node.identity.restarted:
            turn_away(peer, call, self._stopped)
            peer.send(wire.Gone(call.mesh, self._stopped))
            return None
        owner = self._node.switchboard.peer(call.owner)
        owner.send(wire.Inquire(call.mesh))
        cause = self._node.new_cause("stopped", "it was not restarted with its proc")
        mailbox = self.by_mesh[call.mesh] = Mailbox(call.mesh, owner, cause)
        return mailbox

    def _cycle(self, cell: Cell, chain: list[tuple[int, str]]) -> list[str] | None:
        for index, (request_id, name) in enumerate(chain):
            request = self._node.requests.get(request_id)
            if request and request.blocker is not None and request.blocker is cell.engine.exclusive:
                return [*(each for _, each in chain[index:]), name]
        return None

    def _on_cancel(self, peer: Peer, cancel: wire.Cancel, _: None) -> None:
        mailbox = self.by_mesh.get(cancel.mesh)
        if mailbox is not None and (letter := mailbox.unanswered.get(cancel.id)):
            mailbox.cancel(letter)
            self._node.inboxes.cancel_response(letter)

    def _on_spawn(self, peer: Peer, spawn: wire.Spawn, bulk: memoryview | None) -> None:
        if self.closing or len(self.cells) + 1 >= BOARD_SLOTS:
            full = self._node.new_cause("stopped", f"its proc already has {len(self.cells)} actors")
            peer.answer(wire.Refused(spawn.id, self._stopped if self.closing else full))
            return
        mailbox = self.by_mesh.setdefault(spawn.mesh, Mailbox(spawn.mesh, peer, self._stopped))
        mailbox.cause, mailbox.door = self._stopped, Door.OPEN
        predecessors = self._cells_of(spawn.mesh)
        slot = self._free_slots.pop() if self._free_slots else len(self.cells) + 1
        cell = mailbox.cell = Cell(self._node, mailbox, spawn, bulk, slot)
        self.cells[cell] = None
        self._node.start_task(self._house, cell, predecessors, slot)

    async def _house(self, cell: Cell, predecessors: list[Cell], slot: int) -> None:
        try:
            await cell.live([self.bootstrapped, *(each.ended for each in predecessors)])
        finally:
            del self.cells[cell]
            self._free_slots.append(slot)

    def _cells_of(self, mesh: int) -> list[Cell]:
        return [cell for cell in self.cells if cell.mailbox.mesh == mesh]

    async def _on_drain(self, peer: Peer, drain: wire.Drain, _: None) -> None:
        node, mailbox = self._node, self.by_mesh.get(drain.mesh)
        if mailbox is not None:
            # What was sent before the owner decided to stop may still be on its way.
            await node.ask([node.switchboard.host], wire.Flush).wait_for_all()
            node.switchboard.poll()
            casters = [each for each in mailbox.casters if each != peer.address]
            await node.ask(casters, wire.Flush).wait_for_all()
            if mailbox.door is Door.OPEN:
                mailbox.door = Door.FAMILY_ONLY
            if mailbox.cell is not None:
                await mailbox.cell.wait_until_idle()
        peer.answer(wire.Reply(drain.id, pickle.dumps(mailbox and mailbox.tally)))

    def _on_stop(self, peer: Peer, stop: wire.Stop, _: None) -> None:
        if (mailbox := self.by_mesh.get(stop.mesh)) is not None:
            self._stop(mailbox, abandon=stop.abandon, hold=stop.hold)
        self._node.start_task(self._finish_stop, peer, stop, self._cells_of(stop.mesh))

    def _stop(self, mailbox: Mailbox, *, abandon: bool, hold: bool = False) -> None:
        if hold:
            mailbox.cause = self._node.new_cause("stopped", "it is being restarted")
        else:
            mailbox.door = Door.SHUT
        if mailbox.cell is None:
            if not hold:
                mailbox.refuse_all(mailbox.queue)
                mailbox.discard(mailbox.queue)
                mailbox.queue = collections.deque()
        elif abandon:
            mailbox.cell.abandon()
        else:
            mailbox.cell.stop()

    async def _finish_stop(self, peer: Peer, stop: wire.Stop, cells: list[Cell]) -> None:
        for cell in cells:
            await cell.ended.wait()
        # One that is open was made since, for a call that awaits the owner's word.
        if (mailbox := self.by_mesh.get(stop.mesh)) and not stop.hold and mailbox.door is Door.SHUT:
            del self.by_mesh[stop.mesh]
            mailbox.say_goodbye()
        if stop.id:
            peer.send(wire.Reply(stop.id), role=wire.Role.BARRIER)

    async def stop_all(self, *, abandon: bool) -> None:
        self.closing = True
        if abandon:
            for mailbox in self.by_mesh.values():
                # The proc may be restarted, and until then its death tells callers enough.
                self._stop(mailbox, abandon=True, hold=self._node.identity.restartable)
        for cell in reversed(list(self.cells)):
            if not abandon:
                self._stop(cell.mailbox, abandon=False)
            await cell.ended.wait()

    def on_death(self, addresses: Container[str]) -> None:
        for mailbox in list(self.by_mesh.values()):
            mailbox.on_death(addresses)
            if mailbox.owner.address in addresses:
                self._on_stop(mailbox.owner, wire.Stop(0, mailbox.mesh, abandon=True), None)
                for cell in self._cells_of(mailbox.mesh):
                    cell.expire(mailbox.mesh, self._node.settings.grace, "outlived its owner")
