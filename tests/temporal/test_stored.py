"""Files that each format's first release wrote from made-up data."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from pov_prompts import temporal
from pov_prompts._utils.errors import InputError
from pov_prompts._utils.hub import Source, upload
from pov_prompts.training.temporal import new_model
from tests.temporal.kitchen import SMALL, TRAIN

STORED = Path(__file__).parents[1] / "stored"
OLD = STORED / "long-video-v1"
OUTPUTS = json.loads((OLD / "outputs.json").read_text())


@pytest.fixture
def features():
    return temporal.Features.load(OLD / "features.safetensors")


def test_features_of_format_1(features):
    found = {"end": features.end, "first": features.values[0].tolist(), "rows": len(features.times)}
    assert found == OUTPUTS["features"]
    assert (features.window, features.extractor) == (1, None)


@pytest.mark.parametrize("system", ["hier-egopack", "hiero"])
def test_models_of_format_1_answer_as_they_did_even_when_saved_again(system, features, tmp_path):
    temporal.save(temporal.load(OLD / system), tmp_path)
    for folder in (OLD / system, tmp_path):
        answers = temporal.predict(temporal.load(folder), features, [(2, 4)])
        assert answers == {
            task: [pytest.approx(row, abs=1e-4) for row in rows]
            for task, rows in OUTPUTS[system].items()
        }


def test_a_model_of_format_2_answers_as_it_did(features):
    model = temporal.load(STORED / "long-video-v2")
    model.any_extractor = True
    segments = json.loads((STORED / "long-video-v2/outputs.json").read_text())
    assert temporal.predict(model, features)["segmentation"] == segments
    assert len(model.config.scripts) == 6


def test_hiero_of_format_1_grounds_as_it_did(features):
    model = temporal.load(OLD / "hiero")
    found = temporal.ground(model, temporal.candidates(model, features), torch.ones(6))
    assert [(s.start, s.end, s.score) for s in found] == [
        pytest.approx((start, end, score), abs=1e-4)
        for start, end, _, score in OUTPUTS["grounding"]
    ]


def test_a_download_asks_for_the_file_that_the_hub_counts(hub, tmp_path):
    temporal.push_to_hub(new_model(TRAIN, **SMALL), "me/new")
    temporal.load("me/new")
    assert list(tmp_path.glob("hub-cache/models--me--new/snapshots/*/config.json"))
    upload(list((OLD / "hiero").iterdir()), "me/old")
    assert temporal.load("me/old").config.system == "hiero"


def test_a_model_saves_and_pushes_itself(hub, tmp_path):
    model = new_model(TRAIN, **SMALL)
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match="already exists"):
        model.save_pretrained(tmp_path / "model")
    model.save_pretrained(tmp_path / "model", overwrite=True)
    model.push_to_hub("me/model")
    for place in (tmp_path / "model", "me/model"):
        loaded = temporal.load(place)
        assert loaded.config == model.config
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_an_adapter_is_never_replaced(hub, tmp_path):
    model, folder = (
        new_model(TRAIN, **SMALL),
        shutil.copytree(STORED / "adapter-v1", tmp_path / "a"),
    )
    upload(list(folder.iterdir()), "me/adapter")
    with pytest.raises(InputError, match="of an adapter"):
        temporal.save(model, folder, overwrite=True)
    with pytest.raises(InputError, match="of an adapter"):
        temporal.push_to_hub(model, "me/adapter")
    for path in (folder / "config.json", Source("me/adapter").file("config.json")):
        assert path.read_bytes() == (STORED / "adapter-v1/config.json").read_bytes()
    with pytest.raises(InputError, match="right folder"):
        temporal.load(folder)
    for _ in range(2):
        temporal.push_to_hub(model, "me/own")
        temporal.save(model, tmp_path / "own", overwrite=True)
