"""How a signal, or a full disk, ends whatever the controller is waiting for."""


class Stopped(Exception):
    """The run was asked to stop."""


class StopRequest:
    """Set from a signal handler, so it takes no lock; each wait looks at it."""

    reason: str | None = None

    def raise_if_set(self) -> None:
        if self.reason:
            raise Stopped(self.reason)
