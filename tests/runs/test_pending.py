import PIL.Image

import etude
from etude.runs.folder import RunFolder
from etude.runs.pending import PendingEpisodes
from tests.algorithms.episodes import episode


def test_only_whole_episodes_from_saved_weights_come_back(tmp_path):
    folder, key = RunFolder(tmp_path), (0, 0, 7)
    old, lost, failed = episode(1), episode(1, 1), episode(None)
    image = etude.Image(PIL.Image.new("RGB", (4, 4), "red"))
    old.conversations = {"agent": [{"role": "user", "content": "<image>", "images": [image]}]}
    lost.turns[1].versions, failed.error = [3], "it raised"
    pending = PendingEpisodes(folder, 0)
    for index, finished in enumerate([old, lost, failed]):
        pending.add(4, key, index, finished)
    pending.add(2, key, 0, old)
    with folder.pending_file(4).open("a") as file:
        file.write('damaged\n{"key": [0')

    assert PendingEpisodes(folder, 2).take(4, (0, 0, 8)) == {}  # another task has its place
    restarted = PendingEpisodes(folder, 2)
    assert len(restarted) == 1 and restarted.take(4, key) == {0: old}
    assert len(PendingEpisodes(folder, 3)) == 1  # the lost weights' version will be given to others
