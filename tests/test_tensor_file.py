import json

import pytest
import torch

from oscar_kv import OscarError
from oscar_kv.profile.file import PROFILE_FILE
from oscar_kv.tensor_file import TensorFile

NOTES = TensorFile("note", "oscar_kv_note", 1, 2**30, "write-note")
HEADER = {"version": 1, "words": 'é "\\\x7f'}


def awkward_tensors(device="cpu"):
    numbers = torch.arange(240, device=device).view(4, 6, 10)
    views = {"strided": numbers[::2, :, 3:], "turned": numbers.mT, "one": numbers[:1, 0, 7], "scalar": numbers[1, 1, 1]}
    others = {"empty": numbers[:0], "spread": numbers[0, 0].expand(9, 10), "é": torch.ones(3, requires_grad=True)}
    return {"whole": numbers, "again": numbers, "half": numbers.bfloat16()} | views | others


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_views_and_shared_tensors_survive_a_round_trip(tmp_path, device):
    NOTES.write(path := tmp_path / "note", HEADER, tensors := awkward_tensors(device))
    header, loaded = NOTES.read(path)
    assert header == HEADER
    torch.testing.assert_close(loaded, {name: tensor.cpu() for name, tensor in tensors.items()}, rtol=0, atol=0)


def test_one_kind_neither_reads_nor_replaces_another(tmp_path):
    for ours, theirs in ((NOTES, PROFILE_FILE), (PROFILE_FILE, NOTES)):
        theirs.write(path := tmp_path / theirs.name, HEADER, {})
        with pytest.raises(OscarError, match=f"holds tensors, but is not a {ours.name}. Use .*{ours.command}"):
            ours.read(path)
        with pytest.raises(OscarError, match="would destroy it"):
            ours.write(path, HEADER, {})
        assert theirs.read(path) == (HEADER, {})


def test_what_could_not_be_read_is_not_written(tmp_path):
    with pytest.raises(OscarError, match="may take 1 GiB"):
        NOTES.write(tmp_path / "note", HEADER, {"huge": torch.zeros(1).expand(2**28)})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "entry", [{"shape": [2**50]}, {"shape": [2**50], "data_offsets": [0, 2**50]}, {"shape": [-2, -2]}, {"dtype": "U3"}]
)
def test_a_table_that_does_not_fit_its_file_allocates_nothing(tmp_path, entry):
    table = {"__metadata__": {NOTES.entry: json.dumps(HEADER)}}
    text = json.dumps(table | {"a": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} | entry}).encode()
    (path := tmp_path / "note").write_bytes(len(text).to_bytes(8, "little") + text + bytes(4))
    with pytest.raises(OscarError, match="is cut short, corrupted or not a note"):
        NOTES.read(path)
