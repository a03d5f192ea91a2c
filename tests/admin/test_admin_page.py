"""The page, in Chromium."""

import pytest
from admin_stage import PATIENCE, SETTINGS, Player
from browsing import CHROMIUM, open_browser
from playwright.sync_api import expect

from monarch_trio import ActorError, HostMesh, Restart
from monarch_trio.admin import serve_admin
from monarch_trio.blocking import Portal

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium")

MARKUP = '<img src=x onerror="document.title=1">&amp;'
TELEMETRY = 'http://127.0.0.1:9/"><b>'


@pytest.fixture
def page():
    expect.set_options(timeout=1000 * PATIENCE)
    with open_browser() as browser:
        page = browser.new_page()
        page.set_default_timeout(1000 * PATIENCE)
        yield page


def colour_of(cell):
    return cell.evaluate("cell => getComputedStyle(cell).background")


def test_the_page_follows_a_mesh_through_its_troubles(page):
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    with Portal() as portal:
        hosts = portal.enter(HostMesh.local(settings=SETTINGS))
        url = portal.enter(serve_admin(hosts, telemetry_url=TELEMETRY))
        procs = portal.enter(hosts.spawn_procs({"rows": 2, "gpus": 3}, preload=[]))
        players = portal.enter(procs.spawn(MARKUP, Player).supervised(Restart(1, within=600)))
        with pytest.raises(ActorError):
            portal.run(players.slice(rows=0, gpus=0).fail.call_one, MARKUP)
        players.slice(rows=0, gpus=0).wait_here.broadcast()
        players.slice(rows=0, gpus=1).fail.broadcast(MARKUP)
        page.goto(url)

        def cell(row, gpu):
            return page.get_by_label(f"{MARKUP}[rows={row}/2, gpus={gpu}/3]")

        # The grid
        expect(page.locator("#summary")).to_contain_text("1 host · 6 procs · 6 actors")
        corner, right, below = (cell(*at).bounding_box() for at in ((0, 0), (0, 2), (1, 0)))
        assert (right["y"], below["x"]) == (corner["y"], corner["x"])
        assert right["x"] > corner["x"]
        assert below["y"] > corner["y"]
        players.slice(rows=1, gpus=2).hold_the_gil.broadcast()
        states = {(0, 0): "busy", (1, 0): "idle", (1, 2): "stuck"}
        colours = set()
        for at, state in states.items():
            colours.add(colour_of(cell(*at).and_(page.locator(f"[data-state={state}]"))))
        assert len(colours) == 3
        expect(cell(0, 1)).to_have_class("cell restarted")

        # Details
        cell(0, 0).click()
        expect(page.locator("#details")).to_contain_text("wait_here() for")
        expect(page.locator("#details pre")).to_contain_text(f"ValueError: {MARKUP}")
        cell(1, 2).click()
        page.get_by_text("Show stacks").click()
        expect(page.locator("#stacks")).to_contain_text("libc.pthread_mutex_lock(mutex)")
        page.get_by_text("Why is it hanging?").click()
        expect(page.locator("dialog")).to_contain_text("procs[rows=1/2, gpus=2/3] (stuck)")
        page.get_by_role("button", name="Close").click()

        # A refresh leaves open what the user has opened.
        page.locator("#failures summary").click()
        players.slice(rows=1, gpus=0).wait_here.broadcast()
        expect(cell(1, 0)).to_have_attribute("data-state", "busy")
        expect(page.locator("#failures pre")).to_be_visible()
        expect(page.locator("#failures pre")).to_contain_text(MARKUP)

        expect(page.get_by_text("Telemetry")).to_have_attribute("href", TELEMETRY)
        assert page.locator("img").count() == 0
        assert all(each.startswith(url) for each in requests)
        assert errors == []

        portal.leave(url)
        expect(page.get_by_role("alert")).to_contain_text("The controller does not answer")
        procs.kill()
