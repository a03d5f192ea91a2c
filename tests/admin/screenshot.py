"""Makes the picture in the manual: ``python tests/admin/screenshot.py docs/images/admin.png``."""

import contextlib
import os
import sys
import time

import trio
from browsing import open_browser

from monarch_trio import Actor, ActorError, HostMesh, Restart, current_rank, endpoint
from monarch_trio.admin import serve_admin
from monarch_trio.blocking import Portal


class Loader(Actor):
    @endpoint
    async def next_batch(self, step: int) -> int:
        if step == 20:
            time.sleep(3600)  # noqa: ASYNC251
        return step

    @endpoint
    async def crash(self) -> None:
        os.abort()


class Trainer(Actor):
    @endpoint
    async def step(self, number: int, loaders: Loader) -> None:
        await trio.sleep(0.02)
        if current_rank().rank == 5:
            await loaders.slice(hosts=0, cpus=1).next_batch.call_one(number)
        elif number == 20 and current_rank()["hosts"] < 2:
            await trio.sleep_forever()

    @endpoint
    async def save(self, path: str) -> None:
        raise OSError(28, "No space left on device", path)


async def train(trainers: Trainer, loaders: Loader) -> None:
    loaders.slice(hosts=2, cpus=0).crash.broadcast()
    for number in range(21):
        await trainers.step.call(number, loaders)
        if number == 10:
            with contextlib.suppress(ActorError):
                await trainers.save.call("step-10")


with Portal() as portal, open_browser() as browser:
    hosts = portal.enter(HostMesh.local(hosts=3, stream_logs=False))
    url = portal.enter(serve_admin(hosts, telemetry_url="http://127.0.0.1:3000"))
    gpus = portal.enter(hosts.spawn_procs({"gpus": 8}, name="gpu procs"))
    cpus = portal.enter(hosts.spawn_procs({"cpus": 2}, name="cpu procs"))
    trainers = portal.enter(gpus.spawn("trainers", Trainer))
    loaders = portal.enter(cpus.spawn("loaders", Loader).supervised(Restart(3, within=60)))
    nursery = portal.enter(portal.run(trio.open_nursery))
    portal.run(nursery.start_soon, train, trainers, loaders)

    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.goto(url)
    page.get_by_label("loaders[hosts=0/3, cpus=1/2]: stuck").wait_for()
    page.get_by_label("trainers[hosts=0/3, gpus=5/8]").click()
    page.get_by_text("Show stacks").click()
    page.locator("#stacks pre").first.wait_for()
    page.wait_for_timeout(3000)
    page.screenshot(path=sys.argv[1])
    print(page.request.get(f"{url}/stacks.txt").text())
    portal.run(nursery.cancel_scope.cancel)
    gpus.kill()
    cpus.kill()
