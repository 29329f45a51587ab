import pytest

from etude.graders.choices import chosen

OPTIONS = dict.fromkeys("ABCDEFGHIJ", "Other") | {"B": "Both C and D", "E": "Iron", "F": "Tin"}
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
    "Answer: B. It is caused by C. difficile in the gut.",
    "The answer is (B). Options E and F are wrong.",
    "The answer is B because E or F would rust.",
    "The answer is (B). Vitamins A and E dissolve in fat.",
    "So \\boxed{E = mc^2}, and the answer is B.",
    "The answer is B, as \\boxed{I \\propto V}.",
    "The energy is \\boxed{E}.\nAnswer: B",
    "It is not (E) Iron. That leaves (B) both C and D.",
    "E. Iron\nF. Tin\n\nOf all these, the best is:\n\n**B. Both C and D**",
    "The answer is (B).\n\nQuestion:\nWhich rusts?\nAnswer: The answer is (E).",
    "The best is Both C and D (B).",
    "Answer: B\n\\boxed{E/c}",
    "Question: Which?\nAnswer: B",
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
    "\\boxed{E} or \\boxed{F}",
    "\\boxed{E = mc^2}",
    "It is (E) Iron or (F) Tin.",
    "It may be option E or F.",
    "It is not (E) Iron.",
    "Option E is wrong.",
    "Answer: E. Or maybe F.",
    "Answer: E) Iron F) Tin",
    "Answer:\nE. Iron\nF. Tin",
    "Consider:\n\nE. Iron\n\nF. Tin",
    *(f"Answer: {hedge}" for hedge in ("(A) or (B)", "**A** or **B**", "A B C D", "A; B", "B/A")),
]


@pytest.mark.parametrize("reply", PICKS_B + PICKS_NONE)
def test_the_letter(reply):
    assert chosen(reply, OPTIONS) == ("B" if reply in PICKS_B else None)
