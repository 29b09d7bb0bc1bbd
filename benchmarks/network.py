"""Several machines on this one, joined by a link that has delay and can be cut.

Each node has namespaces of its own, and so its own address, host name and disk. Its only network
device is a tunnel to a thread here, which passes packets on late, since not every kernel has netem.
No packet can reach this machine's own network. It needs Linux, iproute2, and root or user
namespaces.
"""

import fcntl
import heapq
import itertools
import os
import select
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

DEVICE = "link0"
SUBNET = "192.0.2"  # reserved for examples, so no real machine has these addresses
MTU = 60_000  # large packets keep the forwarding cheap
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000
_NAMESPACES = "--net", "--mount", "--uts"
_PROGRAMS = "unshare", "nsenter", "mount", "ip"


class Unavailable(Exception):
    """This machine doesn't let us make a node."""


class Network:
    def __init__(
        self, folder: Path, names: Sequence[str], delay: float, bytes_per_second: float = 0.0
    ) -> None:
        """`delay` is one way, in seconds. Each node finds its folder / NAME at `self.disk`."""
        self.folder, self.disk = folder, folder / "disk"
        self.delay, self.bytes_per_second = delay, bytes_per_second
        self.addresses = {name: f"{SUBNET}.{number}" for number, name in enumerate(names, 1)}
        self._cuts: set[frozenset[str]] = set()
        self._keepers: dict[str, int] = {}  # the process that keeps each node's namespaces
        self._tunnels: dict[int, str] = {}
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_path())]:
            raise Unavailable(f"it needs {', '.join(missing)}, from util-linux and iproute2")
        self.disk.mkdir(parents=True, exist_ok=True)
        hosts = {"localhost": "127.0.0.1", **self.addresses}
        (self.folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in hosts.items()))
        with ExitStack() as stack:
            for name in self.addresses:
                self._add_node(name, stack)
            thread = threading.Thread(target=self._forward, name="link", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._closed.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def on(self, name: str) -> list[str]:
        """Put it before a command, which then runs on that node, in the present folder."""
        user = ["--user", "--preserve-credentials"] if os.getuid() else []
        enter = ["nsenter", f"--target={self._keepers[name]}", *_NAMESPACES, *user]
        return [*enter, "env", f"--chdir={os.getcwd()}"]

    def rank_variables(self, name: str, names: Sequence[str], port: int = 29500) -> dict[str, str]:
        """What a launcher sets on that node, for a job with one rank on each of `names`."""
        rank = {"RANK": names.index(name), "WORLD_SIZE": len(names)}
        rank |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "MASTER_PORT": port}
        where = {"MASTER_ADDR": self.addresses[names[0]], "GLOO_SOCKET_IFNAME": DEVICE}
        return {key: str(value) for key, value in rank.items()} | where

    def cut(self, one: str, other: str) -> None:
        """Their packets vanish, so neither is told."""
        self._cuts.add(frozenset((one, other)))

    def reconnect(self) -> None:
        self._cuts.clear()

    def _add_node(self, name: str, stack: ExitStack) -> None:
        (self.folder / name).mkdir(exist_ok=True)
        ours, theirs = socket.socketpair()
        user = ["--map-root-user"] if os.getuid() else []
        command = ["unshare", *_NAMESPACES, *user, sys.executable, "-I", __file__]
        command += [name, self.addresses[name], str(self.folder)]
        with theirs:
            keeper = subprocess.Popen(command, stdin=theirs, stderr=subprocess.PIPE, text=True)
        stack.enter_context(keeper)
        stack.enter_context(ours).settimeout(60)
        if not (tunnels := socket.recv_fds(ours, 1, 1)[1]):
            raise Unavailable(keeper.communicate()[1].strip().rpartition("\n")[2])
        stack.callback(os.close, tunnels[0])
        self._keepers[name], self._tunnels[tunnels[0]] = keeper.pid, name

    def _forward(self) -> None:
        routes = {socket.inet_aton(self.addresses[n]): t for t, n in self._tunnels.items()}
        flying: list[tuple[float, int, int, bytes]] = []
        sent_by, order = defaultdict(float), itertools.count()
        while not self._closed.is_set():
            wait = max(0.0, flying[0][0] - time.monotonic()) if flying else 0.1
            for source in select.select(list(self._tunnels), [], [], wait)[0]:
                packet = os.read(source, MTU)
                target = routes.get(packet[16:20]) if packet[0] >> 4 == 4 else None
                if not target or {self._tunnels[source], self._tunnels[target]} in self._cuts:
                    continue
                sending = len(packet) / self.bytes_per_second if self.bytes_per_second else 0.0
                sent_by[source] = max(sent_by[source], time.monotonic()) + sending
                heapq.heappush(flying, (sent_by[source] + self.delay, next(order), target, packet))
            while flying and flying[0][0] <= time.monotonic():
                with suppress(OSError):  # a lost packet is sent again
                    os.write(*heapq.heappop(flying)[2:])


def _path() -> str:
    return f"{os.environ['PATH']}:/usr/sbin:/sbin"


def _keep_node(name: str, address: str, folder: str) -> None:
    """Runs in the new namespaces, which last until the maker's socket closes."""
    tunnel = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), _IFF_TUN | _IFF_NO_PI))
    socket.sethostname(name)
    os.environ["PATH"] = _path()
    for command in (
        ["ip", "link", "set", "lo", "up"],
        ["ip", "address", "add", f"{address}/24", "dev", DEVICE],
        ["ip", "link", "set", DEVICE, "mtu", str(MTU), "txqueuelen", "10000", "up"],
        ["mount", "--bind", f"{folder}/hosts", "/etc/hosts"],
        ["mount", "--bind", f"{folder}/{name}", f"{folder}/disk"],
    ):
        subprocess.run(command, check=True)
    maker = socket.socket(fileno=0)
    socket.send_fds(maker, [b"."], [tunnel])
    maker.recv(1)


if __name__ == "__main__":
    _keep_node(*sys.argv[1:])
