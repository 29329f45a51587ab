import json
import os
import signal
import subprocess
import sys
import time

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import etude
from etude.skills.skill import BadEdit, Skill
from tests.envs.in_process import cli_in_process  # noqa: F401

THEIRS = """---
name: pdf-forms
# a comment
description: >
  Fill in PDF forms,
  and flatten them.
license: Apache-2.0
metadata:
  version: "1.0"
allowed-tools: Bash(git:*) Read
---

# Forms
Run scripts/fill.py.
"""


@pytest.fixture
def library(tmp_path):
    return etude.Skills(tmp_path / "skills")


def put(library, place, text, encoding="utf-8"):
    (library.path / place).mkdir(parents=True, exist_ok=True)
    (library.path / place / "SKILL.md").write_bytes(text.encode(encoding))


def tree(folder):
    own = (p for p in folder.rglob("*") if p.is_file() and ".etude" not in p.parts)
    return {str(p.relative_to(folder)): p.read_bytes() for p in own}


def names(skills):
    return [skill.name for skill in skills]


@given(st.sampled_from(["a", "no", "007", "1e3", "null", "2024-01-01"]), st.text(), st.text())
def test_any_yaml_reader_gets_back_what_was_written(name, description, content):
    try:
        skill = Skill.new(name, content + "x", description + ": --- #")
    except BadEdit:
        return
    _, head, body = skill.text.split("---", 2)
    assert yaml.safe_load(head) == {"name": name, "description": skill.description}
    assert skill.description.split() == (description + ": --- #").split()
    assert body.strip() == skill.content == (content + "x").replace("\r\n", "\n").strip()


def test_other_tools_skills_are_read_however_they_were_saved(library, caplog):
    put(library, "office/pdf-forms", THEIRS.replace("\n", "\r\n"), "utf-8-sig")
    put(
        library,
        "colon",
        "---\nname: colon\ndescription: Use when: it rains\n---\nStay in.",
        "utf-16",
    )
    put(library, "yes", "---\nname: yes\ndescription: yes\n---")
    put(library, "bare", "# No front matter")
    put(library, "deep", "---\nname: " + "[" * 100_000 + "\n---\n")
    assert {skill.name: skill.description for skill in library.skills()} == {
        "colon": "Use when: it rains",
        "pdf-forms": "Fill in PDF forms, and flatten them.",
        "yes": "yes",
    }
    assert "bare/SKILL.md is left out: it does not begin with front matter" in caplog.text
    with pytest.raises(etude.InputError, match="in the way"):
        library.insert("bare", "New.")


def test_edits_keep_the_rest_of_a_skill_and_are_undone_in_turn(library):
    put(library, "office/pdf-forms", THEIRS)
    (library.path / "office/pdf-forms/fill.py").write_text("print()")
    states = [tree(library.path)]
    for edit in (
        lambda: library.update("pdf-forms", "Ask first."),
        lambda: library.update("pdf-forms", description="Forms."),
        lambda: library.insert("tea", "# Brew for three minutes\nThen pour."),
        lambda: library.delete("pdf-forms"),
    ):
        edit()
        states.append(tree(library.path))
    head = THEIRS.partition("\n# Forms")[0]
    assert states[1]["office/pdf-forms/SKILL.md"].decode() == head + "\nAsk first.\n"
    assert 'description: Forms.\nlicense: Apache-2.0\nmetadata:\n  version: "1.0"' in (
        states[2]["office/pdf-forms/SKILL.md"].decode()
    )
    assert [p.parent.name for p in library.path.rglob("SKILL.md")] == ["tea"]
    assert library.get("tea").description == "Brew for three minutes"
    with pytest.raises(etude.Conflict, match="changed since edit 1"):
        library.undo(1)
    for state in reversed(states[:-1]):
        library.undo()
        assert tree(library.path) == state
    with pytest.raises(etude.InputError, match="no edit to undo"):
        library.undo()
    assert [(e.action, e.undoes) for e in library.history("tea")] == [
        ("insert", None),
        ("delete", 3),
    ]
    library.undo(6)
    assert names(library.skills()) == ["pdf-forms", "tea"]


