"""Lists the files of an import, in folders and in tar and zip archives.

An archive is unpacked before any file is parsed, so one that is past a limit is refused quickly. Its files go to a
scratch folder under numbers, so their own names never reach the file system.
"""

import gzip
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath
from typing import IO

from pytest_fabric.errors import InputError

MAX_UNPACKED_BYTES = 2 * 2**30
MAX_ARCHIVE_ENTRIES = 100_000
"""This and MAX_UNPACKED_BYTES are for all the archives of an import together."""
MAX_NESTING = 3
"""An archive that is in no other is at depth 1."""

ARCHIVE_SUFFIX = re.compile(r"\.(?:tar(?:\.(?:gz|bz2|xz))?|tgz|tbz2?|txz|zip)$", re.IGNORECASE)
GZIP_MAGIC = b"\x1f\x8b"

_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_CHUNK_BYTES = 2**20
# zipfile raises RuntimeError for a password or an unknown compression. tarfile raises KeyError for a dangling link.
_DAMAGE = (
    OSError, EOFError, ValueError, KeyError, RuntimeError,
    tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError,
)  # fmt: skip


@dataclass(frozen=True, order=True)
class InputFile:
    path: Path
    """Its name for the user. In an archive, this is the archive's path followed by the file's own."""
    location: Path
    """Where its bytes are."""


class FileFinder:
    """Finds the files under the paths that the user gave. It raises InputError for what it cannot list."""

    def __init__(self, scratch: Path) -> None:
        """The files of archives are unpacked into the folder `scratch`."""
        self._copies = (scratch / str(number) for number in count())
        self._bytes = self._entries = 0

    def files_at(self, path: Path) -> list[InputFile]:
        """Returns the file itself, or every file in the folder or archive apart from hidden ones."""
        files = sorted(file for each in _walk(path) for file in self._expand(InputFile(each, each), depth=1))
        if not files:
            raise InputError(f"{path} holds no file.")
        return files

    def _expand(self, file: InputFile, depth: int) -> list[InputFile]:
        # The reader reports a file that is missing or closed to the user. Opening a pipe would wait for ever.
        if not (os.path.isfile(file.location) and os.access(file.location, os.R_OK)):  # noqa: PTH113 - never raises
            return [file]
        try:
            with file.location.open("rb") as stream:
                magic = stream.read(4)
            is_tar = _is_tar(file.location)
            if not (is_tar or magic in _ZIP_MAGIC):
                if depth > 1 and magic.startswith(GZIP_MAGIC):
                    self._count_gzipped_bytes(file)
                return [file]
            if depth > MAX_NESTING:
                raise _past_limit(file, f"archives are nested more than {MAX_NESTING} deep")
            members = list(self._unpack_tar(file) if is_tar else self._unpack_zip(file))
        except _DAMAGE as error:
            reason = "it needs a password" if "encrypted" in str(error) else getattr(error, "strerror", None) or error
            raise InputError(f"{file.path}: it cannot be unpacked: {reason}. Nothing was imported.") from None
        if not members:
            raise InputError(f"{file.path} holds no file.")
        return [inner for member in members for inner in self._expand(member, depth + 1)]

    def _unpack_tar(self, file: InputFile) -> Iterator[InputFile]:
        with tarfile.open(file.location) as archive:
            for entry in archive:
                self._count(file, entries=1, size=entry.size)
                if not entry.isdir() and (path := _visible_path(file, entry.name)):
                    if (stream := archive.extractfile(entry)) is None:
                        raise ValueError(f"{entry.name} is not a plain file")
                    # A link has a size of zero, and is copied as the file that it points to.
                    yield self._copy(file, path, stream, is_counted=entry.isfile())
            self._require_end_of_tar(file, archive)

    def _require_end_of_tar(self, file: InputFile, archive: tarfile.TarFile) -> None:
        """tarfile stops silently at a damaged or missing header, which would lose the files after it."""
        assert archive.fileobj
        archive.fileobj.seek(archive.offset)
        padding = 0
        # Reading to the end also makes gzip verify its checksum.
        while chunk := archive.fileobj.read(_CHUNK_BYTES):
            self._count(file, size=len(chunk))
            if chunk.strip(b"\0"):
                raise ValueError("a header is damaged, or something follows the archive's end")
            padding += len(chunk)
        if padding < tarfile.BLOCKSIZE:
            raise ValueError("it is cut off")

    def _unpack_zip(self, file: InputFile) -> Iterator[InputFile]:
        with zipfile.ZipFile(file.location) as archive:
            entries = archive.infolist()
            self._count(file, entries=len(entries), size=sum(entry.file_size for entry in entries))
            for entry in entries:
                name = entry.filename.replace("\\", "/")  # PowerShell writes backslashes.
                if not name.endswith("/") and (path := _visible_path(file, name)):
                    yield self._copy(file, path, archive.open(entry), is_counted=True)

    def _copy(self, archive: InputFile, path: Path, stream: IO[bytes], *, is_counted: bool) -> InputFile:
        location = next(self._copies)
        with closing(stream), location.open("wb") as copy:
            while chunk := stream.read(_CHUNK_BYTES):
                self._count(archive, size=0 if is_counted else len(chunk))
                copy.write(chunk)
        return InputFile(path, location)

    def _count_gzipped_bytes(self, file: InputFile) -> None:
        with gzip.open(file.location) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                self._count(file, size=len(chunk))

    def _count(self, file: InputFile, *, entries: int = 0, size: int = 0) -> None:
        self._entries, self._bytes = self._entries + entries, self._bytes + size
        if self._entries > MAX_ARCHIVE_ENTRIES:
            raise _past_limit(file, f"the archives hold more than {MAX_ARCHIVE_ENTRIES:,} files and folders")
        if self._bytes > MAX_UNPACKED_BYTES:
            raise _past_limit(file, f"the archives unpack to more than {MAX_UNPACKED_BYTES / 2**30:g} GiB")


def _past_limit(file: InputFile, what: str) -> InputError:
    return InputError(f"{file.path}: {what}. Unpack them, and import the folder. Nothing was imported.")


def _is_tar(location: Path) -> bool:
    try:
        with tarfile.open(location) as archive:
            # tarfile takes any file that starts with zeros for an empty archive, and a rotated log can start so.
            return archive.next() is not None
    except _DAMAGE:
        return False


def _visible_path(archive: InputFile, name: str) -> Path | None:
    """Returns the path to show for a file in an archive, or None if it is hidden."""
    parts = [part for part in PurePosixPath(name).parts if part.strip("/") and part != ".."]
    return None if any(part.startswith(".") for part in parts) else archive.path.joinpath(*parts)


def _walk(path: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}.")

    if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises for a path that cannot be read
        return [path]
    files = []
    for parent, folders, names in os.walk(path, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        # A link to a folder is not followed. It is listed with the files, so that it is refused and not skipped.
        links = [name for name in folders if Path(parent, name).is_symlink()]
        files += [Path(parent, name) for name in names + links if not name.startswith(".")]
    return files
