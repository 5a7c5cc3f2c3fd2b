"""Files in the original's formats, built without the code under test, and where a cached profile lies."""

import torch

from oscar_kv.codec.rotation import paper_rotation
from oscar_kv.resolve import ProfileRequest

KEY_FILE, VALUE_FILE = "k_rotation_qqt_r_h_pbr.pt", "v_rotation_sst_r_h_pbr.pt"


def cached_profile_path(model, config, **options):
    return ProfileRequest(model, **options).cache_entry(config).path


def rotation_states(layers=(0, 1), size=32, seed=0):
    """What the original saves for keys and for values."""
    generator = torch.Generator().manual_seed(seed)
    states = []
    for objective in ("qqt_r_h_pbr", "sst_r_h_pbr"):
        entries = {}
        for index in layers:
            vectors = torch.randn(4 * size, size, generator=generator) * torch.logspace(-1, 0.5, size)
            rotation, eigenvalues = paper_rotation(vectors.T @ vectors / len(vectors))
            entries[index] = {"layer_id": index, "rotation": rotation.float(), "eigenvalues": eigenvalues.float()}
        states.append({"format_version": 1, "objective": objective, "source_grouping": "layer", "layers": entries})
    return states


def write_pair(folder, states=None, names=(KEY_FILE, VALUE_FILE)):
    folder.mkdir(parents=True, exist_ok=True)
    for name, state in zip(names, states or rotation_states(), strict=True):
        torch.save(state, folder / name)
    return folder


def assert_identical(ours, theirs):
    """Nested dicts, with tensors compared bit for bit."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        for name in ours:
            assert_identical(ours[name], theirs[name])
    elif isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.numpy().tobytes() == theirs.numpy().tobytes()
    else:
        assert ours == theirs
