import pytest

from etude.graders.choices import chosen

OPTIONS = dict.fromkeys("ABCDEFGHIJ", "Other") | {"B": "Both C and D"}
PICKS_B = [
    "Answer: B) Both C and D",
    "B",
    "b.",
    "B) Paris\n\nBecause it is.",
    "Answer: B\n\nOption A is wrong because it is odd.",
    "Answer: B\nI hope this answer I gave helps",
    "The answer is B, I think.",
    "Answer: B and I am sure",
    "I get \\boxed{42}, so\nAnswer: B",
    "Answer: A\nNo, wait. Final answer: **(B)**",
    "The answer is option B. A triangle has three sides.",
    "I pick option B.",
    *(
        f"Answer: {written}"
        for written in ("`B`", '"B"', "b", r"$\mathrm{B}$", r"\boxed{\text{(B)}}")
    ),
]
PICKS_NONE = [
    "",
    "A triangle has sides.",
    "The answer is a prime.",
    "Answer: I do not know.",
    "Answer: Z",
    "A. x or B. y",
    "A. x B. y C. z",
    *(f"Answer: {hedge}" for hedge in ("(A) or (B)", "**A** or **B**", "A B C D", "A; B", "B/A")),
]


@pytest.mark.parametrize("reply", PICKS_B + PICKS_NONE)
def test_the_letter(reply):
    assert chosen(reply, OPTIONS) == ("B" if reply in PICKS_B else None)
