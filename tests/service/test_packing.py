"""What an upload holds."""

import io
import zipfile

import etude
from etude.service import wire
from etude.service.client.packing import UploadFiles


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
    files._code(f"{tmp_path}/mine/reward.py:reward")
    files.write(upload := io.BytesIO(), 1e6)
    sent = [name.removeprefix("0/mine/") for name in zipfile.ZipFile(upload).namelist()]
    assert sent == ["helper.py", "reward.py", "words.json"]


def test_a_rows_bytes_arrive():
    task = etude.Task(id=1, prompt="Go", row={"blob": b"\x00\xff", "more": [b""]})
    assert wire.read_task(wire.dumps(task), "It").row == task.row
