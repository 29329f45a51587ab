import subprocess
import sys

from etude.system.scratch import PREFIX, Scratch

HOLDS = """
import sys
from etude.system.scratch import Scratch
(scratch := Scratch(sys.argv[1])).path.joinpath("file").touch()
print(scratch.path, flush=True)
input()
"""


def test_what_was_killed_a_moment_ago_is_swept_and_what_is_in_use_is_not(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", HOLDS, tmp_path]
    with subprocess.Popen(command, **pipes) as alive, subprocess.Popen(command, **pipes) as dead:
        used, _ = alive.stdout.readline().strip(), dead.stdout.readline()
        dead.kill()
        dead.wait()
        (unlocked := tmp_path / f"{PREFIX}just-made").mkdir()
        Scratch(str(tmp_path)).close()
        assert set(map(str, tmp_path.iterdir())) == {used, str(unlocked)}
        alive.kill()
