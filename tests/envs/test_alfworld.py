import json
import tarfile

import pytest

from etude.envs.alfworld import MANGLED, readable_names
from tests.envs.grading import graded, read_rows


def test_objects_are_numbered_within_their_kind():
    problem = "Sink_bar__plus_01 Sink_bar__plus_01_bar_SinkBasin Bed_bar__minus_2 Bed_bar__minus_1"
    assert list(readable_names(problem).values()) == ["bed 1", "bed 2", "sink 1", "sinkbasin 1"]


@pytest.mark.alfworld
@pytest.mark.timeout(900)
def test_the_planners_commands_win_a_real_game_of_each_kind(tmp_path, real_data, cli):
    from textworld import EnvInfos
    from textworld.envs.pddl import PddlEnv

    with tarfile.open(real_data / "alfworld/games.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    rows = []
    for row in {
        row["task_type"]: row for row in read_rows(real_data / "alfworld/index.jsonl")
    }.values():
        game, data = (
            PddlEnv(EnvInfos(policy_commands=True)),
            json.loads((tmp_path / row["path"]).read_text()),
        )
        game.load(data)
        names, plan = readable_names(data["pddl_problem"]), game.reset()["policy_commands"]
        commands = [
            MANGLED.sub(lambda found, names=names: names[found[0].lower()], c) for c in plan
        ]
        replies = [
            "Dance.",
            *(f"I think so.\nAction: {c.replace('in/on', 'on')}." for c in commands),
        ]
        rows.append(row | {"replies": replies})
    rows.append(rows[0] | {"replies": rows[0]["replies"][:-1]})
    episodes = graded(tmp_path, "alfworld", rows, games=tmp_path)
    assert [episode.reward for episode in episodes] == [1] * 6 + [0]
    assert not any("_bar_" in message["content"] for e in episodes for message in e.messages)
    assert episodes[0].messages[2]["content"] == "Nothing happens."

    again = graded(tmp_path, "alfworld", rows[::-1], games=tmp_path)  # on engines that were used
    assert [e.messages for e in again[::-1]] == [e.messages for e in episodes]

    (tmp_path / "three.jsonl").write_text("\n".join(map(json.dumps, rows[:3])))
    printed = cli("env", "grade", "alfworld", "three.jsonl", "env.games=.").stdout
    assert [json.loads(line)["reward"] for line in printed.splitlines()] == [1, 1, 1]
