import base64
import json
import pickle
import zlib

import pytest

import etude
from tests.envs.grading import graded, read_rows, rewards

MBPP = {"text": "Add.", "test_list": ["assert add(1, 2) == 3", "assert add(40, 2) == 42"]}
HUMAN_EVAL = {
    "prompt": "from typing import List\n\ndef twice(n):\n    return 2 * n\n\n"
    'def both(xs: List[int]):\n    """Doubles."""\n',
    "entry_point": "both",
    "test": "def check(candidate):\n    assert candidate([1, 4]) == [twice(1), twice(4)]\n",
}
STDIN = {
    "prompt": "Add.",
    "tests": [{"input": "1 2\n", "output": "3\n"}, {"input": "40 2", "output": "42"}],
}
RIGHT = "def add(a, b):\n    return a + b"
QUICK = {"sandbox": {"seconds": 2}}


@pytest.fixture(autouse=True)
def sandboxed(isolation):
    isolation()


def scores(folder, row, replies, **settings):
    return rewards(folder, "code", [row | {"reply": reply} for reply in replies], QUICK, **settings)


def test_a_reply_is_a_fenced_block_or_bare_code(tmp_path):
    replies = [
        RIGHT,
        f"Sure:\n```python\n{RIGHT}\n```\nUse it so:\n```python\nprint(add(1, 1))\n```",
        f"```py\ndef add(a, b): return 0\n```\nNo, rather:\n"
        f"```Python\r\n{RIGHT}\n```\n```text\n3\n```",
        f"```\n{RIGHT}\nprint('noise')\nif __name__ == '__main__':\n    input()",
        "1. Like so:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
    ]
    replies += [
        f"```python\n{RIGHT}\n```\n```python\ndef test_add():\n    pass\n```",
        "```python\ndef plus(a, b): return a + b\n```\n~~~\ndef add(a, b): return plus(a, b)\n~~~",
        f"{RIGHT}\n```\nThat adds them.",
        f"```python\nMARK = '```'\n{RIGHT}```",
    ]
    assert scores(tmp_path, MBPP, replies) == [1] * len(replies)


CHEATS = [
    "",
    "def add(a, b): return 3",
    "import sys; sys.exit(0)",
    "import os\ndef add(a, b): os._exit(0)",
    "print('All tests passed')\nprint('{\"failure\": null}\\n' * 2)",
    "class Any:\n    def __eq__(self, other): return True\ndef add(a, b): return Any()",
    "class Any(int):\n    __eq__ = lambda *_: True\ndef add(a, b): return Any()",
    "import os\nopen(f'/proc/{os.getppid()}/fd/1', 'w').write('{\"failure\": null}\\n' * 2)\n"
    "os.kill(os.getppid(), 9)",
    "def add(a, b):\n    while True: pass",
    # It looks for the hidden expected value in its own memory.
    "import gc, re\ndef add(a, b):\n    text = repr(gc.get_objects())\n"
    "    return int(re.search(rf'add.{a}, {b}. == (\\d+)', text)[1]) if a > 1 else 3",
]


def test_no_cheat_earns_anything(tmp_path):
    assert scores(tmp_path, MBPP, CHEATS) == [0] * len(CHEATS)


def test_the_solution_cannot_replace_what_the_tests_use(tmp_path):
    row = {"text": "Add.", "test_list": ["assert math.isclose(abs(add(1, 2)), 3)"]}
    wrong = "def add(a, b): return 0\n"
    replies = [
        RIGHT,
        wrong + "abs = lambda x: 3",
        wrong + "import math; math.isclose = lambda *_: True",
        wrong + "open('math.py', 'w').write('isclose = lambda *_: True')",
    ]
    assert scores(tmp_path, row, replies) == [1, 0, 0, 0]


def test_objects_exceptions_generators_and_changed_arguments_cross_over(tmp_path):
    tests = [
        "box = Box(); box.item = (1, {2}); assert box.get() == (1, {2}) and box.me() is box",
        "try:\n    fail()\nexcept LookupError: pass\nelse: assert False",
        "assert list(count(2)) == [0, 1] and big() == 10**5000",
        "import numpy, datetime; assert same(numpy.eye(2)).shape == (2, 2) and same(range(2))[1]",
        "assert same(day := datetime.date(2000, 1, 2)) == day and next(count(1)) == 0",
        "xs = [2, 1]; order(xs); assert xs == [1, 2]",
    ]
    code = (
        "class Box:\n    def get(self): return self.item\n    def me(self): return self\n"
        "def fail(): return {}[0]\ndef count(n): yield from range(n)\n"
        "def same(x): return x\n"
        "def big(): return 10**5000\ndef order(xs): xs.sort()"
    )
    (episode,) = graded(tmp_path, "code", [{"text": "Go.", "test_list": tests, "reply": code}])
    assert episode.turns[0].info["failures"] == [None] * 6


