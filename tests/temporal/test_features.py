import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from pov_prompts._utils.errors import InputError
from pov_prompts.temporal import Features
from pov_prompts.temporal.features.files import write_features

VALUES = np.arange(12.0).reshape(6, 2)


def test_other_extractors_files_read_alike(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(VALUES.astype(">f2")))
    np.savez(tmp_path / "b.npz", anything=VALUES, labels=np.zeros(6))
    np.savez(tmp_path / "c.npz", features=VALUES, meta={"a": 1}, times=np.arange(6) / 2 + 0.25)
    save_file({"x": torch.tensor(VALUES).bfloat16()}, tmp_path / "d.safetensors")
    for path in tmp_path.iterdir():
        features = Features.load(path, rate=2)
        assert (features.start, features.end) == (0, 3)
        assert features.resampled(1.0, 3).tolist() == [[1, 2], [5, 6], [9, 10]]


def test_resampling_finer_than_the_rows_takes_the_nearest():
    assert (
        Features.of([[1], [5]], rate=1).resampled(0.25, 8).flatten().tolist() == [1] * 4 + [5] * 4
    )


@pytest.mark.parametrize(
    ("arrays", "rate", "cause"),
    [
        ({"x": VALUES}, None, "--rate"),
        ({"x": VALUES}, 0, "above 0"),
        ({"x": VALUES}, float("nan"), "above 0"),
        ({"x": VALUES}, 1e-9, "limit is 100"),
        ({"x": VALUES, "y": VALUES}, 1, "'x', 'y'"),
        ({"features": VALUES[0]}, 1, r"\[time, channels\]"),
        ({"features": VALUES[:0]}, 1, r"\[0, 2\]"),
        ({"features": np.where(VALUES == 9, np.nan, VALUES)}, 1, "Row 4"),
        ({"features": VALUES, "times": np.zeros(6)}, 1, "rising times"),
        ({"features": np.array([[{}]])}, 1, "cannot be read"),
    ],
)
def test_bad_features_name_the_file_and_the_cause(tmp_path, arrays, rate, cause):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(InputError, match=rf"bad\.npz.*{cause}"):
        Features.load(tmp_path / "bad.npz", rate=rate)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors", "a.pt"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short", b"1,2\n3,4\n"])
def test_broken_files_are_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        Features.load(tmp_path / name, rate=1)


def test_a_later_format_is_refused(tmp_path):
    save_file({"features": torch.eye(2)}, tmp_path / "a.safetensors", {"pov_prompts_features": "2"})
    with pytest.raises(InputError, match="newer pov-prompts"):
        Features.load(tmp_path / "a.safetensors", rate=1)


def test_writing_holds_one_batch_and_keeps_earlier_files(tmp_path):
    path = tmp_path / "a.safetensors"
    tracemalloc.start()
    write_features(path, (([i + 1.0], np.full((1, 20_000), i)) for i in range(200)), duration=201)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 10
    features = Features.load(path)
    assert (features.start, features.end) == (0, 201)
    assert (features.values == np.arange(200)[:, None]).all()
    with pytest.raises(InputError, match="already exists"):
        write_features(path, [([1.0], [[1.0]])])
    assert list(tmp_path.iterdir()) == [path]
