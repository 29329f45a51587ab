"""Multiple-choice questions, as MMLU, MMLU-Pro, ARC and GPQA give them."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from string import ascii_uppercase

from etude.core.env import Action, Env, Step
from etude.core.seeds import derive_seed
from etude.core.task import Message, Task
from etude.data.cells import nested
from etude.data.names import Row, find, is_blank, plain
from etude.graders.choices import chosen


class Choice(Env):
    """Multiple-choice questions. A reply earns 1 if it picks the right letter, and only that."""

    requires = ("prompt", "answer")
    column_names = {"answer": ("correct_answer", "answerkey", "answer", "answer_index")}

    def __init__(self, instruction: str = 'End your reply with "Answer:" and the letter.') -> None:
        self.instruction = instruction

    def validate(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            try:
                _read(task)
            except ValueError as error:
                raise ValueError(f"task {task.id}: {error}") from error

    def reset(self, task: Task) -> list[Message]:
        self.choices, self.gold = _read(task)
        if not isinstance(task.prompt, str):
            return task.messages
        listed = "\n".join(f"{letter}. {choice}" for letter, choice in self.choices.items())
        return task.asking(f"{task.prompt}\n\n{listed}\n\n{self.instruction}".rstrip())

    def solution(self, task: Task) -> str:
        return f"Answer: {_read(task)[1]}"

    def step(self, action: Action) -> Step:
        letter = chosen(action.text, self.choices)
        return Step(
            reward=float(letter == self.gold), done=True, metrics={"answered": bool(letter)}
        )


def choices_of(row: Row) -> dict[str, str]:
    """By letter: from a list, ARC's object, or columns called A, B and so on."""
    listed = find(row, ["choices", "options"]) or [
        *takewhile(lambda value: value is not None, (find(row, [c]) for c in ascii_uppercase))
    ]
    if isinstance(listed := nested(listed), str):
        raise ValueError(f"its choices are not a list: {listed!r:.60}")
    if isinstance(listed, Mapping):
        listed = listed.get("text") or list(listed.values())
    return _lettered(listed)


def _lettered(choices: Sequence[object]) -> dict[str, str]:
    if len(choices) > len(ascii_uppercase):
        raise ValueError("it has more choices than there are letters")
    return {ascii_uppercase[i]: str(choice).strip() for i, choice in enumerate(choices)}


def _read(task: Task) -> tuple[dict[str, str], str]:
    answer = str(task.answer).strip()
    wrong = [
        v
        for k, v in task.row.items()
        if plain(k).startswith("incorrect_answer") and not is_blank(v)
    ]
    if wrong:  # GPQA: the right one has a column of its own, so its place is drawn
        place = derive_seed(str(task.prompt)) % (len(wrong) + 1)
        return _lettered([*wrong[:place], answer, *wrong[place:]]), ascii_uppercase[place]
    if len(choices := choices_of(task.row)) < 2:
        raise ValueError("it needs a list of `choices` or `options`, or columns A, B, C")
    labels = list(map(str, find(task.row, ["choices.label"]) or choices))
    if answer.upper() in labels:
        return choices, ascii_uppercase[labels.index(answer.upper())]
    meant = {letter for letter, choice in choices.items() if choice == answer}
    if answer.isdecimal() and int(answer) < len(choices):
        meant = {ascii_uppercase[int(answer)], *(() if isinstance(task.answer, int) else meant)}
    if len(meant) != 1:
        raise ValueError(
            f"its answer {answer!r} is not clearly one of its choices. Give the letter"
        )
    return choices, meant.pop()
