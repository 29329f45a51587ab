import datetime
import gzip
import json
import zipfile

import datasets
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

import etude
from etude.data import limits
from etude.data.columns import Columns
from etude.data.tasks import hold_out
from etude.envs.config import EnvConfig
from etude.envs.workload import Overrides, load_workload, read_tasks

TASKS = [(0, "Café, or tea?", "007"), (1, 'Say "half";\nbe brief', "1/2")]
ROWS = [{"prompt": prompt, "answer": answer} for _, prompt, answer in TASKS]
CSV = 'prompt,answer\n"Café, or tea?",007\n"Say ""half"";\nbe brief",1/2\n'
SEMICOLONS = 'prompt;answer\nCafé, or tea?;007\n"Say ""half"";\nbe brief";1/2\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(data, **named):
    return [
        (t.id, t.prompt, t.answer) for t in read_tasks(data, Columns(named, ["prompt", "answer"]))
    ]


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL)], ids=["csv", "jsonl"]
)
def test_any_usual_encoding_and_line_end(tmp_path, name, text, encoding, newline):
    assert read(saved(tmp_path, name, text.replace("\n", newline).encode(encoding))) == TASKS


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "3 × 4?"),
        ("cp1251", "Сколько будет дважды два?"),
        ("cp1250", "Kolik měsíců má přestupný rok?"),
        ("mac_roman", "Où est la forêt?"),
        ("gbk", "一加一等于几"),
        ("shift_jis", "日本の首都はどこですか"),
    ],
)
def test_a_code_page_is_read_and_named_in_a_notice(tmp_path, caplog, encoding, text):
    path = saved(tmp_path, "a.csv", f"prompt,answer\n{text},2\n".encode(encoding))
    assert read(path) == [(0, text, "2")] and text[:3] in caplog.text


@pytest.mark.parametrize(
    "text",
    ["1+AGE-2 +ZeVnLIqe-", "~{<:Ky2;S{#~}", "\x1b$B$3$s\x1b(B \\ ~", "a " * 150_000 + "é"],
    ids=["like utf-7", "like hz", "like iso-2022", "late accent"],
)
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path, caplog, text):
    assert read(saved(tmp_path, "a.csv", f"prompt,answer\n{text},2\n")) == [(0, text, "2")]
    assert not caplog.text


def test_the_user_may_name_the_encoding(tmp_path, caplog):
    data = str(saved(tmp_path, "a.csv", "prompt,answer\nGröße?,½\n".encode("cp850")))
    workload = load_workload(EnvConfig(name="qa", data=data, eval_data=data, encoding="cp850"))
    assert [(t.prompt, t.answer) for t in workload.train + workload.eval] == [("Größe?", "½")] * 2
    assert "UTF-8" not in caplog.text
    with pytest.raises(etude.InputError, match="not text in utf-8"):
        load_workload(EnvConfig(name="qa", data=data, encoding="utf-8"))
    with pytest.raises(ValueError, match="'hex' is not an encoding"):
        EnvConfig(name="qa", encoding="hex")


def test_a_gzip_file_is_unpacked_within_the_limit(tmp_path, monkeypatch):
    path = saved(tmp_path, "a.csv.gz", gzip.compress((CSV + "\n" * 999).encode()))
    assert read(path) == read(tmp_path) == TASKS
    saved(tmp_path, "a.csv", CSV)
    assert read(tmp_path) == TASKS
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 500)
    with pytest.raises(etude.InputError, match="unpacked, is"):
        read(path)


