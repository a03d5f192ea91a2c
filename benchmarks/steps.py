"""Steps for a meter to time. They do not care how the mesh is reached, so suites share them."""

from .sides import Side
from .workload import Step, verify


def call_one(side: Side, adder) -> Step:
    async def step(number):
        verify(await side.reply(adder.successor.call_one(number)), number + 1)

    return step


def call(side: Side, adders) -> Step:
    count = len(adders)

    async def step(number):
        results = await side.reply(adders.successor.call(number))
        verify(list(results.values()), [number + 1] * count)

    return step


def calls_in_flight(side: Side, adder, count: int) -> Step:
    async def step(number):
        results = await side.call_all_at_once(adder.successor, range(number, number + count))
        verify(results, list(range(number + 1, number + count + 1)))

    return step


def casts(side: Side, adder, count: int) -> Step:
    """The step ends when the actor has handled every cast, not when the last is sent."""

    async def step(number):
        numbers = range(number, number + count)
        await side.cast_each(adder.add, numbers)
        verify(await side.reply(adder.take_total.call_one()), sum(numbers))

    return step


def send_records(side: Side, endpoint, records: list, digest: float) -> Step:
    async def step(_):
        verify(await side.reply(endpoint.call_one(records)), digest)

    return step


def send_tensor(side: Side, summer, payload) -> Step:
    async def step(number):
        total = await side.reply(summer.sum.call_one(payload.marked(number)))
        verify(total, payload.expected_sum(number))

    return step


def send_tensor_to_all(side: Side, summers, payload) -> Step:
    count = len(summers)

    async def step(number):
        totals = await side.reply(summers.sum.call(payload.marked(number)))
        verify(list(totals.values()), [payload.expected_sum(number)] * count)

    return step


def fetch_tensor(side: Side, summer, payload) -> Step:
    """The actor must have prepared a payload of the same size."""

    async def step(number):
        tensor = await side.reply(summer.fetch.call_one(number))
        verify(tensor.sum().item(), payload.expected_sum(number))

    return step
