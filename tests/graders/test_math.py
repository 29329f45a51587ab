import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import psutil
import pytest

from etude.graders.math import MathGrader, shared_grader
from etude.graders.math_answers import gold_answer

RIGHT = [
    ("1/2", "<answer>\n\\frac{1}{2}\n</answer>"),
    ("7", r"\boxed{5} no, \boxed{7}"),
    ("73", "Final Answer: **73**"),
    ("73", "**Answer:** 73 apples, from 2 trees"),
    ("42", "#### 42\n" + "And so on, for 3 more lines. " * 20),
    ("42", "#### 42 " + "and so it goes on " * 30),
    ("42", "#### 1. Set up\nWe add 40 and 2, and get 42."),
    ("Work: 9 * 2 = <<9*2=18>>18\n#### 1,800", "She makes $1,800.00 a day."),
    ("-3", "The answer is \N{MINUS SIGN}3."),
    ("5", "From 10-5 we get 5"),
    ("7", "007"),
    ("1/2", r"\boxed{0.5}"),
    (r"So it is $\boxed{\frac{1}{2}}$.", r"The answer is $\dfrac12$."),
    (r"\frac{1}{3}", r"\boxed{0.3333333}"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"\boxed{(3, \pi/2)}"),
    ("p - q", r"\boxed{-q + p}"),
    (r"3\sqrt{13}", r"That leaves $\sqrt{117}$."),
    (r"90^\circ", r"\boxed{90}"),
    (r"\text{Evelyn}", r"\boxed{Evelyn}"),
    ("5", r"\boxed{x = 5}"),
    ("18", r"\boxed{\$18}"),
    ("25", r"\boxed{25\%}"),
    ("18", "The answer is 9 * 2 = 18 dollars."),
    ("18", "Answer: She sells 9 eggs at $2 each, so she makes $18."),
    ("18", "Answer:\nShe has 16 eggs.\nShe makes 18 dollars."),
    ("18", "Answer:\n1. She has 16 eggs.\n2. She makes 18 dollars."),
    ("18", "Answer:\n18 dollars, over 3 days"),
    ("18", "The answer is therefore $18. That took 3 steps."),
    ("18", r"\boxed{18} (I put it in \boxed{} as asked)"),
    ("-5", "so the profit is -$5 overall"),
    ("2.5", "The answer is 2 1/2 cups"),
    ("2000000", "The answer is 2 million dollars"),
    ("1e-5", r"\boxed{10^{-5}}"),
    ("5", r"\boxed{5 \text{ cm}^2}"),
    (r"5.4 \text{ cents}", r"\boxed{5.4}"),
    ("18", r"\boxed{18 dollars}"),
    ("52_8", r"\boxed{52_{8}}"),
    ("1:00", "It ends at 01:00"),
    ("56", "Seven eights. The answer is:\n\\[\n56\n\\]"),
    (r"\frac{4}{9}", "The chance is\n$$\n\\frac{4}{9}.\n$$"),
    ("12", "It runs for\n\\[ 12 \\text{ laps} \\]"),
    ("1, -6", r"So $x = \boxed{-6}$ or $x = \boxed{1}$."),
    ("1, -6", "One root is \\boxed{1}.\n\nThe other is \\boxed{-6}."),
    (r"We find $\boxed{\sqrt2}$, and also $\boxed{5}$.", r"\boxed{5, \sqrt{2}}"),
    ("8", r"\boxed{8}, and \boxed{8}"),
    ("2,25", r"\boxed{2.25}"),
    ("1.234,5", r"\boxed{1234.5}"),
    ("0,125", r"\boxed{1/8}"),
    ("2,5", r"\boxed{5, 2}"),
    ("($1,200.50)", r"\boxed{-1200.5}"),
    ("64", "Answer: the largest $n$ is 64. We tried 3 others."),
    ("64", "Answer: $n$ is 64"),
    ("64", "So 64 is the largest such $n$."),
    ("x", "Cancelling the 2 reduces it to $x$."),
    ("x+1", "Answer: for every $x$ the value is $x + 1$."),
    ("5", "The answer is 5 when x = 2."),
    ("21 (toy cars)", "The answer is 21 cars."),
    ("8 (km/hour)", r"\boxed{8\ \mathrm{km/h}}"),
    ("16 (m)", "The answer is 16 m."),
    ("6 (cm); 15 (cm)", r"\boxed{15 \text{ cm and } 6 \text{ cm}}"),
    ("2000000", r"\boxed{2 \text{ million}}"),
    ("Mrs. Gray", "The answer is mrs. Gray."),
    ("2.5", "It lasts 2½ days."),
    ("2.5", "The answer is 2 and a half days."),
    ("1.2", r"The answer is 1 \dfrac{1}{5} cups."),
    (r"2\sqrt{3}", r"The answer is 2\sqrt{3} metres."),
    ("2, 6", "The answer is $6$ and $2$."),
    (r"\sqrt{2}, 6", r"The answer is $6$ and $\sqrt2$."),
    ("3.75", "The answer is 3 and 3/4 hours."),
    ("5", "So it covers 5 cm^2."),
    ("30kg", r"\boxed{30}"),
    ("1 200", r"\boxed{1200}"),
    ("0.5", "The answer is 1/2 or 0.5"),
    ("18", "The answer is 18, which is 2 more than 16."),
    ("18", "The answer is $18 a day."),
]
WRONG = [
    ("3 (minutes)", r"\boxed{3 \text{ hours}}"),
    ("5 m", r"\boxed{5 cm}"),
    ("5", r"\boxed{5 millions}"),
    ("10:15", r"\boxed{10:15+7}"),
    ("2", "<answer>\n\\frac{1}{2}\n</answer>"),
    (r"\frac{1}{2^{98}}", r"\boxed{\frac{1}{2^{99}}}"),
    (r"\frac{1}{2^{98}}", r"\frac{1}{2^{99}}"),
    ("0.0000001", r"\boxed{0.0000002}"),
    ("2021", r"\pm 2021"),
    ("2021", r"So it is \pm 2021"),
    ("2021", r"\boxed{\pm 2021}"),
    ("1:00", "12:00"),
    ("1:00 pm", "1:00 am"),
    ("7", r"\boxed{7} no, \boxed{5}"),
    ("7", r"\boxed{7} no, \boxed{5"),
    ("7", r"\boxed{5, 7}"),
    ("7", "The answer is 7 or 8"),
    ("7", "5 6 7"),
    ("3", "So it is -3"),
    ("2", "It comes to 1/2"),
    ("1000000", r"\boxed{1000000.5}"),
    ("2", "The answer is 2pi"),
    ("5:12:13", "5:12:99"),
    ("112:13", "12:13"),
    ("4ab", r"\boxed{4}"),
    ("2h", r"\boxed{2m}"),
    ("2", r"\boxed{2t}"),
    ("52_8", r"\boxed{52_9}"),
    ("5", r"\boxed{2 3}"),
    ("9", "The chance is\n\\[\n\\frac{4}{9}\n\\]"),
    ("-6", r"$\boxed{1}$ or $\boxed{-6}$"),
    (r"We find $\boxed{1}$, and also $\boxed{5}$.", r"\boxed{5}"),
    ("1, -6", r"\boxed{1}, \boxed{-6}, \boxed{2}"),
    ("(8)", r"\boxed{8}"),
    ("1,250", r"\boxed{1.25}"),
    ("21 (toy cars)", r"\boxed{22 \text{ toy cars}}"),
    ("45; 45; 90", r"\boxed{45, 90}"),
    ("2", r"\boxed{2 \text{ million}}"),
    ("2", r"\boxed{2 \text{ or more}}"),
    ("2m", r"\boxed{2}"),
    ("2", "It lasts 2½ days."),
    ("1", r"The answer is 1 \frac{1}{5} cups."),
    ("5", r"It takes 1\frac{1}{5} cups."),
    ("2", r"The answer is 2\sqrt{3} metres."),
    ("2", "The answer is 2 + x metres."),
    ("6", "The answer is 6 cats and 2 dogs."),
    ("6", "The answer is $6$ and $2$."),
    ("2", "So it is 6 or 2."),
    ("2", "The roots are x = 6 and x = 2."),
    ("6", "The answer is 6 to 8, as shown."),
    ("2", r"That gives \sqrt{2} metres"),
    ("Yes", "The answer is yes or no."),
    ("7", ""),
    ("7", "{" * 100_000),
    ("7", r"\boxed{" + "1" * 100_000 + "}"),
]


