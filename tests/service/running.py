"""A real service, started by its own command."""

import secrets
import signal
import subprocess
import sys
import time

import httpx

import etude
from tests.servers import free_port

ROOMY = ["cpus=8", "memory_gb=64", "job_cpus=1", "job_memory_gb=4", "requests_per_second=10000"]

WITHOUT_PRELOAD = """
from etude.cli.main import main
from etude.service import processes
processes.PRELOADED.clear()
main()
"""
"""A service that will fork no job need not spend seconds on importing torch for one."""


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came to that"
        time.sleep(0.05)
    return result


def reaches(job, *states):
    return until(lambda: (status := job.status())["state"] in states and status)


class Running:
    def __init__(self, folder, *settings, inside=(), preload=True, **options):
        self.folder, self.settings, self.key, self.preload = folder, settings, None, preload
        self._port, self._inside, self._options = free_port(), inside, options

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGTERM)

    def start(self):
        program = ["-m", "etude"] if self.preload else ["-c", WITHOUT_PRELOAD]
        command = [*self._inside, sys.executable, *program, "serve", "--data", self.folder]
        command += [f"--port={self._port}", *ROOMY, *self.settings]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **self._options)
        line = self.process.stdout.readline()
        if line.startswith("Admin key"):
            assert self.key is None
            self.key, line = line.split()[-1], self.process.stdout.readline()
        self.url = line.split()[-1]

    def stop(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        self.process.wait(60)
        self.process.stdout.close()

    def http(self, key=None):
        headers = {"Authorization": f"Bearer {key or self.key}"}
        return httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=120)

    def user(self, **rights):
        """Adds a user, and returns their key."""
        with self.http() as admin:
            admin.patch(
                f"/api/users/{(name := secrets.token_hex(4))}", json=rights
            ).raise_for_status()
            return admin.post("/api/keys", params={"user": name}).json()["key"]

    def client(self, **rights):
        return etude.Client(self.url, self.user(**rights))

    def run_of(self, job):
        return etude.Run(self.folder / "jobs" / job.id / "run")
