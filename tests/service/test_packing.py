"""What an upload holds."""

import io
import math
import pickle
import zipfile
from types import SimpleNamespace

import etude
from etude.service import wire
from etude.service.client import local
from etude.service.client.packing import JobPacker, UploadFiles
from etude.service.jobs.lease import TaskIndex


def test_what_git_ignores_stays_home_unless_it_is_named(tmp_path):
    texts = {
        ".git/HEAD": "",
        ".gitignore": "*.json\nmine/\nreward.py\n",
        "mine/.gitignore": "!words.json\ncache/\n",
    }
    others = ("reward.py", "helper.py", "credentials.json", "words.json", "cache/a", "lib/key.json")
    for name, text in (texts | {f"mine/{name}": "" for name in others}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    files = UploadFiles(runs_code=True)
    files.add_code(f"{tmp_path}/mine/reward.py:reward")
    files.write(upload := io.BytesIO(), 1e6)
    sent = [name.removeprefix("0/mine/") for name in zipfile.ZipFile(upload).namelist()]
    assert sent == ["helper.py", "reward.py", "words.json"]


def test_a_rows_bytes_arrive():
    task = etude.Task(id=1, prompt="Go", row={"blob": b"\x00\xff", "more": [b""]})
    assert wire.read_task(wire.dumps(task), "It").row == task.row


def test_code_has_the_same_place_in_the_upload_in_every_process(tmp_path):
    algorithm = {}
    for key in ("loss", "advantage"):
        (tmp_path / key).mkdir()
        algorithm[key] = f"{tmp_path}/{key}/code.py:f"
    recipe, workload = local.load("qa", {"data": [{"prompt": "Q", "answer": "A"}]})
    packed = JobPacker(True, recipe.changed(algorithm=algorithm), workload, False)
    packed.recipe.model_fields_set.add("algorithm")
    table = packed.table()["algorithm"]
    assert (table["advantage"], table["loss"]) == ("0/advantage/code.py:f", "1/loss/code.py:f")


def test_a_copy_of_a_task_is_found_among_tasks_with_its_id():
    tasks = [etude.Task(id, prompt, row={"x": math.nan}) for id, prompt in enumerate("ab")]
    held_out = [etude.Task(0, "c", row={"x": math.nan})]
    part = SimpleNamespace(name=None, train=tasks, eval=held_out)
    index = TaskIndex(SimpleNamespace(parts=[part]))
    copies = pickle.loads(pickle.dumps(tasks + held_out))
    assert [index.position(None, task) for task in copies] == [0, 1, 2]
