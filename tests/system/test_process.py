import asyncio
import signal
import subprocess
import sys

import psutil
import pytest

from etude.system.process import Child, killed_on_exit
from tests.processes import assert_ended

LEAVES_A_SLEEPER = "sleep 999 & echo $! >&0; "


def sleeper_of(child):
    with child.socket.makefile() as lines:
        return psutil.Process(int(lines.readline()))


def test_the_exit_status_and_the_log_are_the_programs_own():
    with Child(["sh", "-c", "echo out; echo err >&2; exit 3"]) as child:
        assert child.wait(10) == 3
    assert child.log_tail() == ["out", "err"]
    with Child(["sh", "-c", "kill -9 $$"]) as child:
        assert child.wait(10) == -signal.SIGKILL
    with Child(["no-such-program"]) as child:
        assert child.wait(10) == 1 and "'no-such-program'" in child.log_tail()[-1]


def test_what_a_program_leaves_running_ends_with_it():
    with Child(["sh", "-c", LEAVES_A_SLEEPER + "read line"], connected=True) as child:
        sleeper = sleeper_of(child)
        child.stop(10)
        assert child.status == 1
        assert_ended([sleeper])


def test_a_program_that_does_not_stop_is_killed_with_its_group():
    with Child(["sh", "-c", LEAVES_A_SLEEPER + "wait"], connected=True) as child:
        sleeper = sleeper_of(child)
        assert child.wait(0.01) is None
        child.stop(0.05)
    assert child.status == -signal.SIGKILL
    assert_ended([sleeper])


def test_a_program_without_a_socket_is_stopped_by_sigterm():
    child = Child(["sleep", "999"])
    child.stop(10)
    assert child.status == -signal.SIGTERM


def test_the_group_ends_when_the_parent_is_killed():
    script = (
        "import sys\nfrom etude.system.process import Child\n"
        "child = Child(['sh', '-c', sys.argv[1]], connected=True, orphan_seconds=0)\n"
        "print(child.socket.recv(99).decode(), flush=True)\nchild.wait()"
    )
    command = [sys.executable, "-c", script, LEAVES_A_SLEEPER + "wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        sleeper = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    assert_ended([sleeper])


def test_long_lines_cross_the_socket_and_prints_do_not():
    script = (
        "from etude.system.process import parent_socket\nconnection = parent_socket()\n"
        "print('noise')\nfor line in connection.makefile('rb'): connection.sendall(line.upper())"
    )

    async def talk(child):
        reader, writer = await child.open_streams()
        writer.write(b"a" * 1_000_000 + b"\n")
        assert await reader.readline() == b"A" * 1_000_000 + b"\n"
        writer.close()
        await child.stop_async(10)

    with Child([sys.executable, "-c", script], connected=True) as child:
        asyncio.run(talk(child))
    assert child.status == 0 and child.log_tail() == ["noise"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs pidfd")
def test_a_librarys_processes_end_with_the_block():
    with subprocess.Popen(["sleep", "999"]) as process:
        with killed_on_exit([process.pid]):
            assert process.poll() is None
        assert process.wait(10) == -signal.SIGKILL