LAYOUTS = {
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "My questions, spring term\n\nExported,today,by,me\n" + CSV,
    "padded-title.CSV": "Prompt;\n;\n" + SEMICOLONS + ";\n\n",
    "blank-rows.csv": CSV.replace("007\n", "007\n\n,\n  \n"),
    "header-again.csv": CSV.replace("007\n", "007\nprompt,answer\n"),
    "names.csv": CSV.replace("prompt,answer", " Question ,GROUND TRUTH"),
    "spaces.csv": CSV.replace("prompt,", "prompt, ").replace('",', '", '),
    "trailing.csv": CSV.replace("answer\n", "answer,\n").replace("007\n", "007,\n"),
    "tabs.tsv": SEMICOLONS.replace("t;a", "t\ta").replace("?;", "?\t").replace('f";1', 'f"\t1'),
    "gaps.jsonl": "\n" + JSONL.replace("}\n", "}\n\n").rstrip(),
    "list.json": json.dumps(ROWS, indent=2),
    "list.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "case.jsonl": JSONL.replace('"prompt"', '"Problem"').replace('"answer"', '"Solution"'),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_usual_layout(tmp_path, name):
    assert read(saved(tmp_path, name, LAYOUTS[name])) == TASKS


def test_tab_separated_text_may_hold_bare_quotes(tmp_path):
    assert read(saved(tmp_path, "a.tsv", 'prompt\tanswer\n"Hi" means?\tx\n')) == [
        (0, '"Hi" means?', "x")
    ]


def test_a_line_separator_inside_a_string_does_not_split_a_row(tmp_path):
    assert read(saved(tmp_path, "a.jsonl", '{"prompt": "a\u2028b", "answer": 1}')) == [
        (0, "a\u2028b", 1)
    ]


FAULTS = {
    "extra.csv": ("prompt,answer\nfine,1\none, two,3\n", "line 3 has more cells"),
    "open-quote.csv": ('prompt,answer\nfine,1\n"oops,2\nnext,3\n', "line 3: a quoted cell"),
    "twice.csv": ("prompt,answer,Answer\na,1,2\n", "two columns are called 'answer'"),
    "no-answer.csv": ("prompt,answer\na,1\nb,\n", "line 3 has no answer: its 'answer' is empty"),
    "no-prompt.csv": ("text,answer\na,1\n", "no prompt column. It has: text, answer"),
    "header-only.csv": ("prompt,answer\n", "no tasks"),
    "empty.jsonl": ("", "no tasks"),
    "cut.jsonl": (JSONL + '{"prompt": "a', "line 3, column 12: not valid JSON"),
    "scalar.jsonl": (JSONL + "5\n", "line 3 should be an object"),
    "twice.jsonl": ('{"prompt": "a", "answer": 1, "answer": 2}', "'answer' is given twice"),
    "role.jsonl": ('{"prompt": [{"role": "robot", "content": "a"}], "answer": 1}', "'robot'"),
    "deep.jsonl": ("[" * 200_000, "nested deeper than the limit of 32"),
    "deepish.jsonl": ('{"prompt": "a", "answer": ' + "[" * 40 + "]" * 40 + "}", "nested deeper"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "not a whole gzip file"),
    "binary.csv": (b"PK\x03\x04" + bytes(40) + b"a", "not a text file|is not utf"),
    "nul.csv": (CSV + "a\0b,1\n", "line 5 holds a NUL byte"),
    "fake.xlsx": (CSV, "not a readable xlsx"),
    "fake.parquet": (CSV, "not a readable Parquet"),
    "notes.docx": (CSV, "not a kind of file"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_names_the_file_the_row_and_the_cause(tmp_path, name):
    content, message = FAULTS[name]
    with pytest.raises(etude.InputError, match=message) as caught:
        read(saved(tmp_path, name, content))
    assert name in str(caught.value)


def test_input_past_a_limit_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(etude.InputError, match="over the limit of 1 GiB"):
        read(tmp_path / "huge.jsonl")
    with pytest.raises(etude.InputError, match="line 2 is over the limit"):
        read(
            saved(
                tmp_path, "a.csv", "prompt,answer\n" + "x" * (limits.MAX_ROW_CHARACTERS + 1) + ",1"
            )
        )
    monkeypatch.setattr(limits, "MAX_ROWS", 1)
    with pytest.raises(etude.InputError, match="over 1 rows"):
        read(ROWS)


def workbook(folder, cells):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Tasks")
    for row in (["Quiz"], [], [None, "Question", "Answer"]):
        sheet.append(row)
    for value, style in cells:
        sheet.append([None, "q", value])
        sheet.cell(sheet.max_row, 3).number_format = style
    book.save(folder / "a.xlsx")
    return folder / "a.xlsx"


def test_a_spreadsheets_cells_are_read_as_typed(tmp_path):
    shown = {
        "007": (7, "000"),
        "0042": ("0042", "@"),
        "1/2": (0.5, "# ?/?"),
        "12": (12.0, "General"),
        "0.3": (0.1 + 0.2, "General"),
        "2.50": (2.5, "0.00"),
        "2.567": (2.567, "0.00"),
        "7%": (0.07, "0%"),
        "TRUE": (True, "General"),
        "2024-03-05": (datetime.datetime(2024, 3, 5), "dd/mm/yyyy"),
        "1:00": (datetime.time(1), "h:mm"),
    }
    assert [answer for _, _, answer in read(workbook(tmp_path, shown.values()))] == list(shown)


@pytest.mark.parametrize(
    ("name", "change", "answer"),
    [
        ("other.xml", (b"", b""), "7%"),
        ("styles.xml", (b"<patternFill", b'<patternFill glow="1"'), "7%"),
        (None, (b"", b""), "0.07"),
    ],
    ids=["moved", "unknown attribute", "missing"],
)
def test_a_workbook_with_styles_that_openpyxl_does_not_expect(tmp_path, name, change, answer):
    with (
        zipfile.ZipFile(workbook(tmp_path, [(0.07, "0.0000%")])) as given,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w") as changed,
    ):
        for entry in given.namelist():
            data = given.read(entry)
            if entry != "xl/styles.xml":
                changed.writestr(entry, data.replace(b"styles.xml", str(name).encode()))
            elif name:
                changed.writestr(f"xl/{name}", data.replace(*change))
    assert read(tmp_path / "b.xlsx") == [(0, "q", answer)]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ((datetime.datetime(2024, 1, 2), "d-mmm"), "makes of 1/2"),
        (("=1+1", "General"), "has no value"),
    ],
)
def test_a_cell_that_lost_what_was_typed_is_refused(tmp_path, cell, message):
    with pytest.raises(etude.InputError, match=f"sheet 'Tasks', row 4: .*{message}"):
        read(workbook(tmp_path, [cell]))


@pytest.mark.parametrize("key", ["reward_model", "reward_spec"])
def test_verls_and_skyrls_parquet(tmp_path, key):
    chat = [{"role": "user", "content": "1+1?"}]
    rows = [{"prompt": chat, key: {"style": "rule", "ground_truth": "2"}, "extra_info": {"n": 1}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [(0, chat, "2")]


def test_rows_of_differing_shape_keep_their_own_fields(tmp_path):
    chat = [{"role": "user", "content": "b"}]
    rows = [{"prompt": "a", "answer": 0, "x": [1]}, {"ID": "k", "messages": chat, "Answer": "007"}]
    tasks = read_tasks(saved(tmp_path, "a.json", json.dumps(rows)), Columns())
    assert [dict(task) for task in tasks] == rows
    assert [(t["id"], t["prompt"], t["answer"]) for t in tasks] == [(0, "a", 0), ("k", chat, "007")]
    with pytest.raises(KeyError, match="it has prompt, answer, x"):
        tasks[0]["y"]


def test_a_worked_chats_last_reply_is_the_answer_and_is_not_shown():
    chat = [{"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "2"}]
    assert read([{"messages": chat}]) == [(0, chat[:1], "2")]


def test_a_chats_tool_calls_may_have_their_arguments_as_json_text():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    chat = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2"},
    ]
    ((_, prompt, _),) = read([{"messages": chat, "answer": 2}])
    assert prompt[0]["tool_calls"][0]["function"]["arguments"] == {"x": 1}


def test_columns_can_be_named(tmp_path):
    path = saved(tmp_path, "a.csv", "Quiz\nFrage,Antwort,answer\nq,right,wrong\n")
    assert read(path, prompt="frage", answer="Antwort") == [(0, "q", "right")]
    with pytest.raises(etude.InputError, match="Did you mean 'Frage'"):
        read(path, prompt="Fragen")


def test_objects_in_memory_and_a_saved_data_set(tmp_path):
    rows = datasets.Dataset.from_list(ROWS)
    rows.save_to_disk(tmp_path / "saved")
    assert read(ROWS) == read(rows) == read(rows.to_pandas()) == read(tmp_path / "saved") == TASKS


def test_a_folder_is_its_files_in_order_and_its_test_file_is_never_trained_on(tmp_path):
    for name in ("b.csv", "a.csv", "test.csv", ".hidden.csv", "notes.md"):
        saved(tmp_path, name, f"prompt,answer\n{name},1\n")
    workload = load_workload(EnvConfig(name="qa", data=str(tmp_path)))
    assert [task.prompt for task in workload.train] == ["a.csv", "b.csv"]
    assert [task.prompt for task in workload.eval] == ["test.csv"]


def test_a_data_sets_own_splits_are_used_and_an_overlap_is_not_trained_on(caplog):
    splits = {"train": ROWS, "validation": ROWS[:1], "test": ROWS[1:]}
    splits = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    workload = load_workload(EnvConfig(name="qa"), Overrides(data=splits))
    assert (len(workload.train), [task.answer for task in workload.eval]) == (1, ["007"])
    assert "1 of the 2 training tasks are also evaluation tasks" in caplog.text


def test_a_hub_name_goes_to_the_datasets_library(tmp_path, monkeypatch):
    with pytest.raises(etude.InputError, match="could not be loaded as a hub data set"):
        read("nobody/nothing:main")
    # The library takes a folder at the same relative path for the hub's repository.
    repository = tmp_path / "owner" / "quiz"
    repository.mkdir(parents=True)
    saved(repository, "test.jsonl", JSONL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    assert read("owner/quiz:default:test[1:]") == [(0, *TASKS[1][1:])]


def test_a_held_out_share_is_stable_as_rows_come_and_keeps_repeats_together():
    tasks = [etude.Task(i, f"question {i % 500}") for i in range(1000)]
    train, held_out = hold_out(tasks, 0.2)
    assert 150 < len(held_out) < 250
    assert not {task.prompt for task in train} & {task.prompt for task in held_out}
    assert [t.id for t in hold_out(tasks[:300], 0.2)[1]] == [t.id for t in held_out if t.id < 300]


def test_what_pandas_holds_and_writes_keeps_its_lists(tmp_path):
    import pandas

    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "It's hot?"}]
    (frame := pandas.DataFrame([{"prompt": chat, "answer": "Yes"}])).to_parquet(
        tmp_path / "a.parquet"
    )
    with_arrays = pandas.read_parquet(tmp_path / "a.parquet")
    for name, table in (("lists.csv", frame), ("arrays.csv", with_arrays)):
        table.to_csv(tmp_path / name, index=False)
        assert read(tmp_path / name) == read(table) == [(0, chat, "Yes")]


def test_a_percent_sign_that_is_only_written_multiplies_nothing(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["prompt", "answer"])
    for row, (value, style) in enumerate([(0.5, "0%"), (50, '0"%"'), (50, r"0\%")], 2):
        book.active.append(["Half?", value])
        book.active.cell(row, 2).number_format = style
    book.save(tmp_path / "a.xlsx")
    assert [answer for *_, answer in read(tmp_path / "a.xlsx")] == ["50%"] * 3
