"""What can go wrong between daemons."""


class DialError(Exception):
    """No trunk could be opened. The text names the address and the cause."""


class Refused(Exception):
    """Raised by ``admit`` to turn a dialler away. The dialler is shown the text."""


class TrunkLost(Exception):
    """The peer is gone, and what was on its way may not have arrived. The text says why."""


class Broken(Exception):
    """One connection failed, or could not be made. The next one may fare better."""


class NobodyListens(Broken):
    """The machine is there, but nothing listens on the port."""

    def __init__(self) -> None:
        super().__init__("the connection was refused; is a host daemon listening there?")


class WrongPeer(Broken):
    """What answers at the address will not talk to us, however often we try."""


class ProtocolError(Exception):
    """A peer that holds the key sent something that no correct peer sends."""
