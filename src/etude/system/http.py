"""What Etude's servers and clients have in common."""

import ipaddress
import os
import resource
import socket
import sys
from contextlib import suppress

from etude.core.errors import InputError

LOOPBACK = "127.0.0.1"
BACKLOG = 4096


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def interface_of(host: str) -> str | None:
    """The name of the network interface that has this address: loopback is `lo0` on macOS."""
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address == host for own in addresses):
            return str(name)
    return None


def secret(variable: str | None, key: str) -> str:
    """The value of the environment variable that the recipe's `key` names, if it names one."""
    value = os.environ.get(variable or "", "").strip()
    if variable and not value:
        raise InputError(f"The environment variable {variable} ({key}) is not set.")
    return value


def listen(host: str = LOOPBACK, port: int = 0) -> socket.socket:
    """Clients may connect at once, and wait until a server takes the socket up."""
    allow_many_descriptors()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}.") from error
    # Its connections inherit this. Without it, a body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def allow_many_descriptors() -> None:
    """Each connection or sandbox takes one, and the usual limit is 1,024, or 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, but refuses more than its OPEN_MAX.
    most = 10_240 if sys.platform == "darwin" else 65_536
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, most)), hard))
