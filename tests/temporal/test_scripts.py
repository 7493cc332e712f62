from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from pov_prompts import temporal
from pov_prompts._utils.errors import InputError
from pov_prompts.temporal import Config
from pov_prompts.temporal.models import answers
from pov_prompts.temporal.tasks.metrics import levenshtein
from pov_prompts.temporal.tasks.scripts import Scripts, representatives
from pov_prompts.training.temporal import evaluate
from tests.temporal.kitchen import RECIPE, TEST, trained

# After 2 and 3, only the first action tells what follows.
RECIPES = [[1, 2, 3, 4, 5], [6, 2, 3, 7, 8]] * 3


def foreseen(scripts, seen, length=2):
    futures = scripts.draw(scripts.locate(np.eye(9)[seen]), length, np.random.default_rng(0))
    return representatives(futures, 1)[0].tolist()


@pytest.mark.parametrize(
    ("seen", "future"),
    [
        ([1, 2, 3], [4, 5]),
        ([6, 2, 3], [7, 8]),
        ([6, 3], [7, 8]),  # one was missed
        ([1, 2, 8, 3], [4, 5]),  # one was imagined
        ([6, 5, 3], [7, 8]),  # one was misnamed
    ],
)
def test_scripts_remember_more_than_the_last_action(seen, future):
    assert foreseen(Scripts(RECIPES, 8), seen) == future


def test_videos_stray_as_much_as_the_training_videos_differ():
    rng = np.random.default_rng(0)
    walks = [(rng.integers(1, 3, 30).cumsum() % 8 + 1).tolist() for _ in range(10)]
    assert Scripts(RECIPES, 8).straying <= 0.05
    assert Scripts(walks, 8).straying >= 0.75


def test_always_straying_is_a_markov_chain():
    scripts = Scripts([[1, 2, 1, 3], [1, 3, 1, 3]], 3)
    scripts.straying = 1.0
    rng, belief = np.random.default_rng(0), np.eye(10)[1]
    drawn = np.concatenate([scripts.draw(belief, 2, rng) for _ in range(20)])
    assert (drawn[:, 0] == 3).mean() == pytest.approx(3 / 4, abs=0.03)
    assert (drawn[:, 1] == 1).all()


def test_representatives_equal_a_plain_greedy_search():
    futures, chosen = np.random.default_rng(0).integers(3, size=(12, 4)), []

    def total(option):
        return sum(min(levenshtein(f, c) for c in [*chosen, option]) for f in futures)

    for _ in range(3):
        chosen.append(min(sorted(futures.tolist()), key=total))
    assert representatives(futures, 3).tolist() == chosen


@pytest.mark.parametrize(("script", "seen"), list(product([[1, 2], [1, 1]], [[], [2], [8] * 9])))
def test_there_is_always_a_future(script, seen):
    assert set(foreseen(Scripts([script], 8), seen, 6)) <= set(script)


def test_scripts_must_name_the_models_actions():
    for scripts in ([[]], [[0, 1]], [[1, 2]]):
        with pytest.raises(InputError, match="scripts"):
            Config(3, ["next"], [["a"]], scripts=scripts)


def test_a_model_foresees_from_the_past_alone(monkeypatch, tmp_path):
    temporal.save(trained(["next"], 20, levels=2), tmp_path)
    model, video = temporal.load(tmp_path), TEST[0]
    rows = temporal.predict(model, video.features.between(0, video.actions[1].end))["next"]
    assert [row["label"] for row in rows[:2]] == [" ".join(action) for action in RECIPE[2:]]
    assert rows[0]["score"] > 0.8
    stock, seconds = answers.foresee, []

    def foresee(model, x, rng):
        seconds.append(len(x) * model.config.node_seconds)
        return stock(model, x, rng)

    monkeypatch.setattr(answers, "foresee", foresee)
    assert evaluate(model, [video])["next"]["model"]["verb edit distance"] == 0
    assert seconds == [action.end for action in video.actions[:-1]]
    assert evaluate(model, [replace(video, actions=video.actions[:1])]) == {}
