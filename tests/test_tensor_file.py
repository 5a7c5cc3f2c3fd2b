import json
import tracemalloc

import pytest
import safetensors
import safetensors.torch
import torch

from oscar_kv import OscarError, tensor_file
from oscar_kv.profile.file import PROFILE_FILE
from oscar_kv.tensor_file import TensorFile

NOTES = TensorFile("note", "oscar_kv_note", 1, 2**30, "write-note")
HEADER = {"version": 1, "words": 'é "\\\x7f'}


def awkward_tensors(device="cpu"):
    numbers = torch.arange(240, device=device).view(4, 6, 10)
    views = {"strided": numbers[::2, :, 3:], "turned": numbers.mT, "one": numbers[:1, 0, 7], "scalar": numbers[1, 1, 1]}
    others = {"empty": numbers[:0], "spread": numbers[0, 0].expand(9, 10), "é": torch.ones(3, requires_grad=True)}
    return {name: numbers.to(dtype) for name, dtype in tensor_file.DTYPES.items()} | views | others


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("piece", [8, 200, 2**26])
def test_the_bytes_are_those_of_the_safetensors_library(tmp_path, monkeypatch, piece, device):
    monkeypatch.setattr(tensor_file, "_PIECE", piece)
    NOTES.write(path := tmp_path / "note", HEADER, tensors := awkward_tensors(device))
    with safetensors.safe_open(path, "pt") as opened:
        metadata = opened.metadata()
    plain = {name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    assert path.read_bytes() == safetensors.torch.save(plain, metadata)
    header, loaded = NOTES.read(path)
    assert header == HEADER and {tensor.device.type for tensor in loaded.values()} == {"cpu"}
    assert safetensors.torch.save(loaded, metadata) == path.read_bytes()


def test_no_copy_is_made_on_the_way(tmp_path):
    tensors = {"pool": torch.ones(2**23, dtype=torch.uint8)}
    assert next(tensor_file._pieces(tensors["pool"])).obj.ctypes.data == tensors["pool"].data_ptr()
    tracemalloc.start()
    NOTES.write(tmp_path / "note", HEADER, tensors)
    loaded = NOTES.read(tmp_path / "note")[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 and loaded["pool"].equal(tensors["pool"])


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
    with pytest.raises(OscarError, match="complex128"):
        NOTES.write(tmp_path / "note", HEADER, {"odd": torch.zeros(1, dtype=torch.complex128)})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        ({"shape": [2**50]}, "corrupted"),
        ({"shape": [2**50], "data_offsets": [0, 2**50]}, "cut short"),
        ({"shape": [2**70]}, "corrupted"),
        ({"shape": [-2, -2]}, "corrupted"),
        ({"shape": 4}, "corrupted"),
        ({"shape": [3], "data_offsets": [0, 3]}, "corrupted"),
        ({"data_offsets": [1, 5]}, "corrupted"),
        ({"dtype": "U3"}, "corrupted"),
    ],
)
def test_a_table_that_does_not_fit_its_file_allocates_nothing(tmp_path, entry, fault):
    table = {"__metadata__": {NOTES.entry: json.dumps(HEADER)}}
    text = json.dumps(table | {"a": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} | entry}).encode()
    (path := tmp_path / "note").write_bytes(len(text).to_bytes(8, "little") + text + bytes(4))
    with pytest.raises(OscarError, match=f"is {fault}(, at|: its header)"):
        NOTES.read(path)
