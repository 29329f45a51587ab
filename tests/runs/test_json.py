import json

import numpy as np
import pytest
import torch

from etude.runs.recipes import storable
from etude.system.files import scan_lines, to_json

VALUES = [
    (np.int64(3), 3),
    (np.bool_(False), False),
    (np.float32("inf"), None),
    (np.longdouble(0.5), 0.5),
    (np.array([[1.5, np.nan]]), [[1.5, None]]),
    (torch.tensor([1, 2], dtype=torch.bfloat16), [1.0, 2.0]),
    (torch.tensor(2.0, requires_grad=True), 2.0),
    ({np.int64(7): (np.str_("a"), [np.int8(1)])}, {"7": ["a", [1]]}),
    ({True: 1, None: 2, (1, 2): 3}, {"true": 1, "null": 2, "(1, 2)": 3}),
]


@pytest.mark.parametrize("beside", [0.5, float("nan")])
@pytest.mark.parametrize(("value", "expected"), VALUES, ids=str)
def test_arrays_are_stored_as_numbers_whatever_is_beside_them(value, expected, beside):
    found = json.loads(to_json([value, beside]))[0]
    assert (found, type(found)) == (expected, type(expected))


def test_a_setting_is_recorded_by_its_number():
    assert storable({"levels": [np.int64(2), torch.tensor(0.5)]}) == {"levels": [2, 0.5]}


def test_a_growing_log_is_read_from_an_offset_without_its_unfinished_line(tmp_path):
    path = tmp_path / "log.jsonl"
    assert not list(scan_lines(path))
    path.write_bytes(b'{"a": 1}\nbroken\n[2]\n{"a":')
    lines = list(scan_lines(path))
    assert [line.parse() for line in lines] == [{"a": 1}, None, None]
    with path.open("ab") as file:
        file.write(b" 3}\n")
    assert [line.parse() for line in scan_lines(path, lines[-1].end)] == [{"a": 3}]
