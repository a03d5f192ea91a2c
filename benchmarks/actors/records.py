"""An actor that reads every field of a list of records."""

from dataclasses import dataclass
from typing import TypedDict

from . import Actor, endpoint


@dataclass
class Record:
    id: int
    name: str
    score: float


class RecordDict(TypedDict):
    id: int
    name: str
    score: float


def digest_objects(records: list[Record]) -> float:
    return sum(record.id + len(record.name) + record.score for record in records)


def digest_dicts(records: list[RecordDict]) -> float:
    return sum(record["id"] + len(record["name"]) + record["score"] for record in records)


class Reader(Actor):
    @endpoint
    async def annotated_objects(self, records: list[Record]) -> float:
        return digest_objects(records)

    @endpoint
    async def bare_objects(self, records):
        return digest_objects(records)

    @endpoint
    async def annotated_dicts(self, records: list[RecordDict]) -> float:
        return digest_dicts(records)

    @endpoint
    async def bare_dicts(self, records):
        return digest_dicts(records)
