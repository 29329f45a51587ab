import base64
import io
import json

import datasets
import PIL.Image
import pytest

import etude
from etude.chat.tools import result_message
from etude.data.columns import Columns
from etude.envs.workload import read_tasks


def png(colour="red", mode="RGB", size=(4, 2), kind="PNG", **options):
    file = io.BytesIO()
    PIL.Image.new(mode, size, colour).save(file, kind, **options)
    return file.getvalue()


def read(tmp_path, *rows):
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_tasks(tmp_path / "tasks.jsonl", Columns())


def test_every_usual_way_to_give_an_image_gives_the_same_task(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a.png").write_bytes(png())
    url = "data:image/png;base64," + base64.b64encode(png()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    tasks = read(
        tmp_path,
        {"prompt": "What?", "image": "images/a.png"},
        {"prompt": "What?", "Image": "images\\a.png"},
        {"prompt": "<image>What?", "images": [url]},
        {"messages": [{"role": "user", "content": parts}]},
        {
            "prompt": [{"role": "user", "content": "<image>What?"}],
            "images": [{"path": "images/a.png"}],
        },
    )
    stored = datasets.Dataset.from_list(
        [{"prompt": "What?", "image": {"bytes": png(), "path": None}}]
    )
    stored.cast_column("image", datasets.Image()).to_parquet(tmp_path / "tasks.parquet")
    tasks += read_tasks(tmp_path / "tasks.parquet", Columns())
    expected = [{"role": "user", "content": "<image>What?", "images": [etude.Image(png())]}]
    assert [task.messages for task in tasks] == [expected] * 6


def test_a_column_that_names_a_container_is_no_image(tmp_path):
    assert read(tmp_path, {"prompt": "Fix it", "image": "python:3.12"})[0].images == ()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gone.png", "there is no image at"),
        ("text.png", "is not one of PNG"),
        ("http://127.0.0.1/a.png", "not fetched"),
        ("vast.png", "over the limit of 50,000,000 pixels"),
    ],
)
def test_a_bad_image_names_its_row(tmp_path, name, cause):
    (tmp_path / "text.png").write_text("no picture")
    if name == "vast.png":
        (tmp_path / name).write_bytes(png(0, "1", (8000, 8000)))
    with pytest.raises(etude.InputError, match=f"tasks.jsonl, line 1: .*{cause}"):
        read(tmp_path, {"prompt": "What?", "image": name})


def test_an_image_is_shown_as_a_viewer_shows_it():
    assert etude.Image(png((0, 0, 0, 0), "RGBA")).pixels().getpixel((0, 0)) == (255, 255, 255)
    assert etude.Image(png(257 * 100, "I;16")).pixels().getpixel((0, 0)) == (100, 100, 100)
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    assert etude.Image(png(kind="JPEG", exif=turned)).pixels().size == (2, 4)


def test_a_tool_may_return_an_image_among_text():
    image = etude.Image(png())
    assert result_message(["Here:", image, {"zoom": 2}]) == {
        "role": "tool",
        "content": 'Here:<image>{"zoom": 2}',
        "images": [image],
    }
