"""Profiles that users already have must load, and store vectors as they always did. Add fixtures; never remake one.

The version 1 files hold every rounding and width with random matrices, version 2 a width for each head, and version 3
uneven layers. The vectors in `results*.safetensors` lie clear of rounding boundaries, so that their codes are the same
on any CPU.
"""

from pathlib import Path

import pytest
import safetensors.torch
import torch

from oscar_kv import load_profile
from oscar_kv.profile import ModelIdentity
from oscar_kv.profile.file import FORMAT_VERSION, PROFILE_FILE

FIXTURES = Path(__file__).with_name("fixtures")


def test_every_version_has_a_fixture():
    assert all((FIXTURES / f"profile-v{version}.safetensors").exists() for version in range(1, FORMAT_VERSION + 1))


def test_version_1_says_what_it_said():
    profile = load_profile(FIXTURES / "profile-v1.safetensors")
    rope, fingerprint = {"rope_theta": 10000.0}, {"embedding": [0.5, -0.25, 0.125]}
    assert profile.identity == ModelIdentity("example/tiny", "llama", 4, 4, 2, 16, rope, fingerprint)
    assert (profile.method, profile.origin) == ("refined", {"tokens": 8192, "seed": 0})
    assert (list(profile.layers), profile.statistics["layers.0.key.error"].item()) == ([0, 1, 3], 0.125)


def test_version_3_knows_each_layers_shape():
    profile = load_profile(FIXTURES / "profile-v3.safetensors")
    assert [profile.identity.shape(index) for index in profile.layers] == [(4, 1, 48, 32), (4, 2, 512, 512)]
    assert profile.bits_per_element == (2 * 80 + 2 * 16 + 4 * (2 * 512 + 4 * 32)) / (80 + 4 * 512)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("profile-v*")), ids=lambda path: path.stem)
def test_vectors_are_stored_and_restored_as_before(path):
    results = {
        name: vectors
        for file in FIXTURES.glob("results*")
        for name, vectors in safetensors.torch.load_file(file).items()
    }
    for index, side, codec in load_profile(path).codecs():
        vectors, codes, scales, decoded = (
            results[f"{path.stem}.{index}.{side}.{part}"] for part in ("rows", "codes", "scales", "decoded")
        )
        torch.testing.assert_close(codec.encode(vectors), (codes, scales), rtol=0, atol=0)
        torch.testing.assert_close(codec.decode(codes, scales), decoded)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("profile-v*")), ids=lambda path: path.stem)
def test_saving_again_changes_only_the_version(path, tmp_path):
    load_profile(path).save(tmp_path / "new")
    (old_header, old_tensors), (header, tensors) = map(PROFILE_FILE.read, (path, tmp_path / "new"))
    assert header == old_header | {"version": FORMAT_VERSION}
    torch.testing.assert_close(tensors, old_tensors, rtol=0, atol=0)