@pytest.mark.parametrize(
    "name",
    ["../up", "/tmp/x", "a/b", "..", ".etude", "", "A", "a--b", "-a", "a\n", "a\0", "x" * 65],
)
def test_a_name_never_escapes_the_folder(library, tmp_path, name):
    library.insert("kept", "Text.")
    before = tree(tmp_path)
    for edit in (library.insert, library.update, lambda name, _: library.delete(name)):
        with pytest.raises(BadEdit):
            edit(name, "Text.")
    assert tree(tmp_path) == before and len(library.history()) == 1


def test_an_undo_goes_by_place_where_two_skills_have_one_name(library):
    for owner in "ab":
        put(library, f"{owner}/setup", f"---\ndescription: >\n  By {owner}\nhint: [x] [y]\n---\n")
        (library.path / owner / "setup/x.py").write_text(owner)
    before = tree(library.path)
    assert library.delete("setup").description == "By a"
    assert library.undo().action == "insert" and tree(library.path) == before


@pytest.mark.parametrize(
    "content",
    ["---\nname: x\ndescription: Add up\n---\nText.", "```py\nAdd up\n```", "#\n## Add up"],
)
def test_a_description_is_found_in_the_content(library, content):
    skill = library.insert("a", content)
    assert skill.description == "Add up" and skill.text.count("---") == 2
    (file := library.path / "a/SKILL.md").chmod(0o660)
    assert library.update("a", "Take away").description in ("Take away", "Add up")
    assert file.stat().st_mode & 0o777 == 0o660


def test_a_linked_skill_is_read_and_its_own_folder_is_never_changed(library, tmp_path):
    (outside := etude.Skills(tmp_path / "outside")).insert("far", "Away.")
    library.insert("near", "Here.")
    (library.path / "far").symlink_to(outside.path / "far")
    with pytest.raises(BadEdit, match="outside the library"):
        library.update("far", "Changed.")
    library.delete("far")
    assert names(library.skills()) == ["near"] and outside.get("far").content == "Away."
    library.undo()
    assert library.get("far").content == "Away."


def test_a_search_brings_sub_skills_and_sees_others_edits(library):
    assert library.search("tea") == [] and library.prompt("tea") == "" and not library.path.exists()
    library.insert("tea", "Make tea: [[boil]], then [pour](../pour/SKILL.md). [[gone]]")
    library.insert("boil", "Heat water. See [[kettle]].")
    library.insert("kettle", "Descale it, and then [[boil]].")
    library.insert("pour", "Slowly.")
    for i in range(9):
        library.insert(f"coffee-{i}", "Grind beans." + " Beans!" * i)
    assert names(library.search("Some TEA?")) == ["tea", "boil", "pour", "kettle"]
    assert names(library.search("beans")) == [f"coffee-{i}" for i in (8, 7, 6, 5, 4)]
    etude.Skills(library.path).update("pour", "Quickly.")
    put(library, "kettle", "---\ndescription: A jug\n---\nBy hand.")
    put(library, "new", "---\ndescription: Juice\n---\n")
    assert library.prompt("quickly") == "Skill pour:\nQuickly."
    assert names(library.search("jug")) == ["kettle"] and names(library.search("juice")) == ["new"]