@pytest.mark.parametrize(
    ("gold", "reply", "reward"),
    [(*case, 1) for case in RIGHT] + [(*case, 0) for case in WRONG],
    ids=lambda value: str(value)[:30],
)
def test_grades(gold, reply, reward):
    assert shared_grader().grade(reply, gold) == reward


def test_answers_that_never_finish_cost_the_others_nothing():
    before = set(psutil.Process().children())
    grader = MathGrader(workers=2, seconds=1.0)
    replies = [r"\boxed{9^{9^{9^{9}}}}"] * 3 + [r"\boxed{\sqrt{49}}"] * 200
    with ThreadPoolExecutor(32) as threads:
        assert list(threads.map(grader.grade, replies, ["7"] * 203)) == [0] * 3 + [1] * 200
    grader.close()
    assert set(psutil.Process().children()) == before


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_gsm8ks_own_solutions_score_and_their_neighbours_do_not(real_data):
    golds = [row["answer"] for row in rows(real_data / "gsm8k" / "test.jsonl")]
    assert [gold for gold in golds if not shared_grader().grade(gold, gold)] == []
    for gold, other in pairwise(golds):
        same = gold_answer(gold).replace(",", "") == gold_answer(other).replace(",", "")
        assert shared_grader().grade(other, gold) == same


def test_maths_own_solutions_score_and_their_neighbours_do_not(real_data):
    problems = rows(real_data / "math500" / "test.jsonl")
    grade = shared_grader().grade
    assert [p["answer"] for p in problems if not grade(p["solution"], p["answer"])] == []
    for problem, other in pairwise(problems):
        same = problem["answer"].removeprefix("x=") == other["answer"].removeprefix("x=")
        assert grade(other["solution"], problem["solution"]) == same, other["answer"]