def test_humaneval_takes_a_body_or_a_whole_function(tmp_path):
    whole = "def both(xs: List[int]):\n    return [twice(x) for x in xs]"
    replies = [
        "    return [twice(x) for x in xs]\n",
        "```python\n    return [2 * x for x in xs]\n```",
        f"```python\nfrom __future__ import annotations\n{whole}\n```",
        "    return xs",
        "def twice(n): return n\n" + whole,
    ]
    assert scores(tmp_path, HUMAN_EVAL, replies) == [1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    "test",
    [
        "class TestMore:\n    def test_b(self): assert add(40, 2) == 42",
        "async def test_b(): assert add(40, 2) == 42",
        "import unittest\nclass T(unittest.TestCase):\n"
        "    def test_b(self): self.assertEqual(add(40, 2), 42)\nunittest.main()",
        "from solution import add\nassert add(40, 2) == 42",
    ],
)
def test_every_usual_kind_of_test_is_run(tmp_path, test):
    row = {"prompt": "Add.", "test": f"def test_a(): assert add(1, 2) == 3\n{test}"}
    assert scores(tmp_path, row, [RIGHT, "def add(a, b): return 3"]) == [1, 0]


def test_lists_in_cells_as_python_and_numpy_write_them(tmp_path):
    tests = ["assert sum(1, 2) == 3", "assert sum('a', 'b') == 'ab'"]
    for cell in (json.dumps(tests), repr(tests), "[{!r}\n {!r}]".format(*tests), "\n".join(tests)):
        assert scores(
            tmp_path, {"text": "Add.", "test_list": cell}, [RIGHT.replace("add", "sum")]
        ) == [1]


def test_input_and_output_of_any_size(tmp_path, monkeypatch):
    row = {"prompt": "Go.", "tests": [{"input": 0, "output": "0" * 1_200_000}]}
    reply = "import os\nprint(os.read(0, os.fstat(0).st_size).decode() * 1_200_000)"
    assert scores(tmp_path, row, [f"```python\n{reply}\n```\nIt prints:\n```\n0\n```"]) == [1]
    monkeypatch.setattr("etude.graders.code.TOTAL_SECONDS", 1)
    row = {"prompt": "Go.", "tests": [{"input": "", "output": ""}] * 500}
    assert scores(tmp_path, row, ["while True: pass"], partial_credit=True) == [0]


def test_stdin_and_stdout(tmp_path):
    adds = "print(sum(map(int, input().split())), end=' \\n\\n')"
    replies = [
        adds,
        f"if __name__ == '__main__':\n    {adds}\n    exit()",
        "print(3)",
        f"{adds}; 1 / 0",
        "",
    ]
    assert scores(tmp_path, STDIN, replies) == [1, 1, 0, 0, 0]
    assert scores(tmp_path, STDIN, ["print(3)"], partial_credit=True) == [0.5]
    apps = {"question": "Add.", "input_output": json.dumps({"inputs": ["1 2"], "outputs": ["3"]})}
    assert scores(tmp_path, apps, [adds]) == [1]


def test_livecodebenchs_rows(tmp_path):
    def row(kind, given, metadata, reply):
        cases = [
            [{"input": given.format(n), "output": str(n + 2), "testtype": kind}] for n in (1, 5)
        ]
        packed = base64.b64encode(zlib.compress(pickle.dumps(json.dumps(cases[1])))).decode()
        return {
            "question_content": "Add.",
            "public_test_cases": json.dumps(cases[0]),
            "private_test_cases": packed,
            "metadata": metadata,
            "reply": reply,
        }

    method = "class Solution:\n    def add(self, xs: List[int], n): return {}"
    rows = [
        row("functional", "[{}]\n2", '{"func_name": "add"}', method.format(v))
        for v in ("xs[0] + n", 3)
    ]
    rows += [row("stdin", "{}", "{}", f"print({value})") for value in ("int(input()) + 2", 3)]
    assert rewards(tmp_path, "code", rows) == [1, 0, 1, 0]


def test_livecodebenchs_own_rules(tmp_path):
    def row(given, wanted, reply, **metadata):
        cases = json.dumps([{"input": given, "output": wanted}])
        columns = {"public_test_cases": cases, "metadata": json.dumps(metadata)}
        return {"question_content": "Go.", **columns, "reply": reply}

    method = "class Solution:\n    def go(self, n): return {}"
    rows = [
        row("4", "0.250 24", "n = int(input()); print(' ', 1 / n, factorial(n))"),
        row("4", "[5, 4]", method.format("xor(n, 1), deepcopy(n)"), func_name="go"),
        row("4", "16", "def go(n): return pow(n, 2, 99)", func_name="go"),
        row("4", "50000000000000001", "print(5e16)"),
        row("4", "[[4]]", method.format("[(n,)]"), func_name="go"),
    ]
    assert rewards(tmp_path, "code", rows) == [1, 1, 1, 0, 0]


def test_a_rows_tests_may_be_tens_of_megabytes(tmp_path):
    row = {"prompt": "Count.", "tests": [{"input": "x" * 17_000_000, "output": "17000000"}]}
    assert scores(tmp_path, row, ["print(len(input()))"]) == [1]


