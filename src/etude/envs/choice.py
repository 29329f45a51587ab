"""Multiple-choice questions, as MMLU, MMLU-Pro, ARC and GPQA give them."""

from collections.abc import Sequence
from string import ascii_uppercase

from etude.core.env import Action, Env, Step
from etude.core.seeds import derive_seed
from etude.core.task import Message, Task
from etude.data.cells import is_blank, plain
from etude.data.choices import COLUMNS, choices_of, lettered, right_letter, shown
from etude.graders.choices import chosen


class Choice(Env):
    """Multiple-choice questions. A reply earns 1 if it picks the right letter, and only that."""

    requires = ("prompt", "answer")
    column_names = {"answer": ("correct_answer", "answerkey", "answer", "answer_index")}
    reads = COLUMNS

    def __init__(self, instruction: str = 'End your reply with "Answer:" and the letter.') -> None:
        self.instruction = instruction

    def validate(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            try:
                _choices_and_gold(task)
            except ValueError as error:
                raise ValueError(f"task {task.id}: {error}") from error

    def reset(self, task: Task) -> list[Message]:
        self.choices, self.gold = _choices_and_gold(task)
        ending = f"\n\n{shown(self.choices)}\n\n{self.instruction}".rstrip()
        if isinstance(task.prompt, str):
            return task.asking(task.prompt + ending)
        messages = task.messages
        text = "\n".join(message["content"] for message in messages)
        user_messages = [message for message in messages if message["role"] == "user"]
        if user_messages and not all(choice in text for choice in self.choices.values()):
            user_messages[-1]["content"] += ending
        return messages

    def solution(self, task: Task) -> str:
        return f"Answer: {_choices_and_gold(task)[1]}"

    def step(self, action: Action) -> Step:
        letter = chosen(action.text, self.choices)
        return Step(
            reward=float(letter == self.gold), done=True, metrics={"answered": bool(letter)}
        )


def _choices_and_gold(task: Task) -> tuple[dict[str, str], str]:
    wrong = [
        v
        for k, v in task.row.items()
        if plain(k).startswith("incorrect_answer") and not is_blank(v)
    ]
    if wrong:  # GPQA: the right one has a column of its own, so its place is drawn
        index = derive_seed(str(task.prompt)) % (len(wrong) + 1)
        return lettered([*wrong[:index], task.answer, *wrong[index:]]), ascii_uppercase[index]
    choices = choices_of(task.row)
    if len(choices) < 2:
        raise ValueError("it needs a list of `choices` or `options`, or columns A, B, C")
    return choices, right_letter(task.row, choices, task.answer)
