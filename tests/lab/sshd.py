"""A real sshd on each node, with throwaway keys. Neither end sees the real home folder."""

import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.lab.access import LOGIN, Access
from tests.lab.machine import run

_SERVER = """\
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/user_key.pub
Banner {folder}/banner
PasswordAuthentication yes
UsePAM no
UseDNS no
StrictModes no
PidFile none
"""
_SLOW_LOOK_UP = """\
AuthorizedKeysFile none
AuthorizedKeysCommand /bin/sh -c "sleep 2; cat {folder}/user_key.pub"
AuthorizedKeysCommandUser root
"""
_CLIENT = """\
Host *
  IdentityFile {folder}/user_key
  IdentitiesOnly yes
  IdentityAgent none
  UserKnownHostsFile {folder}/known_hosts
  GlobalKnownHostsFile /dev/null
  KexAlgorithms curve25519-sha256
"""
# Every host has mounts of its own, so these change nothing outside it.
_START = """\
mount -n -t tmpfs tmpfs /run
mkdir /run/sshd
mount -n --bind "$0/passwd" /etc/passwd
exec "$1" -D -e -f "$0/$2"
"""
_NOISY_RC = """\
echo 'Welcome. {"id": 1, "result": null}'
echo 'module: command not found' >&2
printf 'Loading \\377 with no line break'
"""


@contextmanager
def serving_ssh(lab, config="", unknown_keys=(), slow_host=None):
    """`config` goes first in the user's ssh config. The user has never seen the keys of `unknown_keys`.

    `slow_host` takes two seconds to look up a key, as a jump host does that asks a directory.
    """
    folder = Path(tempfile.mkdtemp(prefix="ssh-", dir=lab.folder))
    for key in ("host_key", "user_key"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    known = ",".join(node for node in lab.nodes if node not in unknown_keys)
    (folder / "bin").mkdir()
    files = {
        "sshd_config": _SERVER.format(folder=folder),
        "slow_sshd_config": (_SLOW_LOOK_UP + _SERVER).format(folder=folder),
        "ssh_config": f"{config}\n{_CLIENT.format(folder=folder)}",
        "known_hosts": f"{known} {(folder / 'host_key.pub').read_text()}",
        "banner": "Authorised use only.\n",
        ".bashrc": _NOISY_RC,
        "passwd": f"root:*:0:0::{folder}:/bin/bash\nsshd:*:101:65534::/run/sshd:/usr/sbin/nologin\n",
        "bin/ssh": f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n',
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "bin/ssh").chmod(0o755)
    with ExitStack() as daemons:
        for node in lab.nodes:
            daemons.callback(lab.end_processes, node)
            settings = "slow_sshd_config" if node == slow_host else "sshd_config"
            daemons.enter_context(lab.daemon(node, "sh", "-ec", _START, folder, shutil.which("sshd"), settings))
        for node in lab.nodes:
            lab.wait_for_port(node, 22)
        path = f"{folder / 'bin'}:{os.environ['PATH']}"
        yield Access(lab.enter(LOGIN), [f"--fabric-hosts={','.join(lab.nodes)}"], {"PATH": path})
