"""`etude skills`: looking at a library, and filling one."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from etude.cli.common import Overrides, RecipeName, is_override, prints_to_stderr, recipe_from
from etude.core.errors import InputError
from etude.core.paths import expanded
from etude.system.text import printable

if TYPE_CHECKING:
    from etude.skills.api import Skills
    from etude.skills.history import Edit
    from etude.skills.skill import Skill

app = typer.Typer(help="Work on skill libraries.", no_args_is_help=True, rich_markup_mode=None)

Library = Annotated[Path, typer.Argument(help="A folder of skills.")]
NewFile = Annotated[Path, typer.Argument(help="A new .jsonl file.")]
Retrieval = Literal["bm25", "dense", "hybrid"]


def _open(path: Path, retrieval: Retrieval = "bm25") -> "Skills":
    from etude.skills.api import Skills

    if not expanded(path).exists():
        raise InputError(f"There is no skill library at {path}.")
    return Skills(path, retrieval=retrieval, by="command line")


def _print_lines(skills: list["Skill"]) -> None:
    for skill in skills:
        print(printable(f"{skill.name}: {' '.join(skill.description.split())}"))


def _line(edit: "Edit") -> str:
    notes = f" by {edit.by}" if edit.by else ""
    if edit.undoes:
        notes += f", undoing {edit.undoes}"
    return printable(f"{edit.number:>4}  {edit.time}  {edit.action} {edit.name}{notes}")


@app.command("list")
def list_skills(library: Library) -> None:
    """Print each skill's name and description."""
    _print_lines(_open(library).skills())


@app.command()
def search(
    library: Library,
    query: str,
    top: Annotated[int, typer.Option(min=1, help="Besides their sub-skills.")] = 5,
    retrieval: Retrieval = "bm25",
) -> None:
    """Print the skills that a task would be shown, best first."""
    _print_lines(_open(library, retrieval).search(query, top))


@app.command()
def show(library: Library, name: str) -> None:
    """Print a skill's file."""
    print(printable(_open(library).get(name).text.rstrip("\n")))


@app.command()
def history(
    library: Library,
    name: Annotated[str | None, typer.Argument(help="Only this skill's.")] = None,
    diff: Annotated[bool, typer.Option("--diff", help="Show what each edit changed.")] = False,
) -> None:
    """Print the edits, oldest first."""
    from difflib import unified_diff

    for edit in _open(library).history(name):
        print(_line(edit))
        if diff:
            before, after = ((text or "").splitlines() for text in (edit.before, edit.after))
            for line in list(unified_diff(before, after, lineterm=""))[2:]:
                print(printable(f"      {line}"))


@app.command()
def undo(
    library: Library,
    number: Annotated[int | None, typer.Argument(min=1, help="Default: the last.")] = None,
) -> None:
    """Take an edit back."""
    print(_line(_open(library).undo(number)))


@app.command()
def learn(
    library: Library,
    recipe: Annotated[str | None, typer.Argument(help="Its [model] is the curator.")] = None,
    overrides: Overrides = None,
    episodes: Annotated[
        Path | None, typer.Option(help="A run or chat logs. Default: play the recipe's tasks.")
    ] = None,
) -> None:
    """Let a curator edit a library after each task or recorded chat."""
    from etude.tools import curate

    if recipe is None or is_override(recipe):
        settings = ["rollout.max_tokens=1024", *filter(None, [recipe]), *(overrides or ())]
        recipe, overrides = "chat", settings
    checked = recipe_from(recipe, overrides)
    with prints_to_stderr():
        played = curate.learn(checked, expanded(library), episodes)
    edits = [e for episode in played for turn in episode.turns for e in turn.info.get("edits", ())]
    made = Counter("invalid" if "error" in edit else edit["tool"] for edit in edits)
    counts = [f"{made[f'{verb}_skill']} {verb}s" for verb in ("insert", "update", "delete")]
    counts += [f"{made['invalid']} invalid calls"]
    failed = sum(episode.error is not None or episode.truncated for episode in played)
    cut_short = f"; {failed} of {len(played)} were cut short" if failed else ""
    print(", ".join(counts) + cut_short)


@app.command()
def examples(
    recipe: RecipeName,
    dest: NewFile,
    overrides: Overrides = None,
    streams: Annotated[int | None, typer.Option(min=1, help="Default: all.")] = None,
) -> None:
    """Write a curator's turns, to warm another up by SFT."""
    from etude.tools.curate import write_examples

    print(
        f"Wrote {write_examples(recipe_from(recipe, overrides), dest, streams):,} chats to {dest}"
    )


@app.command()
def label(recipe: RecipeName, dest: NewFile, overrides: Overrides = None) -> None:
    """Label a recipe's tasks, to group them by. Its model gives each its `attributes`."""
    from etude.tools.curate import write_labels

    print(f"Wrote {write_labels(recipe_from(recipe, overrides), dest):,} tasks to {dest}")
