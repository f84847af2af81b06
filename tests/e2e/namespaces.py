"""Network namespaces, which stand in for machines. Making one needs root."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator

import pytest

CLONE_NEWNET = 0x40000000
OWN = "/proc/thread-self/ns/net"
libc = ctypes.CDLL(None, use_errno=True)


class Machine:
    """A namespace with only loopback. The test is skipped where none can be made."""

    def __init__(self) -> None:
        if shutil.which("ip") is None:
            pytest.skip("network namespaces need iproute2")
        with self._returning():
            if libc.unshare(CLONE_NEWNET) != 0:
                pytest.skip(f"network namespaces are not allowed here: {os.strerror(ctypes.get_errno())}")
            self.descriptor = os.open(OWN, os.O_RDONLY)
        self.ip("link set lo up")

    @staticmethod
    @contextlib.contextmanager
    def _returning() -> Iterator[None]:
        home = os.open(OWN, os.O_RDONLY)
        try:
            yield
        finally:
            libc.setns(home, CLONE_NEWNET)
            os.close(home)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """The sockets, threads and processes that are made meanwhile belong to it."""
        with self._returning():
            assert libc.setns(self.descriptor, CLONE_NEWNET) == 0
            yield

    def ip(self, *commands: str) -> None:
        with self.entered():
            subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def address(index: int) -> str:
    return f"10.99.0.{index + 1}"


def network(count: int) -> list[Machine]:
    """Machines whose veth pairs meet at a bridge in the first. There, `portN` leads to machine N."""
    first, *others = machines = [Machine() for _ in range(count)]
    first.ip("link add hub type bridge", f"address add {address(0)}/24 dev hub", "link set hub up")
    for index, machine in enumerate(others, 1):
        far = f"/proc/{os.getpid()}/fd/{machine.descriptor}"
        first.ip(f"link add port{index} type veth peer name wire netns {far}", f"link set port{index} master hub up")
        machine.ip(f"address add {address(index)}/24 dev wire", "link set wire up")
    return machines
