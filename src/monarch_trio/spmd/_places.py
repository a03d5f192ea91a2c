"""Where the ranks are, and what torchrun would tell each of them. Pure."""

from collections import defaultdict
from collections.abc import Sequence

import attrs


@attrs.frozen
class Place:
    """The host of one rank."""

    host_id: str
    address: str


def rank_variables(places: Sequence[Place], rank: int) -> dict[str, str]:
    """The variables that number a rank within the world and within its host."""
    ranks_by_host: defaultdict[Place, list[int]] = defaultdict(list)
    for other, place in enumerate(places):
        ranks_by_host[place].append(other)
    neighbours = ranks_by_host[places[rank]]
    numbers = {
        "RANK": rank,
        "WORLD_SIZE": len(places),
        "LOCAL_RANK": neighbours.index(rank),
        "LOCAL_WORLD_SIZE": len(neighbours),
        "GROUP_RANK": list(ranks_by_host).index(places[rank]),
        "GROUP_WORLD_SIZE": len(ranks_by_host),
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": len(places),
    }
    return {name: str(number) for name, number in numbers.items()}


def peer_address(places: Sequence[Place], rank: int) -> str:
    """The address of another host, or of this rank's own if there is no other."""
    own = places[rank]
    return next((place for place in places if place != own), own).address
