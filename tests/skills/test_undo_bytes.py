import pytest

import etude

TEXT = "---\nname: tea\ndescription: Café au lait, thé à la crème\n---\nInfusé, déjà prêt.\n"
FILES = {
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "marked": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "windows": TEXT.encode("cp1252"),
}


@pytest.mark.parametrize("saved", FILES)
def test_an_undo_gives_back_the_very_bytes(tmp_path, saved):
    (file := tmp_path / "tea/SKILL.md").parent.mkdir()
    file.write_bytes(FILES[saved])
    file.chmod(0o640)
    skills = etude.Skills(tmp_path)
    skills.update("tea", "Boil water.")
    updated = file.read_bytes()
    undone = skills.undo()
    assert file.read_bytes() == FILES[saved]
    skills.undo(undone.number)
    assert file.read_bytes() == updated
    skills.undo(1)
    skills.delete("tea")
    skills.undo()
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (FILES[saved], 0o640)
