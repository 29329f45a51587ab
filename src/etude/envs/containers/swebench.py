"""SWE-bench's and SWE-Gym's rows, in their published images. The `swebench` package grades them."""

import asyncio
import re
import shlex
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

from etude.core.task import Task
from etude.data.cells import find
from etude.envs.containers.env import ContainerEnv
from etude.envs.containers.repository import (
    GIT_SECONDS,
    INSTRUCTION,
    REPOSITORY,
    Changes,
    RepositoryTask,
    apply_changes,
)
from etude.envs.containers.task import OpenForTests, TaskShell, Verdict, log_of
from etude.envs.swe.grading import MAX_SABOTAGED, paths_in
from etude.envs.swe.instance import patch_in, tests_in
from etude.envs.swe.sabotage import sabotaged
from etude.sandbox.box import Result
from etude.system.user_code import need

CONDA = "/opt/miniconda3/bin/activate"
ACTIVATE = f"if [ -f {CONDA} ]; then source {CONDA}; conda activate testbed; fi"
START, END = ">>>>> Start Test Output", ">>>>> End Test Output"
SCRIPT, TEST_PATCH, FAILING = "/tmp/eval.sh", "/tmp/tests.diff", "/tmp/failing"


class SweBenchTask(RepositoryTask):
    setup = ACTIVATE

    def __init__(self, task: Task, image: str) -> None:
        row = task.row
        self.image = f"docker://{image}"
        self.instruction = f"{task.prompt}\n\n{INSTRUCTION}"
        self._patch, self._test_patch = patch_in(task, "patch"), patch_in(task, "test_patch")
        self.gold_paths, self.test_paths = paths_in(self._patch), paths_in(self._test_patch)
        self.has_solution = bool(self.gold_paths)
        tests = tests_in(task, "it")
        repo = str(find(row, ["repo"]) or "")
        self._instance: dict[str, Any] = tests | {
            "instance_id": str(task.id),
            "image": image,
            "repo": repo,
            "version": str(find(row, ["version"]) or ""),
            "log_parser": find(row, ["log_parser"]),
            "eval_type": find(row, ["eval_type"]) or "pass_and_fail",
            "eval_script": find(row, ["eval_script"]) or self._script(repo, tests),
        }
        self.identity = repr([self._instance, self._patch, self._test_patch])

    async def solve(self, shell: TaskShell) -> Result:
        return await shell.run("git apply", GIT_SECONDS, self._patch.encode())

    async def test(self, opened: OpenForTests, work: Changes, sabotage: bool) -> Verdict:
        spec = await asyncio.to_thread(self._spec)
        script = spec.eval_script
        async with opened() as shell:
            await shell.box.write(TEST_PATCH, self._test_patch)
            if sabotage:
                await self._write_failing_tests(shell)
                copying = f"cp -r {FAILING}/. {REPOSITORY}\n"
                script = re.sub(f"^(?=.*{START})", copying, script, count=1, flags=re.M)
            await apply_changes(shell.box, work)
            await shell.box.write(SCRIPT, script)
            result = await shell.run(f"bash {SCRIPT}", self.test_seconds)
        return await asyncio.to_thread(_verdict, spec, result)

    def _script(self, repo: str, tests: dict[str, list[str]]) -> str:
        """For a row with no script of its own: SWE-Gym's, and SWE-bench's older ones."""
        files = sorted(path for path in self.test_paths if path.endswith(".py"))
        nodes = [test for each in tests.values() for test in each if ".py::" in test]
        if repo == "django/django":
            modules = (path.removeprefix("tests/")[:-3].replace("/", ".") for path in files)
            options = ["--verbosity=2", "--settings=test_sqlite", "--parallel=1"]
            command = ["python", "tests/runtests.py", *options, *modules]
        elif repo == "sympy/sympy":
            command = ["python", "bin/test", "-C", "--verbose", *files]
        elif repo == "python/mypy":  # one of its files holds thousands of cases
            cases = sorted({node.partition("[")[0] for node in nodes})
            command = ["pytest", "-rA", "-n0", *cases]
        else:
            named = sorted({node.partition("::")[0] for node in nodes})
            command = ["pytest", "-rA", "--color=no", *(named or files)]
        before = ["export LC_ALL=C.UTF-8", f"git apply {TEST_PATCH}"]
        return "\n".join([*before, f": '{START}'", shlex.join(command), f": '{END}'"])

    def _spec(self) -> Any:
        from swebench.harness.log_parsers import PARSER_REGISTRY
        from swebench.harness.utils import make_test_spec

        instance = self._instance
        own = f"parse_log_{instance['repo'].rpartition('/')[2].partition('-')[0]}"
        usual = own if own in PARSER_REGISTRY else "parse_log_pytest"
        return make_test_spec(instance | {"log_parser": instance["log_parser"] or usual})

    async def _write_failing_tests(self, shell: TaskShell) -> None:
        """The script puts the tests in place by itself, so these are kept apart until it has."""
        tests = self._instance["FAIL_TO_PASS"] + self._instance["PASS_TO_PASS"][:MAX_SABOTAGED]
        await shell.run(f"mkdir {FAILING}; git apply {TEST_PATCH}", GIT_SECONDS)
        for path in self.test_paths:
            with suppress(FileNotFoundError):  # the test patch has deleted it
                source = await shell.box.read(f"{REPOSITORY}/{path}")
                text, broken = await asyncio.to_thread(sabotaged, path, source, tests)
                if broken:
                    await shell.box.write(f"{FAILING}/{path}", text)
        await shell.run(f"git apply -R {TEST_PATCH}", GIT_SECONDS)


class SweBench(ContainerEnv):
    """SWE-bench's rows, each in its published image. Needs a sandbox, and `swebench`."""

    requires = ("prompt", "id", "test_patch", "FAIL_TO_PASS")
    column_names = {"prompt": ("problem_statement",), "id": ("instance_id",)}
    _naming: ClassVar = "swebench", "_1776_"
    """The images' publisher, and what stands for an id's `__`, which a name may not hold."""

    def container_task(self, task: Task) -> SweBenchTask:
        publisher, separator = self._naming
        usual = f"{publisher}/sweb.eval.x86_64.{str(task.id).replace('__', separator)}".lower()
        return SweBenchTask(task, find(task.row, ["image", "docker_image", "image_name"]) or usual)

    def validate(self, tasks: Sequence[Task]) -> None:
        need("swebench", "swebench")
        super().validate(tasks)


class SweGym(SweBench):
    """SWE-Gym's rows, each in its published image. Needs a sandbox, and `swebench`."""

    _naming = "xingyaoww", "_s_"


def _verdict(spec: Any, result: Result) -> Verdict:
    from swebench.harness.grading import get_eval_report

    prediction = {"instance_id": spec.instance_id, "model_patch": ""}
    with tempfile.NamedTemporaryFile("w", errors="replace") as log:
        log.write(result.stdout)
        log.flush()
        report = get_eval_report(spec, prediction, log.name, True)[spec.instance_id]
    if result.limit or "tests_status" not in report:
        return Verdict(None, log_of(result), {"fixed": 0})
    status = report["tests_status"]
    failing = status["FAIL_TO_PASS"]["failure"] + status["PASS_TO_PASS"]["failure"]
    fixed = len(status["FAIL_TO_PASS"]["success"]) / len(spec.FAIL_TO_PASS)
    said = f"{len(failing)} tests fail: {', '.join(failing[:20])}" if failing else "all pass"
    return Verdict(float(report["resolved"]), said, {"fixed": fixed})
