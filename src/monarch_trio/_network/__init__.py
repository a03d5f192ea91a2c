"""Trunks between daemons: authenticated, ordered, reliable and resumable.

A `station.Station` makes each `trunk.Trunk` over a `seam.Network`, which is either
`websockets.WebSocketNetwork` or a machine of `memory.MemoryInternet`. Nothing is imported here,
so that a process that only handles keys and addresses does not load the rest.
"""
