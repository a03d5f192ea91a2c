"""Procs on daemons that are running already."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from .._errors import MeshFailure, logger
from .._mesh.host_mesh import HostMesh, read_certificates
from .._network.address import Address
from .._network.keys import PATH_VARIABLE, Key
from .._nurseries import open_hidden_nursery
from ._allocators import Allocator
from ._spec import AllocSpec


class RemoteAllocInitializer(Protocol):
    """Knows where daemons are, or starts them."""

    async def initialize_alloc(self, match_labels: dict[str, str]) -> list[str]:
        """Return the addresses of daemons, best first. Their labels are checked afterwards."""


class StaticRemoteAllocInitializer:
    """Gives the same addresses each time."""

    def __init__(self, *addresses: str) -> None:
        self._addresses = _urls(addresses)

    async def initialize_alloc(self, match_labels: dict[str, str]) -> list[str]:
        return list(self._addresses)


def _urls(addresses: Sequence[str]) -> list[str]:
    if not isinstance(addresses, list | tuple) or not all(isinstance(a, str) for a in addresses):
        raise TypeError(f"expected the addresses of daemons, each a str, got {addresses!r}")
    return list(dict.fromkeys(str(Address.parse(address)) for address in addresses))


class RemoteAllocator(Allocator):
    """Procs on the first daemons that answer and have the labels.

    The last dimension of a spec lies within a host, and the others count the hosts.

    Args:
        name: That of the proc meshes, in errors and before their output.
        initializer: It is asked for addresses at each allocation.
        key: The daemons' key file. The default is the one that ``MONARCH_TRIO_KEY_FILE`` names.
        ca: The certificate file of a proxy that ends TLS.
    """

    def __init__(
        self,
        name: str,
        initializer: RemoteAllocInitializer,
        *,
        key: str | os.PathLike[str] | None = None,
        ca: str | os.PathLike[str] | None = None,
    ) -> None:
        if not hasattr(initializer, "initialize_alloc"):
            raise TypeError(
                f"{initializer!r} has no initialize_alloc(); for fixed addresses, use "
                "StaticRemoteAllocInitializer"
            )
        if not (key := key or os.environ.get(PATH_VARIABLE)):
            raise ValueError(f"give the daemons' key file as key=..., or in ${PATH_VARIABLE}")
        if ca is not None:
            read_certificates(ca)
        self._name = name
        self._initializer = initializer
        self._attach: Callable[..., AbstractAsyncContextManager[HostMesh]] = functools.partial(
            HostMesh.attach, key=Key.load(key), ca=ca
        )

    async def _find_hosts(
        self, spec: AllocSpec, stream_logs: bool
    ) -> AbstractAsyncContextManager[HostMesh]:
        labels = spec.constraints.match_labels
        needed = spec.extent.nelements // (1, *spec.extent.sizes)[-1]
        urls = _urls(await self._initializer.initialize_alloc(dict(labels)))
        if not urls:
            raise ConnectionError(f"the initializer of {self._name!r} gave no address for {labels}")
        objections = await self._survey(urls, labels)
        fit = [url for url in urls if url not in objections]
        if len(fit) < needed:
            raise ConnectionError(
                f"{self._name!r} needs {needed} host{'s' * (needed > 1)} for {spec.extent}, and "
                f"has {len(fit)}"
                + "".join(f"\n    {objections[url]}" for url in urls if url in objections)
            )
        return self._attach(fit[:needed], stream_logs=stream_logs)

    async def _survey(self, urls: list[str], wanted: Mapping[str, str]) -> dict[str, str]:
        """Visit each daemon, and say what is wrong with those that will not do."""
        objections = {}

        async def visit(url: str) -> None:
            try:
                async with self._attach([url]) as host:
                    labels = host.labels
            except (ConnectionError, MeshFailure) as error:
                objections[url] = str(error)
                logger.warning("%r passes over a host: %s", self._name, error)
            else:
                if not wanted.items() <= labels.items():
                    objections[url] = f"{url} has the labels {labels}, not {wanted}"

        async with open_hidden_nursery() as nursery:
            for url in urls:
                nursery.start_soon(visit, url)
        return objections
