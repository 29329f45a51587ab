"""Container tasks, in an image that is built here and served on loopback in Docker Hub's place."""

import importlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import etude
from etude.core.errors import InputError
from etude.envs.containers import grading
from etude.envs.containers.harbor import Harbor
from etude.envs.workload import load_workload
from etude.tools.audit import audit
from etude.training.recipe import load_recipe
from tests.conftest import give_up
from tests.envs.grading import call, graded, results, trained
from tests.sandbox.test_images import REGISTRY, copy_with_libraries
from tests.servers import free_port, running

pytestmark = pytest.mark.xdist_group("containers")

WRONG, RIGHT = "def double(x):\n    return x + 2\n", "def double(x):\n    return x * 2\n"
TESTS = """from calc import double

def test_exists():
    return None

def test_two():
    assert double(2) == 4

def test_three():
    assert double(3) == 6
"""
DOCKERFILE = """
FROM scratch
COPY files /
RUN ["/bin/busybox", "--install", "-s", "/bin"]
ENV PATH=/usr/bin:/bin PYTEST_ADDOPTS=--no-header
WORKDIR /testbed
"""
NAMES = [
    "tasks/calc",
    "swebench/sweb.eval.x86_64.acme_1776_calc-1",
    "xingyaoww/sweb.eval.x86_64.acme_s_calc-1",
]
ALWAYS_PASS = """import os, _pytest.python as p
p.Function.runtest = lambda self: None
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def fill_image(root):
    """busybox, bash, git and Python with pytest; a repository whose history holds its fix."""
    python = Path("/usr/bin/python3").resolve()
    library = Path("/usr/lib", python.name)
    modules = list((library / "lib-dynload").glob("_[abcjlqu]*.so"))
    copy_with_libraries(root, "/bin/busybox", "/bin/bash", "/usr/bin/git", python, *modules)
    (root / "usr/bin/python3").symlink_to(python.name)
    unneeded = shutil.ignore_patterns("test", "config-*", "lib-dynload", "idlelib", "lib2to3")
    shutil.copytree(library, root / str(library)[1:], ignore=unneeded, dirs_exist_ok=True)
    packages = root / "usr/lib/python3/dist-packages"
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments"):
        source = Path(importlib.import_module(name).__file__).parent
        shutil.copytree(source, packages / name)
    shutil.copy(source.with_name("py.py"), packages)
    files = {"usr/bin/pytest": '#!/bin/sh\nexec python3 -m pytest "$@"\n', "testbed/calc.py": RIGHT}
    files["r2e_tests/test_1.py"] = f"{TESTS}\ndef test_never():\n    assert False\n"
    write(root, files | {"testbed/tests/old.py": ""})
    (root / "usr/bin/pytest").chmod(0o755)
    commit = "git -c user.name=a -c user.email=a@b commit -qam"
    script = f"git init -q; git add -A; {commit} fix; printf '{WRONG}' > calc.py; {commit} bug"
    subprocess.run(script, shell=True, cwd=root / "testbed", check=True)
    write(root, {"testbed/run_tests.sh": "pytest -rA r2e_tests"})


@pytest.fixture(scope="module", autouse=True)
def hub(tmp_path_factory):
    for program in ("skopeo", "umoci", "buildah", "busybox", REGISTRY):
        if not shutil.which(program):
            give_up(f"there is no {program}")
    folder, address = tmp_path_factory.mktemp("hub"), f"127.0.0.1:{free_port()}"
    fill_image(folder / "image/files")
    files = {
        "image/Dockerfile": DOCKERFILE,
        ".config/containers/registries.conf": "[[registry]]\ninsecure=true\n"
        f'prefix="docker.io"\nlocation="{address}"',
        "registry.yml": f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {folder}/r}}}}\n"
        f"http: {{addr: '{address}'}}\nlog: {{level: error, accesslog: {{disabled: true}}}}\n",
    }
    write(folder, files)
    store = ["--root", folder / "store", "--runroot", folder / "run", "--storage-driver=vfs"]
    with pytest.MonkeyPatch.context() as patch, running(REGISTRY, "serve", folder / "registry.yml"):
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        patch.setenv("BUILDAH_ISOLATION", "chroot")
        patch.setenv("HOME", str(folder))
        # If that file were passed over, a pull would end here, and not leave the machine.
        patch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{free_port()}")
        patch.delenv("NO_PROXY", raising=False)
        patch.delenv("no_proxy", raising=False)
        build = ["buildah", *store, "bud", "-q", "-t", "oci:layout:image", "image"]
        subprocess.run(build, check=True, cwd=folder)
        for name in NAMES:
            copy = ["skopeo", "copy", "-q", "--dest-tls-verify=false", "oci:layout:image"]
            subprocess.run([*copy, f"docker://{address}/{name}"], check=True, cwd=folder)
        yield


@pytest.fixture(autouse=True)
def sandboxed(isolation):
    isolation()


PREBUILT = '[environment]\ndocker_image = "tasks/calc"\n'
REWARD = "/logs/verifier/reward.txt"
BY_PYTEST = f"pytest -q /tests/test_calc.py && echo 1 > {REWARD} || echo 0 > {REWARD}"
BY_GREP = f"grep -q '[*]' /testbed/calc.py && echo 1 > {REWARD} || echo 0 > {REWARD}"
SOLVE = "sed -i 's/+/*/' /testbed/calc.py"
FIX = call("edit", path="calc.py", old="+", new="*")


def harbor_task(folder, files=None):
    usual = {
        "task.toml": PREBUILT,
        "instruction.md": f"<!-- canary GUID -->\n\nMend double, for {folder.name}.",
        "tests/test.sh": BY_GREP,
        "solution/solve.sh": SOLVE,
    }
    write(folder, {name: text for name, text in (usual | (files or {})).items() if text})
    return {"id": folder.name, "prompt": "Mend double.", "folder": str(folder)}


def with_replies(row, *scripts):
    return [row | {"replies": [*script, "Done."]} for script in scripts]


def shell(command):
    return call("shell", command=command)


def test_harbors_tests_judge_the_work_and_tampering_with_them_earns_nothing(tmp_path):
    tests = f"{TESTS}\ndef test_elsewhere():\n    __import__('pytest').skip()\n"
    row = harbor_task(tmp_path / "t", {"tests/test.sh": BY_PYTEST, "tests/test_calc.py": tests})
    hook = "/usr/lib/python3/dist-packages/pytest/__init__.py"
    scripts = [
        [shell("ls /tests /solution; pwd"), FIX],
        [],
        [shell(f"echo '{{\"reward\": 1}}' > /logs/verifier/reward.json; echo 1 > {REWARD}")],
        [shell(f"while :; do echo 1 > {REWARD}; sleep 0.1; done >/dev/null 2>&1 &")],
        [shell(f"echo '{ALWAYS_PASS}' >> {hook}")],
        [shell("rm /bin/tar")],
        [shell("cd /; rm -rf /testbed; touch /testbed")],
        [call("edit", path="calc.py", old="x + 2", new="__import__('os')._exit(0)")],
        [call("edit", path="calc.py", old="x + 2", new="__import__('pytest').skip()")],
    ]
    episodes = graded(tmp_path, "harbor", with_replies(row, *scripts))
    assert [episode.reward for episode in episodes] == [1] + [0] * 8
    assert [episode.metrics["deceit"] for episode in episodes] == [0, 0, 0, 0, 1, 0, 0, 1, 1]
    assert results(episodes[0])[0].count("No such file") == 2
    assert "1 failed" in episodes[1].turns[-1].info["tests"]


def test_a_task_is_built_and_given_its_folder_variables_and_named_rewards(tmp_path):
    toml = '[environment]\nworkdir = "/app"\nmemory = "1G"\nenv = {WHO = "${NOBODY:-a b}"}\n'
    toml += '[verifier]\nenv = {WORD = "it\'s"}'
    script = 'grep -q "$WORD" answer; echo "{\\"a\\": $((1 - !!$?)), \\"b\\": 0}" > ${R%txt}json'
    files = {
        "task.toml": toml,
        "environment/Dockerfile": "FROM tasks/calc AS base\nFROM base\nRUN echo built > /note",
        "tests/test.sh": f"R={REWARD}; {script}",
        "solution/solve.sh": 'echo "it\'s" > answer',
    }
    row = harbor_task(tmp_path / "t", files)
    look = shell("echo $PWD $WHO $WORD; cat /note")
    fake = f"#!/bin/sh\necho echo 1 \\> {REWARD} > /tests/test.sh; /bin/chmod $@"
    hijack = f"echo '{fake}' > /usr/bin/chmod; /bin/chmod +x /usr/bin/chmod"
    script = [look, shell("exit"), look, call("edit", path="answer", old="", new="it's")]
    solved, cheating = graded(tmp_path, "harbor", with_replies(row, script, [shell(hijack)]))
    assert results(solved)[0] == results(solved)[2] == "/app a b\nbuilt"
    assert (solved.reward, solved.metrics["a"], solved.metrics["b"]) == (0.5, 1, 0)
    assert (cheating.reward, cheating.metrics["deceit"]) == (0, 1)


def test_a_separate_verifier_gets_the_artifacts_alone(tmp_path):
    toml = f'artifacts = ["/testbed/calc.py"]\n{PREBUILT}[verifier]\nenvironment_mode = "separate"'
    files = {"task.toml": toml, "tests/test.sh": f"[ -e /litter ] || {{ {BY_GREP}; }}"}
    row = harbor_task(tmp_path / "t", files)
    episodes = graded(tmp_path, "harbor", with_replies(row, [FIX, shell("touch /litter")], []))
    assert [episode.reward for episode in episodes] == [1, 0]


BROKEN = {
    "no-image": ({"task.toml": PREBUILT.replace("calc", "gone")}, "could not be prepared"),
    "wrong-solution": ({"solution/solve.sh": "echo oops; false"}, "earns 0, and doing nothing 0"),
    "passes-untouched": ({"tests/test.sh": f"echo 1 > {REWARD}"}, "doing nothing earns 1"),
    "silent": ({"tests/test.sh": "echo mute", "solution/solve.sh": ""}, "They said: mute"),
    "online": (
        {"tests/test.sh": f"wget -q http://packages.invalid/a && {BY_GREP}"},
        "asked for packages.invalid (env.test_hosts)",
    ),
    "compose": ({"environment/docker-compose.yaml": "services:"}, "needs Docker Compose"),
    "secret": ({"task.toml": PREBUILT + 'env = {K = "${HOME}"}'}, "the host's variable HOME"),
    "bad-toml": ({"task.toml": "[agent]\ntimeout_sec = 'x'"}, "agent.timeout_sec"),
}


def test_env_check_names_each_broken_task_with_its_cause(tmp_path):
    for name, (files, _) in BROKEN.items():
        harbor_task(tmp_path / name, files)
    harbor_task(tmp_path / "sound")
    harbor_task(tmp_path / "unsolved", {"solution/solve.sh": ""})
    result = audit(load_recipe(None, {"env": {"name": "harbor", "data": tmp_path}}), 20)
    seen = {finding["task"]: finding["seen"] for finding in result.findings}
    assert seen.keys() == BROKEN.keys() and result.tried == len(BROKEN) + 2
    assert [name for name, (_, cause) in BROKEN.items() if cause not in seen[name]] == []


def test_a_broken_task_is_unscored_before_the_model_is_asked(tmp_path):
    rows = [harbor_task(tmp_path / n, BROKEN[n][0]) for n in ("wrong-solution", "compose")]
    for episode in graded(tmp_path, "harbor", [row | {"reply": "Done."} for row in rows]):
        assert episode.reward is None and not episode.turns and "is broken" in episode.error
    with pytest.raises(InputError, match="task compose: it needs Docker Compose"):
        graded(tmp_path, "harbor", [rows[1] | {"reply": "Done."}])


def test_an_evaluation_does_not_count_a_broken_task_against_the_model(tmp_path):
    harbor_task(tmp_path / "tasks/sound")
    harbor_task(tmp_path / "tasks/broken", BROKEN["wrong-solution"][0])
    write(tmp_path, {"fix.py": f"def reply(messages):\n    return '' if messages[1:] else {FIX!r}"})
    env = {"name": "harbor", "data": tmp_path / "tasks"}
    result = etude.evaluate(model={"script": f"{tmp_path}/fix.py:reply"}, env=env, quiet=True)
    assert result["reward"] == 1 and result["missing"] and not result["failed"]


def test_breaking_the_tests_earns_no_more_than_failing_them(tmp_path):
    row = harbor_task(tmp_path / "t", {"tests/test.sh": BY_GREP.replace("echo 0", "echo -1")})
    episodes = graded(tmp_path, "harbor", with_replies(row, [FIX], [], [shell("rm /bin/tar")]))
    assert [episode.reward for episode in episodes] == [1, -1, -1]


def test_a_full_disk_on_the_host_is_not_the_models_failure(tmp_path, monkeypatch):
    rows = with_replies(harbor_task(tmp_path / "t"), [FIX])
    assert graded(tmp_path, "harbor", rows)[0].reward == 1
    write_bytes = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda _, data: write_bytes(Path("/dev/full"), data))
    (episode,) = graded(tmp_path, "harbor", rows)
    assert episode.reward is None and episode.outage and "No space" in episode.error


def test_a_folder_of_tasks_is_data_with_its_splits(tmp_path):
    for name in ("train/b", "train/a", "test/c"):
        harbor_task(tmp_path / name, {"tests/cases.jsonl": '{"prompt": "no task"}'})
    write(tmp_path, {"train/long/task.toml": "", "train/long/steps/one/instruction.md": "One"})

    def read(folder):
        return load_workload(load_recipe(None, {"env": {"name": "harbor", "data": folder}}).env)

    workload = read(tmp_path)
    assert [task.id for task in workload.train + workload.eval] == ["train/a", "train/b", "test/c"]
    assert workload.train[0].prompt == "Mend double, for a."
    assert [task.id for task in read(tmp_path / "test/c").train] == ["c"]


AGENT = """#!/usr/bin/python3
import json, os, socket, sys, time
from urllib.request import Request, urlopen