def test_dense_and_hybrid_search_rank_as_the_model_does(library, tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel

    from tests.tiny import make_tokenizer

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=272, intermediate_size=8, **shape)).save_pretrained(
        tmp_path / "m"
    )
    make_tokenizer().save_pretrained(tmp_path / "m")
    monkeypatch.setattr("etude.skills.search.MIN_TEXTS_ON_DISK", 4)
    texts = {"a": "zzzz zzzz", "b": "123 456 789", "c": "QQQ!!! ???", "d": "word of the day"}
    for name, text in texts.items():
        library.insert(name, text)
    model = SentenceTransformer(str(tmp_path / "m"))
    near = model.similarity(
        model.encode("zzz word"), model.encode([f"{k}: {v}" for k, v in texts.items()])
    )
    expected = [list(texts)[i] for i in near[0].argsort(descending=True)]
    dense, hybrid = (
        etude.Skills(library.path, retrieval=kind, embedding=str(tmp_path / "m"))
        for kind in ("dense", "hybrid")
    )
    assert names(dense.search("zzz word")) == expected
    assert names(hybrid.search("zzz word")) == ["d", *(name for name in expected if name != "d")]
    assert list((tmp_path / "cache").rglob("*.sqlite"))


WRITER = """
import sys, etude
library, me = etude.Skills(sys.argv[1]), sys.argv[2]
print(flush=True), input()
for i in range(int(sys.argv[3])):
    library.insert(f"{me}-{i}", "Mine.")
    while True:
        try:
            seen = library.get("shared")
            library.update("shared", f"{seen.content}\\n{me}-{i}", seen=seen)
            break
        except etude.Conflict:
            pass
assert "torch" not in sys.modules and library.search("mine")
"""


def writers(library, prefix, count, edits):
    command, pipes = (
        [sys.executable, "-c", WRITER, library.path],
        dict.fromkeys(["stdin", "stdout"], -1),
    )
    own = [subprocess.Popen([*command, f"{prefix}{i}", str(edits)], **pipes) for i in range(count)]
    for process in own:
        process.stdout.readline()
    for process in own:
        process.stdin.write(b"\n")
        process.stdin.close()
        process.stdout.close()
    return own


def assert_history_leads_here(library):
    state = {}
    for number, edit in enumerate(library.history(), 1):
        assert (edit.number, edit.before) == (number, state.get(edit.name))
        state[edit.name] = edit.after
    assert state == {skill.name: skill.text for skill in library.skills()}


def test_eight_processes_editing_one_library_lose_nothing(library):
    library.insert("shared", "Start")
    assert [process.wait() for process in writers(library, "p", 8, 4)] == [0] * 8
    expected = {f"p{i}-{j}" for i in range(8) for j in range(4)}
    assert set(names(library.skills())) == expected | {"shared"}
    assert sorted(library.get("shared").content.split()[1:]) == sorted(expected)
    assert_history_leads_here(library)


def test_writers_that_are_killed_leave_the_library_and_its_history_in_step(library):
    library.insert("shared", "Start")
    for process in writers(library, "p", 4, 10**6):
        time.sleep(0.13)
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
    library.insert("after", "Text.")
    assert_history_leads_here(library)


@pytest.mark.parametrize("made", [False, True])
def test_an_edit_that_was_cut_off_is_recorded_only_if_it_was_made(library, made):
    old = library.insert("a", "Old.")
    library.update("a", "New.")
    history = library.path / ".etude/history.jsonl"
    first, second = history.read_text().splitlines()
    history.write_text(f"{first}\n{second[:30]}")
    history.with_name("pending.json").write_text(json.dumps(json.loads(second)))
    if not made:
        put(library, "a", old.text)
    (fresh := etude.Skills(library.path)).insert("b", "Text.")
    assert len(fresh.history()) == 2 + made
    assert_history_leads_here(fresh)


def test_the_commands(library, cli):
    library.insert("tea", "Brew it.", "About \x20tea")
    library.update("tea", "Steep it.")
    assert cli("skills", "list", "skills").stdout == "tea: About tea\n"
    assert cli("skills", "search", "skills", "steep").stdout == "tea: About tea\n"
    assert "-Brew it.\n      +Steep it." in cli("skills", "history", "skills", "--diff").stdout
    assert "update tea by command line, undoing 2" in cli("skills", "undo", "skills").stdout
    assert cli("skills", "show", "skills", "tea").stdout.endswith("---\n\nBrew it.\n")
    assert "no skill library" in cli("skills", "list", "nowhere", status=2).stderr
