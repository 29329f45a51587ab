"""Starting Ray on loopback, or joining a cluster."""

import logging
import os
import secrets
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil

from etude.core.errors import InputError, describe
from etude.engines.config import LOCAL
from etude.system.http import is_loopback
from etude.system.process import killed_on_exit
from etude.system.scratch import Scratch
from etude.system.threads import cores
from etude.system.user_code import need

NO_PROBE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
"""Unless it is 0 when Ray is imported, Ray finds its address by aiming at a public DNS server."""
TOKEN = secrets.token_hex(32)
"""For local clusters. Ray reads a token once in a process."""
STORE_BYTES = 1 << 30


def import_ray(address: str) -> Any:
    on_loopback = address == LOCAL or is_loopback(address.rpartition(":")[0].strip("[]"))
    if (
        on_loopback
        and "ray" in sys.modules
        and sys.modules["ray"]
        and os.environ.get(NO_PROBE) != "0"
    ):
        raise InputError(
            f"Ray has been imported, and would reach outside this machine. Set {NO_PROBE}=0 in "
            "the environment before importing it, or leave the import to Etude."
        )
    if on_loopback:
        os.environ[NO_PROBE] = "0"
    # Or under `uv run` Ray would upload the working folder, runs and all, and install it anew.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    return need("ray", "ray")


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Ray itself. A cluster that this starts ends with it, and with this process."""
    ray = import_ray(address)
    if ray.is_initialized():
        if address == LOCAL:
            raise InputError("This process is already part of Ray. Set cluster.address = 'auto'.")
        yield ray
        return
    with ExitStack() as stack:
        stack.enter_context(_environment({"RAY_USAGE_STATS_ENABLED": "0"}))
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            if address == LOCAL:
                _start(ray, stack, quiet)
            else:
                _check_port(address)
                stack.callback(ray.shutdown)
                ray.init(address, **quiet)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(
                f"No Ray cluster could be used at cluster.address = {address!r} "
                f"({describe(error).splitlines()[0]}). Run Etude on one of its nodes, with the "
                "address that `ray start --head` showed, and the same versions of Ray and Python."
            ) from error
        yield ray


def _start(ray: Any, stack: ExitStack, settings: Mapping[str, Any]) -> None:
    scratch = Scratch("/tmp")  # a socket's path must be short
    stack.callback(scratch.close)
    stack.enter_context(_environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN}))
    last = stack.enter_context(ExitStack())
    stack.callback(ray.shutdown)
    us = psutil.Process()
    before = set(us.children(recursive=True))
    # Without this file, Ray asks cloud metadata addresses what it is running on.
    (scratch.path / "ray_bootstrap_config.yaml").write_text("{}")
    with _environment({"HOME": str(scratch.path)}):
        ray.init(
            LOCAL,
            num_cpus=cores(),
            include_dashboard=False,
            object_store_memory=STORE_BYTES,
            _temp_dir=str(scratch.path),
            **settings,
        )
    # Its agents would wait for minutes to report the death of the rest.
    last.enter_context(killed_on_exit(new.pid for new in set(us.children(recursive=True)) - before))


def _check_port(address: str) -> None:
    """Ray would try a closed port for minutes."""
    if address != "auto":
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