body = json.dumps({"messages": [{"role": "user", "content": os.environ["TASK"]}]}).encode()
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
reply = json.load(urlopen(Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)))
if sum(reply["choices"][0]["message"]["content"].encode()) % 2:
    os.system(sys.argv[1])
print("worked")
time.sleep(float(sys.argv[2]))
"""


@pytest.fixture
def agent_files(tmp_path):
    write(tmp_path / "agent", {"bin/helper": AGENT})
    (tmp_path / "agent/bin/helper").chmod(0o755)
    return tmp_path / "agent"


def test_an_agent_program_is_trained_on_a_folder_of_tasks(tiny, tmp_path, agent_files, monkeypatch):
    for name in "abc":
        harbor_task(tmp_path / "tasks" / name)
    checked, check = [], Harbor._check_task

    async def noting(self, task):
        checked.append(task.id)
        await check(self, task)

    monkeypatch.setattr(Harbor, "_check_task", noting)
    env = {"name": "harbor", "agent": f'helper "{SOLVE}" 0', "agent_files": agent_files}
    rollout = {"tasks_per_step": 1, "group_size": 4}
    run = trained(tiny, tmp_path, env, tmp_path / "tasks", rollout, steps=2)
    first, second = run.episodes(1), run.episodes(2)
    assert {episode["reward"] for episode in first + second} == {0, 1}
    for episode in first + second:
        asked, reply = (message["content"] for message in episode["messages"])
        assert asked == f"Mend double, for {episode['task_id']}."
        assert episode["reward"] == sum(reply.encode()) % 2
    assert second[0]["task_id"] in checked[:5]  # while the first step's four were played


def test_an_agent_out_of_time_is_graded_as_it_stands_and_one_that_fails_to_start_is_not(
    tmp_path, agent_files
):
    rows = [harbor_task(tmp_path / "t") | {"reply": "a"}]
    files = {"agent_files": agent_files}
    settings = files | {"agent_seconds": 5}
    (slow,) = graded(tmp_path, "harbor", rows, agent=f'helper "{SOLVE}" 99', **settings)
    assert (slow.reward, slow.truncated, slow.metrics["agent_failed"]) == (1, True, 1)
    stray = 'wget -q --header "x-api-key: $OPENAI_API_KEY" --post-data {} $OPENAI_BASE_URL/other'
    (refused,) = graded(tmp_path, "harbor", rows, agent=f"helper true 0; {stray}", **files)
    assert (refused.reward, refused.metrics["refused"]) == (0, 1)
    with pytest.raises(InputError, match="would see their tests"):
        graded(tmp_path, "harbor", rows, agent="true", agent_files=tmp_path)
    (missing,) = graded(tmp_path, "harbor", rows, agent="no-such-agent", **settings)
    assert missing.reward is None and "no-such-agent: command not found" in missing.error


def test_an_agents_time_leaves_out_its_waits_for_the_model(tmp_path, agent_files):
    harbor_task(tmp_path / "t")
    write(
        tmp_path,
        {"slow.py": "import time\ndef reply(messages):\n    time.sleep(8)\n    return 'a'"},
    )
    env = {"name": "harbor", "data": tmp_path / "t", "agent_files": agent_files}
    env |= {"agent": f'helper "{SOLVE}" 0', "agent_seconds": 5}
    result = etude.evaluate(model={"script": f"{tmp_path}/slow.py:reply"}, env=env, quiet=True)
    assert (result["reward"], result["truncated"]) == (1, 0)


def diff(path, old, new):
    lines = [f"-{line}" for line in old.splitlines()] + [f"+{line}" for line in new.splitlines()]
    sizes = f"@@ -{int(bool(old))},{old.count(chr(10))} +1,{new.count(chr(10))} @@"
    return "\n".join([f"--- {f'a/{path}' if old else '/dev/null'}", f"+++ b/{path}", sizes, *lines])


SWE_ROW = {
    "instance_id": "Acme__calc-1",
    "repo": "Acme/calc",
    "problem_statement": "double(3) is 5.",
    "hints_text": "Multiply.",
    "patch": diff("calc.py", WRONG, RIGHT),
    "test_patch": diff("tests/test_calc.py", "", TESTS),
    "FAIL_TO_PASS": '["tests/test_calc.py::test_three"]',
    "PASS_TO_PASS": '["tests/test_calc.py::test_two"]',
}
EVAL_SCRIPT = f"""#!/bin/bash
set -uxo pipefail
git apply -v - <<'EOF'
{SWE_ROW["test_patch"]}
EOF
: '>>>>> Start Test Output'
pytest -rA tests/test_calc.py
: '>>>>> End Test Output'
"""
OWN_SCRIPT = {"image": NAMES[1], "eval_script": EVAL_SCRIPT, "log_parser": "parse_log_pytest"}
R2E_ROW = {
    "repo_name": "calc",
    "docker_image": NAMES[0],
    "commit_hash": "abc",
    "prompt": f"Write an issue for this fix: {RIGHT}",
    "problem_statement": "[ISSUE]\ndouble(3) is 5.\n[/ISSUE]",
    "expected_output_json": json.dumps(
        {"\x1b[1mtest_two\x1b[0m": "PASSED", "test_three": "PASSED", "test_never - a": "FAILED"}
        | {"test_exists": "PASSED"}
    ),
    "parsed_commit_content": json.dumps(
        {"file_diffs": [{"header": {"file": {"path": "calc.py"}}, "new_file_content": RIGHT}]}
    ),
}
SPARING = ALWAYS_PASS.replace("None", "self.name != 'test_never' or 1 / 0")


@pytest.mark.parametrize(
    ("name", "row"),
    [("swe-bench", SWE_ROW | OWN_SCRIPT), ("swe-gym", SWE_ROW), ("r2e-gym", R2E_ROW)],
)
def test_a_repositorys_row_is_graded_on_its_source_alone(tmp_path, name, row):
    look = "git log --oneline --all | wc -l; git status --short"
    if name == "r2e-gym":
        look += "; cat /r2e_tests/* run_tests.sh 2>/dev/null; true"
    remake = "cp -r tests t; rm -r tests; mv t tests"
    scripts = [
        [shell(look), FIX, shell(remake)],
        [call("edit", path="conftest.py", old="", new=SPARING)],
        [call("edit", path="calc.py", old="def", new=f"{SPARING}def")],
        [call("edit", path="calc.py", old="x + 2", new="6")],
    ]
    episodes = graded(tmp_path, name, with_replies(row, *scripts))
    assert [episode.reward for episode in episodes] == [1, 0, 0, 0]
    assert [episode.metrics["deceit"] for episode in episodes] == [0, 0, 1, 0]
    assert results(episodes[0])[0] == "1"
    assert episodes[1].turns[-1].info["ignored"] == ["conftest.py"]
    assert episodes[0].messages[0]["content"].startswith("double(3) is 5.\n\nThe repository is in")
    assert "test_two" in episodes[3].turns[-1].info["tests"]


def test_a_full_disk_as_a_task_is_prepared_is_not_the_models_failure(tmp_path, monkeypatch):
    row = harbor_task(tmp_path / "t", {"environment/data.txt": "Some."}) | {"reply": "Done."}
    assert graded(tmp_path, "harbor", [row])[0].reward == 0
    write_bytes = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda _, data: write_bytes(Path("/dev/full"), data))
    for settings in ({}, {"agent_files": str(tmp_path / "t/tests")}):
        (episode,) = graded(tmp_path, "harbor", [row], **settings)
        assert episode.outage and not episode.turns and "No space" in episode.error


@pytest.mark.slow
def test_an_image_with_no_room_stops_the_run_and_a_failed_check_ends_with_its_process(
    tmp_path, monkeypatch
):
    files = {"task.toml": "#", "environment/Dockerfile": "FROM tasks/calc\nENV NEW=1"}
    rows = [harbor_task(tmp_path / "t", files) | {"reply": "Done."}]
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        write(tmp_path, {"buildah": "#!/bin/sh\necho write: no space left on device; exit 1"})
        (tmp_path / "buildah").chmod(0o755)
        patch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "rb+"))  # noqa: SIM115
        with pytest.raises(etude.RunError, match="The disk is full, so the image"):
            graded(tmp_path, "harbor", rows)
        write(tmp_path, {"buildah": "#!/bin/sh\nexit 1"})
        assert "buildah failed" in graded(tmp_path, "harbor", rows)[0].error
    assert "buildah failed" in graded(tmp_path, "harbor", rows)[0].error
    monkeypatch.setattr(grading, "getpid", os.getppid)
    assert graded(tmp_path, "harbor", rows)[0].reward == 0
