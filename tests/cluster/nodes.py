"""Two Ray nodes in network namespaces, joined by one link and with no route out of them."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

HOSTS = ["10.77.0.1", "10.77.0.2"]
ADDRESS = f"{HOSTS[0]}:6379"
RAY = str(Path(sys.executable).with_name("ray"))
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "test"}


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True)


@dataclass
class Nodes:
    spaces: list[str]
    second: subprocess.Popen

    @property
    def on_the_first(self):
        return [
            "ip",
            "netns",
            "exec",
            self.spaces[0],
            "env",
            *(f"{k}={v}" for k, v in QUIET.items()),
        ]

    def cut_the_link(self):
        ip(f"-n {self.spaces[1]} link set wire down")


@contextmanager
def two_nodes(hidden, cpus=(4, 4)):
    """The second has the resource `second`, and sees empty folders in place of `hidden`."""
    spaces = [f"etude-{secrets.token_hex(3)}" for _ in HOSTS]
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        for space in spaces:
            ip(f"netns add {space}")
            stack.callback(ip, f"netns delete {space}")
        ip(f"link add wire netns {spaces[0]} type veth peer name wire netns {spaces[1]}")
        for space, host in zip(spaces, HOSTS, strict=True):
            for line in (f"address add {host}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {space} {line}")

        def start(i, own, *arguments):
            command = ["ip", "netns", "exec", spaces[i], *own, RAY, "start", "--block", *arguments]
            command += [f"--node-ip-address={HOSTS[i]}", f"--num-cpus={cpus[i]}"]
            command += ["--object-store-memory=200000000", "--disable-usage-stats"]
            log = stack.enter_context((home / f"{i}.log").open("w+"))
            environment = os.environ | QUIET | {"HOME": str(home), "PYTHONUNBUFFERED": "1"}
            node = subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd="/")
            stack.callback(node.wait)
            stack.callback(node.kill)
            while "runtime started" not in (said := (home / f"{i}.log").read_text()):
                assert node.poll() is None, said
                time.sleep(0.2)
            return node

        # Each is a process namespace too, so that all of it ends with one process.
        machine = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={home}/ray"]
        start(0, machine, *head, '--resources={"first": 9}')
        hide = "".join(f"mount -t tmpfs none {folder} && " for folder in (*hidden, home / "ray"))
        apart = [*machine, "sh", "-c", hide + 'exec "$@"', "sh"]
        yield Nodes(spaces, start(1, apart, f"--address={ADDRESS}", '--resources={"second": 9}'))
