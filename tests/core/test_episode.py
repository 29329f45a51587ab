"""The episode codec, and how turns are laid out in branches."""

import json

import PIL.Image
import pytest

import etude
from etude.service import wire
from etude.system.files import to_json

IMAGE = etude.Image(PIL.Image.new("RGB", (2, 2), "red"))


def turn(role="agent"):
    return etude.Turn(role, "default", "Red.", "stop", logprobs=[-0.5], versions=[3], message=1)


def sample():
    question = {"role": "user", "content": "<image>Which colour?", "images": [IMAGE]}
    messages = [question, {"role": "assistant", "content": "Red."}]
    episode = etude.Episode(7, {"agent": 0.5}, conversations={"agent": messages}, part="a")
    episode.add_turn(turn(), [1, 2], [3])
    return episode


def test_a_turn_extends_its_roles_branch_only_if_its_context_does():
    episode = etude.Episode(0, {"agent": 0, "other": 0})
    episode.add_turn(turn(), [1, 2], [3])
    episode.add_turn(turn("other"), [1, 2, 3], [4])
    episode.add_turn(turn(), (1, 2, 3, 5), [6])
    episode.add_turn(turn(), [1, 9, 3, 5, 6, 7], [8])
    episode.add_turn(turn(), [1, 9], [3])
    assert episode.branches == [[1, 2, 3, 5, 6], [1, 2, 3, 4], [1, 9, 3, 5, 6, 7, 8], [1, 9, 3]]
    spans = [(t.branch, t.start, t.end) for t in episode.turns]
    assert spans == [(0, 2, 3), (1, 3, 4), (0, 4, 5), (2, 6, 7), (3, 2, 3)]


def test_an_episode_comes_back_from_a_run_folder_and_from_a_peer(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / IMAGE.name).write_bytes(IMAGE.data())
    line = json.loads(to_json(sample().record()))
    assert line["messages"][0]["images"] == [f"images/{IMAGE.name}"]
    assert etude.Episode.from_record(line, "agent", tmp_path) == sample()
    inline = json.loads(json.dumps(sample().record(inline=True)))
    assert etude.Episode.from_record(inline) == sample()
    assert wire.read_episodes(wire.loads(wire.dumps([sample()]))) == [sample()]


def test_a_peers_episode_can_name_no_file(tmp_path):
    path = tmp_path / "private.png"
    path.write_bytes(IMAGE.data())
    part = {"type": "image_url", "image_url": {"url": str(path)}}
    for change in ({"images": [str(path)]}, {"images": [{"path": str(path)}]}, {"content": [part]}):
        record = sample().record(inline=True)
        record["conversations"]["agent"][0] |= change
        with pytest.raises(ValueError, match=r"data URL|must be text"):
            etude.Episode.from_record(record)


@pytest.mark.parametrize(
    "change",
    [
        {"branches": [["a"]]},
        {"turns": [turn().record() | {"end": "far"}]},
        {"turns": [{"role": "agent"}]},
        {"conversations": []},
    ],
)
def test_the_service_checks_the_types_in_a_clients_episode(change):
    with pytest.raises(ValueError):
        wire.read_episodes([sample().record(inline=True) | change])
