"""How a signal, or a full disk, ends whatever the controller is waiting for."""


class Stopped(Exception):
    """The run was asked to stop."""


class StopRequest:
    """A flag that every wait polls. It takes no lock, because a signal handler sets it."""

    reason: str | None = None

    def raise_if_set(self) -> None:
        if self.reason:
            raise Stopped(self.reason)
