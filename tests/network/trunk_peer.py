"""One end of a trunk as a program: ``listen|dial URL KEY LEASE [CA]``.

The listener sends back all that it gets. For each size on its input, the dialler sends numbered
frames and that much bulk data, and checks what comes back. Each event is a line of output.
"""

import sys

import trio
from rig import Blob, End, noise

from monarch_trio._network.address import Address
from monarch_trio._network.errors import DialError, TrunkLost
from monarch_trio._network.keys import Key
from monarch_trio._network.station import Station
from monarch_trio._network.websockets import WebSocketNetwork
from monarch_trio._settings import Settings

FRAMES = [b"frame %d" % number for number in range(1000)]


async def listen(station, address, nursery):
    async def echo(trunk):
        try:
            await trunk.run(trunk.send, lambda bulk_id, blob: trunk.send_bulk(bulk_id, blob.view))
        except TrunkLost as error:
            print("lost:", error)

    def admit(greeting, trunk):
        nursery.start_soon(echo, trunk)
        return b""

    await nursery.start(station.listen, address, admit)
    print("listening")


async def dial(station, address, nursery, ca=None):
    try:
        trunk, _ = await station.dial(address, b"", ca=ca)
    except DialError as error:
        print(error)
        return
    print("open")
    end = End(trunk, nursery)
    nursery.start_soon(send_on_request, end)
    print("lost:", await end.outcome())


async def send_on_request(end):
    async for line in trio.lowlevel.FdStream(sys.stdin.fileno()):
        data = noise(int(line))
        end.send_bulk(1, data)
        for frame in FRAMES:
            end.trunk.send(frame)
        print("sent")
        await end.has(frames=len(FRAMES), blobs=1)
        assert (end.frames, end.blobs) == (FRAMES, [(1, data)])
        end.frames.clear()
        end.blobs.clear()
        print("intact after", end.trunk.statistics().connections, "connections")


async def main(role, url, key, lease, *ca):
    async with trio.open_nursery() as nursery:
        settings = Settings(liveness=float(lease))
        station = Station(WebSocketNetwork(), Key.load(key), settings, nursery, Blob)
        await {"listen": listen, "dial": dial}[role](station, Address.parse(url), nursery, *ca)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
