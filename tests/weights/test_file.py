import os

import gguf
import numpy as np
import pytest

from ds4serve.weights.file import ModelFile
from tests.tiny_models import write_granite


@pytest.fixture
def shards(tiny_granite, tmp_path):
    """The tiny model, split in three by the gguf package, with no tensors in the first shard."""
    reader = gguf.GGUFReader(tiny_granite)
    writer = gguf.GGUFWriter(tmp_path / "tiny.gguf", "granitemoe", split_max_tensors=16, small_first_shard=True)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tuple(tmp_path / f"tiny-0000{number}-of-00003.gguf" for number in (1, 2, 3))


@pytest.mark.parametrize("named", range(3))
def test_any_shard_opens_the_whole_set(named, shards, tiny_granite):
    whole, split = ModelFile.open(tiny_granite), ModelFile.open(shards[named])
    assert (split.path, split.paths, split.architecture, split.name) == (shards[0], shards, "granitemoe", "tiny")
    assert split.tensors.keys() == whole.tensors.keys()
    for name, tensor in whole.tensors.items():
        np.testing.assert_array_equal(split.tensors[name].read(), tensor.read())


@pytest.mark.parametrize(("named", "missing"), [(0, 2), (1, 2), (2, 0)])
def test_a_missing_shard_is_named(named, missing, shards, refusal):
    shards[missing].unlink()
    assert refusal(ModelFile.open, shards[named]).startswith(f"{shards[missing]} is missing")


def test_a_short_shard_is_named(shards, refusal):
    os.truncate(shards[2], shards[2].stat().st_size - 100)
    assert refusal(ModelFile.open, shards[0]).startswith(f"{shards[2]} is truncated")


def test_a_shard_in_the_wrong_place_is_named(shards, refusal):
    shards[2].write_bytes(shards[1].read_bytes())
    assert refusal(ModelFile.open, shards[0]).startswith(f"{shards[2]} isn't shard 3")


def test_a_renamed_shard_is_told_its_name(shards, tmp_path, refusal):
    renamed = shards[1].rename(tmp_path / "model.gguf")
    assert "NAME-00002-of-00003.gguf" in refusal(ModelFile.open, renamed)


def test_a_link_to_a_shard_opens_its_set(shards, tmp_path):
    link = tmp_path / "links" / "current.gguf"
    link.parent.mkdir()
    link.symlink_to(shards[1])
    assert ModelFile.open(link).paths == shards


def test_a_wrong_total_of_tensors_is_refused(shards, refusal):
    for shard in shards:
        total = gguf.GGUFReader(shard, "r+").fields["split.tensors.count"]
        total.parts[total.data[0]][0] = 33
    assert "lists 33 tensors, but its 3 shards hold 32" in refusal(ModelFile.open, shards[0])


def test_a_tensor_in_two_shards_is_refused(tmp_path, refusal):
    def repeat_one(tensors):
        tensors["again"] = tensors["blk.0.attn_norm.weight"]

    path = write_granite(tmp_path / "twice.gguf", shards=3, edit=repeat_one)
    assert "blk.0.attn_norm.weight appears twice" in refusal(ModelFile.open, path)


@pytest.mark.parametrize("architecture", [None, 7, "two\nlines"])
def test_a_file_must_name_its_architecture(architecture, tmp_path, refusal):
    path = write_granite(tmp_path / "odd.gguf", layers=1, metadata={"general.architecture": architecture})
    assert refusal(ModelFile.open, path).startswith(f"{path} is not a model")
