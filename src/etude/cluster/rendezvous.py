"""Making process groups, which listen only on the address that Ray uses."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from etude.system.http import interface_of, listen
from etude.system.scratch import Scratch

dist: Any = torch.distributed
"""Its stores and groups have no complete annotations."""
_stores: list[Any] = []
"""The stores that a group's first rank must keep while the group lasts."""


@dataclass(frozen=True)
class Rendezvous:
    """Where a process group's ranks meet: a file if they are on one node, or else an address."""

    size: int
    file: str | None = None
    host: str = ""
    port: int = 0

    @classmethod
    def create(cls, size: int, host: str, one_node: bool) -> "Rendezvous":
        """Call this on the group's first rank."""
        if one_node:
            _stores.append(scratch := Scratch())
            return cls(size, str(scratch.path / "store"))
        listener = listen(host)
        port = listener.getsockname()[1]
        _stores.append(
            dist.TCPStore(
                host,
                port,
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        )
        return cls(size, None, host, port)

    def store(self, seconds: float) -> Any:
        timeout = timedelta(seconds=seconds)
        store = (
            dist.FileStore(self.file, self.size)
            if self.file
            else dist.TCPStore(self.host, self.port, timeout=timeout)
        )
        store.set_timeout(timeout)
        return store

    def init_process_group(self, rank: int, device: torch.device, seconds: float) -> None:
        backend, timeout = "nccl" if device.type == "cuda" else "gloo", timedelta(seconds=seconds)
        dist.init_process_group(
            backend, store=self.store(seconds), rank=rank, world_size=self.size, timeout=timeout
        )

    def new_group(self, rank: int, device: torch.device, seconds: float) -> Any:
        """A group beside the default one, which can be given up and made again."""
        store, timeout = self.store(seconds), timedelta(seconds=seconds)
        store.set(f"here {rank}", "")  # NCCL would wait for ever for one that has died
        store.wait([f"here {other}" for other in range(self.size)])
        kind = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        return kind(store, rank, self.size, timeout)


def use_interface_of(host: str) -> None:
    """Left to itself, gloo takes whatever the machine's name resolves to."""
    if name := interface_of(host):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def close() -> None:
    for store in _stores:
        if isinstance(store, Scratch):
            store.close()
