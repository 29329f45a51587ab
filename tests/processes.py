"""Waiting for processes that are not this one's children."""

import time

import psutil


def assert_ended(processes, seconds=10):
    """A zombie has ended: the system may take seconds to collect an orphan."""
    deadline = time.monotonic() + seconds
    while running := list(filter(_runs, processes)):
        assert time.monotonic() < deadline, running
        time.sleep(0.01)


def _runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
