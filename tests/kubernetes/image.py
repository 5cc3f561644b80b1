"""An image for the test's pods. It is nearly empty: the runtime mounts this machine's Python into every container."""

import hashlib
import io
import json
import platform
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.running import ROOT

NAME = "localhost/fabric:test"


def host_folders():
    """The folders that hold Python, its packages and this checkout."""
    folders = {Path("/usr"), Path(sys.base_prefix), Path(sys.prefix), Path(pytest.__file__).resolve().parents[1], ROOT}
    return sorted(folder for folder in folders if not folders.intersection(folder.parents))


def archive(busybox):
    """Returns the image as `docker save` writes one. Its default command idles, so it is also the pause image."""
    links = {name: f"usr/{name}" for name in ("bin", "sbin", "lib", "lib64")}
    layer = _tar(
        {"busybox": busybox.read_bytes(), "etc/passwd": b"root:x:0:0::/tmp:/bin/sh\n", "tmp/.keep": b""}, links
    )
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Cmd": ["/busybox", "sleep", "3600"], "Env": [f"PATH={Path(sys.executable).parent}:/usr/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    index = [{"Config": "config", "RepoTags": [NAME], "Layers": ["layer"]}]
    return _tar(
        {"layer": layer, "config": json.dumps(config).encode(), "manifest.json": json.dumps(index).encode()}, {}
    )


def _tar(files, links):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            tar.addfile(entry)
    return buffer.getvalue()
