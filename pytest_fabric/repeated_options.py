"""argparse actions for options that are given more than once, where argparse would silently keep the last value."""

from argparse import Action, ArgumentError, ArgumentParser, Namespace
from typing import Any

_GIVEN = "_options_given"
"""The namespace's attribute for the options seen so far. A stored value does not show that: it may be the default."""


class OneValue(Action):
    """Stores a value. The option may be repeated with the same value, and any other is a usage error."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: Any, option: str | None = None) -> None:
        given = getattr(namespace, _GIVEN, ())
        if self.dest in given and (earlier := getattr(namespace, self.dest)) != values:
            raise ArgumentError(self, f"given more than once, as {earlier!r} and {values!r}. Keep one.")
        # The tuple is replaced, not changed, because pytest parses several times into shallow copies of a namespace.
        setattr(namespace, _GIVEN, (*given, self.dest))
        setattr(namespace, self.dest, values)


class CommaList(Action):
    """Stores a list of names. A repeated option adds to it, so `--a=x,y --a=z` gives x, y and z.

    A list whose items may contain commas, such as `gpu[1,3]`, needs argparse's own `append`.
    """

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: Any, option: str | None = None) -> None:
        names = [name.strip() for name in values.split(",")]
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), *names])