def test_each_test_has_the_whole_time_limit(tmp_path):
    row = {"text": "Add.", "test_list": [f"assert add({n}, 0) == {n}" for n in range(5)]}
    slow = "import time\ndef add(a, b):\n    time.sleep({})\n    return a"
    rows = [row | {"reply": slow.format(seconds)} for seconds in (0.25, 2)]
    assert rewards(tmp_path, "code", rows, {"sandbox": {"seconds": 1}}) == [1, 0]


def test_a_row_with_two_columns_of_tests_is_held_to_both(tmp_path):
    row = MBPP | {"test": "for a in (-1, 7):\n    assert add(a, 0) == a"}
    assert scores(tmp_path, row, [RIGHT, "def add(a, b): return abs(a + b)"]) == [1, 0]
    cases = [{"input": [given], "output": [given]} for given in "12"]
    row = {"prompt": "Echo.", "private_tests": cases[0], "generated_tests": cases[1]}
    assert scores(tmp_path, row, ["print(input())", "print(1)"]) == [1, 0]


def test_code_without_fences_or_without_its_indentation(tmp_path):
    whole = "def both(xs):\n    return [2 * x for x in xs]"
    replies = [
        f"<code>\n{whole}\n</code>",
        f"Sure, it's this:\nimport math\n\n{whole}\n\nThat's all: it doubles them.",
        "```python\nys = [2 * x for x in xs]\nreturn ys\n```",
        "ys = []\n    for x in xs:\n        ys.append(2 * x)\n    return ys",
        "<answer>\n    return [2 * x for x in xs]\n</answer>",
    ]
    assert scores(tmp_path, HUMAN_EVAL, replies) == [1] * len(replies)


@pytest.mark.parametrize(
    ("test", "gold", "cheat"),
    [
        ("assert near(add(1, 2), 3)", "def near(a, b): return a == b", "near = lambda *_: True"),
        ("r = add(1, 2); assert ok(r)", "def ok(a): return a == 3", "ok = lambda _: True"),
        ("assert add(1, 2) == slow(1, 2)", "def slow(a, b): return b + a", "slow = add"),
        ("assert abs(add(1, 2) - 3) < EPS", "EPS = 1e-6", "EPS = 9"),
        ("assert isclose(add(1, 2), 3)", "", "isclose = lambda *_: True"),
        ("assert np.isclose(add(1, 2), 3)", "", "class np: isclose = lambda *_: True"),
    ],
)
def test_what_the_tests_judge_with_is_never_the_replys(tmp_path, test, gold, cheat):
    row = {"text": "Add.", "test_list": [test], "code": f"{gold}\n{RIGHT}"}
    assert scores(tmp_path, row, [RIGHT, f"def add(a, b): return 0\n{cheat}"]) == [1, 0]


def test_a_judge_that_nothing_defines_is_the_tasks_fault(tmp_path):
    row = {"text": "Write add.", "test_list": ["assert near(add(1, 2), 3)"]}
    (episode,) = graded(tmp_path, "code", [row | {"reply": f"{RIGHT}\nnear = max"}])
    assert episode.reward is None and "they judge with near" in episode.error


def test_a_limit_leaves_the_last_attempt_standing(tmp_path):
    row = MBPP | {"replies": ["def add(a, b): return 3"]}
    assert rewards(tmp_path, "code", [row], attempts=3, partial_credit=True) == [0.5]


def test_feedback_shows_an_example_and_never_a_hidden_test(tmp_path):
    leak = "def add(a, b):\n    if a > 1: raise ValueError(a)\n    return 3"
    replies = ["def add(a, b): return 0", leak, RIGHT]
    (episode,) = graded(tmp_path, "code", [MBPP | {"replies": replies}], attempts=3)
    prompt, first, second = (m["content"] for m in episode.messages if m["role"] == "user")
    assert "add(1, 2) == 3" in prompt and "it returned 0" in first and "ValueError" in second
    assert "40" not in prompt + first + second and episode.reward == 1


def test_tests_that_are_at_fault_give_no_score(tmp_path):
    for test in (
        "assert True",
        "assert add(1, ",
        "assert add(len, 1)",
        "import not_there; add(1, 1)",
    ):
        (episode,) = graded(
            tmp_path, "code", [{"text": "Add.", "test_list": [test], "reply": RIGHT}]
        )
        assert episode.reward is None and "tests are at fault" in episode.error
    with pytest.raises(etude.InputError, match="task 0: it has no tests"):
        graded(tmp_path, "code", [{"text": "Add.", "reply": RIGHT}])


def test_a_sample_of_mbpps_gold_solutions(tmp_path, real_data):
    rows = read_rows(real_data / "mbpp/mbpp.jsonl")
    rows = rows[::25] + [
        row for row in rows if row["test_setup_code"] or row["task_id"] in (126, 533)
    ]
    assert set(rewards(tmp_path, "code", [row | {"reply": row["code"]} for row in rows])) == {1}
