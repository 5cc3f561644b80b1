"""Reads an SSH allowed-signers file, which says whose key is whose. Its names are called principals."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_fabric.errors import InputError, suggest
from pytest_fabric.evidence import signing

_LINE = re.compile(r'("[^"]+"|[^\s"]+)\s+(.*\s)?(ssh|ecdsa|sk)-\S+\s+AAAA\S+(\s.*)?')


@dataclass(frozen=True)
class Signers:
    path: Path
    patterns: list[str]
    """Principals, which may have the wildcards `*` and `?`."""
    required: Sequence[str] = ()

    def principals_of(self, manifest: bytes, signature: Path) -> list[str]:
        """Returns the principals that ssh-keygen confirms for a signature, within the file's namespaces and dates."""
        candidates = dict.fromkeys([*signing.principals_of(signature, self.path), *self.patterns, *self.required])
        return [name for name in candidates if signing.is_signed_by(name, manifest, signature, self.path)]


def missing_from(principals: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Returns the patterns that none of the principals matches."""
    return [pattern for pattern in patterns if not any(_matches(pattern, name) for name in principals)]


def read_signers(path: Path, required: Sequence[str] = ()) -> Signers:
    try:
        if not path.is_file():
            raise InputError(f"--signers: {path} is not a file.")
        lines = path.read_text(encoding="utf-8", errors="replace").split("\n")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    patterns: list[str] = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        if "\0" in line or not (match := _LINE.fullmatch(line)):
            raise InputError(f"{path}:{number}: expected a name and a public key, like `provider ssh-ed25519 AAAA...`.")
        patterns += [name for name in match[1].strip('"').split(",") if name and not name.startswith("!")]
    if not patterns:
        raise InputError(f"{path} names no signer. Write a line for each, like `provider ssh-ed25519 AAAA...`.")
    for name in required:
        if not any(_matches(pattern, name) or _matches(name, pattern) for pattern in patterns):
            raise InputError(f"--require: {path} does not list `{name}`. {suggest(name, patterns)}")
    return Signers(path, list(dict.fromkeys(patterns)), required)


def _matches(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), name))
