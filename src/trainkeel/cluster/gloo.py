"""Getting ready for gloo, which carries both frameworks' collectives on CPUs.

gloo listens on the address of the machine's name, which is often a loopback or a container's
address. Left to find that out itself, it fails with no advice, or waits.
"""

import fcntl
import os
import platform
import socket
import struct
import sys
from contextlib import nullcontext, suppress

from trainkeel.base import wire
from trainkeel.base.errors import UsageError
from trainkeel.cluster.peers import Peers

SECONDS_TO_CONNECT = 20.0
SIOCGIFADDR = 0x8915


def interface() -> str | None:
    """Returns the first one that is named: torch takes a list, and JAX only one."""
    return os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0] or None


def schedule_as_batch() -> None:
    """Keeps this thread, and those that it starts, from taking a core away when they wake.

    gloo's network thread spins while a sender holds a connection's lock. If it has just taken that
    sender's core, both lose a whole time slice.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def check_addresses(peers: Peers) -> None:
    """Each rank connects to the next, so every machine is tried from another. Raises on all."""
    problem, listener = None, None
    try:
        listener = _listen_as_gloo()
    except OSError:
        problem = f"rank {peers.rank}'s machine, {platform.node()}, has no interface {interface()}"
    with listener or nullcontext():
        address = list(listener.getsockname()[:2]) if listener else None
        peers.store.set(f"gloo/{peers.rank}", wire.encode([platform.node(), address]))
        peers.barrier("giving gloo's address")
        problem = problem or _try_next(peers)
        problem = peers.fold("trying gloo's address", problem, lambda a, b: a or b)
    if problem:
        raise UsageError(
            f"The ranks can't connect: {problem}. On each machine, set GLOO_SOCKET_IFNAME to the "
            "network interface that the others can reach, such as eth0."
        )


def _try_next(peers: Peers) -> str | None:
    other = (peers.rank + 1) % peers.size
    machine, address = wire.decode(peers.store.get(f"gloo/{other}"))
    try:
        if address:
            socket.create_connection(tuple(address), SECONDS_TO_CONNECT).close()
    except OSError as error:
        return (
            f"rank {other} would listen on {address[0]} of {machine}, which rank {peers.rank} "
            f"can't reach ({error.strerror or error})"
        )
    return None


def _listen_as_gloo() -> socket.socket | None:
    """Returns None if the address is unknown, and raises OSError if the interface is missing."""
    if name := interface():
        socket.if_nametoindex(name)
        if sys.platform == "linux":
            with suppress(OSError), socket.socket() as probe:  # it may have only IPv6
                answer = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", name.encode()))
                return socket.create_server((socket.inet_ntoa(answer[20:24]), 0))
        return None
    with suppress(OSError):
        for family, *_, address in socket.getaddrinfo(socket.gethostname(), 0):
            with suppress(OSError):
                return socket.create_server(address, family=family)
    return socket.create_server(("127.0.0.1", 0))
