import base64
import io
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from pov_prompts.data.manifest import Row
from pov_prompts.report import figures
from pov_prompts.report.page import render_page
from pov_prompts.runs.evaluate import ScoredRows
from pov_prompts.training.inference import Outputs
from pov_prompts.training.scores import Predictions, score
from tests.clips import frame_numbers, numbered_frames, write_video
from tests.conftest import cli

MARKUP = "<script>alert(1)</script>\"'><b x=$a_$ &amp; {{ 7 * 7 }}"


class Page(HTMLParser):
    """A page's tags, text and table cells, as a browser would read them."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.tables, self._cell = [], "", {}, False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "table":
            self._rows = self.tables[dict(attributes)["id"]] = []
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._cell = True
            self._rows[-1].append("")

    def handle_endtag(self, tag):
        self._cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._cell:
            self._rows[-1][-1] += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]


def render(video, classes, views, truths, predicted, earlier, crop=False):
    """The page for made-up predictions, given as indices of `classes`."""
    rows = [
        Row(video, views[i % len(views)], classes[truth], start=1, end=2.2)
        for i, truth in enumerate(truths)
    ]
    ours, bare = (torch.eye(len(classes))[list(ids)] for ids in (predicted, earlier or predicted))
    scores = score(
        rows,
        Predictions(ours, classes),
        baselines=earlier and {"before": Predictions(bare, classes)},
    )
    for entry in scores["views"].values():
        entry |= {"seen": True, "trained": ["a linear head"]}
        entry.get("before", {})["baseline"] = "joint prompt"
    scores |= {
        "skipped": 0,
        "unlabelled": 0,
        "unknown_labels": [],
        "backbone_adapted": False,
        "leaks": [],
        "checked_for_leaks": True,
        "synthetic": True,
    }
    features = ours + 0.1 * torch.randn(ours.shape, generator=torch.Generator().manual_seed(0))
    evaluation = ScoredRows(rows, Outputs(None, features, ours, None), bare, scores)
    run = SimpleNamespace(classes=classes, preprocessing=SimpleNamespace(crop=crop))
    return render_page(run, evaluation, views[0], Path("a/test.csv"))


@pytest.fixture
def video(tmp_path):
    return write_video(tmp_path / "<i>$x$.mp4", numbered_frames(30), 10)


def test_the_page_agrees_with_evaluate_and_names_leaks_without_paths(tiny_run, tiny_data, tmp_path):
    manifest, out = tiny_data / "train.csv", tmp_path / "report.html"
    cli("report", tiny_run, manifest, "--out", out, "--views", "a,c")
    html = out.read_text(encoding="utf-8")
    page, scores = Page(html), cli("evaluate", tiny_run, manifest, "--json").json["views"]
    assert [row[:3] for row in page.tables["scores"][1:3]] == [
        [name, "6", f"{100 * scores[name[0]]['action']['top1']:.1f}"]
        for name in ("a", "c (unseen)")
    ]
    assert "Leak: 6 clips are the same footage as a training clip: 'clips/train-0-0" in page.text
    assert tiny_data.parent.name not in html
    links = [v for _, pairs in page.tags for key, v in pairs.items() if key in ("src", "href")]
    assert links and all(link.startswith("data:") for link in links)
    assert "already exists" in cli("report", tiny_run, manifest, "--out", out, fails=True).err


def test_gains_confusions_and_examples(video):
    truths, predicted, earlier = [0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 2, 2], [0, 1, 1, 1, 1, 0]
    html = render(video, ["cut", "open", "pour"], ["a"], truths, predicted, earlier)
    page = Page(html)
    assert [row[:5] for row in page.tables["gains"][1:]] == [
        ["cut", "4", "25.0", "75.0", "+50.0"],
        ["open", "2", "50.0", "0.0", "-50.0"],
    ]
    assert page.tables["gains"][0][2:4] == ["before", "after"] and "prompts" not in page.text
    assert page.tables["before"][1][:4] == ["a", "33.3", "50.0", "+16.7"]
    assert "Trained for a: a linear head." in page.text
    assert page.tables["confusion"] == [
        ["", "cut", "open", "pour"],
        ["cut", "3", "1", ""],
        ["open", "", "", "2"],
    ]
    assert page.tables["mistakes"][1] == ["open", "pour", "2 of 2"]
    assert "synthetic" in page.text and len(page.all("circle")) == 12

    right, wrong = (Page(part).all("img") for part in html.split("<h3>Wrong"))
    assert [picture["alt"] for picture in right] == ["cut, from a"] * 3 and len(wrong) == 3
    animation = Image.open(io.BytesIO(base64.b64decode(right[0]["src"].split(",")[1])))
    frames = [animation.seek(i) or animation.convert("RGB") for i in range(animation.n_frames)]
    assert frame_numbers(np.stack(frames)) == list(range(10, 22))


def test_names_stay_text(video):
    ids = [0, 1, 0, 1], [1, 1, 0, 0], [0] * 4
    plain, marked = (Page(render(video, [x, "z"], [x], *ids)) for x in ("a", MARKUP))
    assert [(tag, list(keys)) for tag, keys in marked.tags] == [
        (tag, list(keys)) for tag, keys in plain.tags
    ]
    assert marked.tables["scores"][1][0] == marked.tables["confusion"][1][0] == MARKUP
    assert video.name in marked.text and str(video.parent) not in marked.text


def test_with_nothing_to_compare_there_is_no_gain(video):
    page = Page(render(video, ["a", "b"], ["v"], [0, 0, 1], [0, 1, 1], None))
    assert [row[:3] for row in page.tables["classes"][1:]] == [
        ["b", "1", "100.0"],
        ["a", "2", "50.0"],
    ]
    assert not {"gains", "before"} & set(page.tables)


@pytest.mark.parametrize("crop", [False, True])
def test_the_page_says_what_the_model_sees(video, crop):
    text = Page(render(video, ["a", "b"], ["v"], [0], [0], None, crop)).text
    assert ("the centre" in text, "the whole picture" in text) == (crop, not crop)


def test_one_clip(video):
    page = Page(render(video, ["a", "b"], ["v"], [0], [0], [0]))
    assert "A map needs" in page.text and len(page.all("img")) == 1


def test_many_classes_and_clips_are_cut_to_size(video, monkeypatch):
    monkeypatch.setattr(figures, "MOST_POINTS", 42)
    monkeypatch.setattr(figures, "MOST_CLASSES", 30)
    ids = np.arange(400) % 50
    classes, views = [f"c{i}" for i in range(50)], [f"v{i}" for i in range(14)]
    page = Page(render(video, classes, views, ids, ids, list(ids[::-1])))
    assert len(page.tables["confusion"]) == 31 and "20 rarest classes" in page.text
    assert len(page.tables["gains"]) == 51
    fills = [circle["fill"] for circle in page.all("circle")]
    assert len(fills) == 84 and fills[:42].count(figures.GREY) == 6  # Three for each view.
