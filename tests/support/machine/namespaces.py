"""Runs a command in Linux namespaces of its own, which change nothing for the rest of the machine.

    namespaces.py forbid KINDS COMMAND...     the command cannot create namespaces of these kinds, such as `user,pid`
    namespaces.py offline IP COMMAND...       the command has loopback, and a network interface that leads nowhere

It imports only the standard library, so that it runs by its path.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
_SCRIPT = [sys.executable, "-I", "-S", __file__]


def forbidding(kinds="user,pid"):
    """Return the prefix of a command in which Chromium's sandbox cannot start. A setuid helper needs only `pid`."""
    return [*_SCRIPT, "forbid", kinds]


def offline(ip_program):
    """Return the prefix of a command whose packets cannot leave its own network namespace."""
    return [*_SCRIPT, "offline", str(ip_program)]


def available():
    return sys.platform == "linux" and subprocess.run([*forbidding(), "true"], capture_output=True).returncode == 0


def _unshare(flags, *, as_root=False):
    """Enter the namespaces. Root keeps every user id. Anyone else keeps their own, or becomes root with `as_root`."""
    pid, uid, gid = os.getpid(), os.geteuid(), os.getegid()
    wait, entered = os.pipe()
    if not (mapper := os.fork()):  # only a process outside the namespace may map more than one id
        os.close(entered)
        os.read(wait, 1)
        if uid:
            Path(f"/proc/{pid}/setgroups").write_text("deny")
        for name, own in (("uid_map", uid), ("gid_map", gid)):
            Path(f"/proc/{pid}/{name}").write_text(f"{0 if as_root else own} {own} 1" if uid else "0 0 65536")
        os._exit(0)
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        sys.exit(f"unshare: {os.strerror(ctypes.get_errno())}")
    os.close(entered)
    if os.waitpid(mapper, 0)[1]:
        sys.exit("The user ids could not be mapped.")


def _forbid(kinds):
    _unshare(CLONE_NEWUSER)
    for kind in kinds.split(","):
        Path(f"/proc/sys/user/max_{kind}_namespaces").write_text("0")


def _go_offline(ip_program):
    uid, gid = os.geteuid(), os.getegid()
    _unshare(CLONE_NEWUSER | CLONE_NEWNET, as_root=True)
    commands = """
        link set lo up
        link add near type veth peer name far
        link set far up
        address add 192.0.2.2/24 dev near
        link set near up arp off
        route add default dev near
    """
    subprocess.run([ip_program, "-batch", "-"], input=commands.strip(), text=True, check=True)
    if uid:  # `ip` needed to be root, and the command must not believe that it is
        os.execvp("unshare", ["unshare", f"--map-user={uid}", f"--map-group={gid}", *sys.argv[3:]])


if __name__ == "__main__":
    {"forbid": _forbid, "offline": _go_offline}[sys.argv[1]](sys.argv[2])
    os.execvp(sys.argv[3], sys.argv[3:])
