"""Reads an SSH allowed-signers file, which says whose key is whose. Its names are called principals."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from pytest_fabric.errors import InputError, suggest
from pytest_fabric.evidence import signing
from pytest_fabric.text import decoded, listing

MAX_BYTES = 2**20

_LINE = re.compile(r'("[^"]+"|[^\s"]+)\s+(.*\s)?(ssh|ecdsa|sk)-\S+\s+AAAA\S+(\s.*)?')


@dataclass(frozen=True)
class Signers:
    path: Path
    text: str
    """The file's lines, as ssh-keygen needs them: with no byte order mark, and only plain spaces and newlines."""
    patterns: list[str]
    """Principals, which may have the wildcards `*` and `?`."""
    required: Sequence[str] = ()

    def principals_of(self, manifest: bytes, signature: Path) -> list[str]:
        """Returns the principals that ssh-keygen confirms for a signature, within the file's namespaces and dates."""
        with NamedTemporaryFile(buffering=0) as file:
            allowed = Path(file.name)
            allowed.write_bytes(self.text.encode())
            candidates = dict.fromkeys([*signing.principals_of(signature, allowed), *self.patterns, *self.required])
            return [name for name in candidates if signing.is_signed_by(name, manifest, signature, allowed)]

    def unmet_requirements(self, principals_by_key: Mapping[str, Sequence[str]]) -> Iterator[str]:
        """Yields why the required names have not all signed, each with a key of its own.

        One key can fit several names: if it is listed twice, under a wildcard, or with a certificate for both. So
        names are matched to keys by augmenting paths, which finds a key for each name whenever that is possible.
        """
        keys_of = {
            name: [key for key, principals in principals_by_key.items() if not missing_from(principals, [name])]
            for name in self.required
        }
        owners: dict[str, str] = {}

        def find_key(name: str, tried: list[str]) -> bool:
            for key in keys_of[name]:
                if key not in tried:
                    tried.append(key)
                    if key not in owners or find_key(owners[key], tried):
                        owners[key] = name
                        return True
            return False

        for name in keys_of:
            shared: list[str] = []
            if not keys_of[name]:
                yield f"there is no good signature by {name}"
            elif not find_key(name, shared):
                names = " and ".join([*(owners[key] for key in shared), name])
                yield f"{names} must each sign with a key of their own, but only {listing(shared)} signed for them"


def missing_from(principals: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Returns the patterns that none of the principals matches."""
    return [pattern for pattern in patterns if not any(_matches(pattern, name) for name in principals)]


def read_signers(path: Path, required: Sequence[str] = ()) -> Signers:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB for a signers file.")
    lines = [" ".join(line.split()) for line in re.split(r"\r*\n|\r", decoded(content))]
    patterns: list[str] = []
    for number, line in enumerate(lines, 1):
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
    return Signers(path, "\n".join([*lines, ""]), list(dict.fromkeys(patterns)), required)


def _matches(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), name))
