"""A real service, for the benchmarks of one."""

import os
import subprocess
import sys

import httpx

from etude.system.http import listen


class Service:
    def __init__(self, folder, *settings):
        self.folder, self._settings = folder, settings
        with listen() as listener:
            self._port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate()

    def start(self):
        command = [sys.executable, "-m", "etude", "serve", f"--data={self.folder}"]
        command += [f"--port={self._port}", *self._settings]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        if (said := self.process.stdout.readline()).startswith("Admin key"):
            self.key = said.split()[-1]
            self.process.stdout.readline()
        os.environ.update(TINKER_BASE_URL=self.url, TINKER_TELEMETRY="0")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def http(self, key=None):
        headers = {"X-API-Key": key or self.key}
        return httpx.Client(
            base_url=self.url, headers=headers, trust_env=False, timeout=60, verify=False
        )

    def user(self, name, **rights):
        """Its key."""
        with self.http() as admin:
            admin.patch(f"/api/users/{name}", json=rights).raise_for_status()
            return admin.post("/api/keys", params={"user": name}).json()["key"]
