"""Real servers for tests, on loopback."""

import subprocess
import sys
import time
from contextlib import contextmanager

import httpx

from etude.system.http import listen


def free_port():
    with listen() as listener:
        return listener.getsockname()[1]


@contextmanager
def running(*command, ready=None, **options):
    """`ready` is a URL that answers once it has started."""
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            while ready:
                assert process.poll() is None, "the server ended"
                try:
                    httpx.get(ready, trust_env=False)
                    break
                except httpx.TransportError:
                    time.sleep(0.1)
            yield process
        finally:
            process.kill()


@contextmanager
def serving(*arguments, port=0, **options):
    """`etude env serve`. The process has its `url`."""
    command = [sys.executable, "-m", "etude", "env", "serve", *arguments, f"--port={port}"]
    with running(*command, stdout=subprocess.PIPE, **options) as process:
        process.url = process.stdout.readline().split()[-1]
        yield process
