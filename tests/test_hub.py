"""The real huggingface-hub client against a Hub on loopback."""

import json
import re

import pytest
import torch
from huggingface_hub import ModelCard, constants

from pov_prompts import InputError, load_backbone, load_pretrained, load_view_prompts
from tests.conftest import cli
from tests.hosts import assert_differs, assert_equal, build, wrapped
from tests.hub_server import TOKEN

ADAPTER = {"README.md", "adapter_model.safetensors", "config.json"}


def test_an_adapter_goes_up_private_and_comes_back(hub):
    model, clips = wrapped()
    model.push_to_hub("me/adapter")
    repository = hub.repositories["me/adapter"]
    assert repository.private and set(repository.files()) == ADAPTER
    with pytest.raises(InputError, match="me/adapter"):
        load_view_prompts(build()[0], "me/adapter", token=False)
    assert_equal(load_view_prompts(build()[0], "me/adapter", token=TOKEN)(clips), model(clips))


def test_revision_subfolder_and_offline_mode(hub, monkeypatch):
    model, clips = wrapped()
    first = model(clips)
    commit = model.push_to_hub("me/adapter").rpartition("/")[2]
    model.drop_view("top")
    model.push_to_hub("me/adapter")
    model.push_to_hub("me/adapter", revision="dev", subfolder="rigs/lab")

    card = hub.repositories["me/adapter"].files("dev")["rigs/lab/README.md"].decode()
    assert "'me/adapter', revision='dev', subfolder='rigs/lab')" in card

    def load(**options):
        return load_view_prompts(build()[0], "me/adapter", **options)(clips)

    assert_differs(load(), first)
    assert_equal(load(revision=commit), first)
    assert_equal(load(revision="dev", subfolder="rigs/lab"), model(clips))
    requests = hub.requests
    assert_equal(load(local_files_only=True), model(clips))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_equal(load(), model(clips))
    with pytest.raises(InputError, match="me/other"):
        load_view_prompts(build()[0], "me/other")
    assert hub.requests == requests


def test_failures_are_explained_and_leave_the_repository_as_it_was(hub):
    model, _ = wrapped()
    with pytest.raises(InputError, match="me/missing"):
        load_view_prompts(build()[0], "me/missing")
    with pytest.raises(InputError, match=r"(?s)push to me/adapter.*permission"):
        model.push_to_hub("me/adapter", token="a-stranger")
    model.push_to_hub("me/adapter")
    before, hub.cut_uploads = hub.repositories["me/adapter"].files(), True
    model.drop_view("top")
    with pytest.raises(InputError, match="push to me/adapter"):
        model.push_to_hub("me/adapter")
    assert hub.repositories["me/adapter"].files() == before


def test_a_push_can_go_to_a_pull_request(hub):
    model, clips = wrapped()
    model.push_to_hub("me/adapter")
    branches = hub.repositories["me/adapter"].branches
    branches["refs/pr/5"] = main = branches["main"]
    model.drop_view("top")
    model.push_to_hub("me/adapter", revision="refs/pr/5")
    loaded = load_view_prompts(build()[0], "me/adapter", revision="refs/pr/5")
    assert branches["main"] == main
    assert_equal(loaded(clips), model(clips))


def test_a_failed_xet_download_is_explained(hub, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Data processing error: CAS service error")

    wrapped()[0].push_to_hub("me/adapter")
    monkeypatch.setattr("huggingface_hub.file_download._download_to_tmp_and_move", fail)
    with pytest.raises(InputError, match=r"me/adapter.*CAS service"):
        load_view_prompts(build()[0], "me/adapter")


def test_a_pushed_run_works_for_a_stranger(hub, tiny_run, tiny_data, tmp_path, monkeypatch):
    scores = cli("evaluate", tiny_run, tiny_data / "train.csv", "--json")
    (tmp_path / "scores.json").write_text(scores.out)
    cli("push", tiny_run, "me/run", "--public", "--scores", tmp_path / "scores.json")
    files = hub.repositories["me/run"].files()
    assert set(files) == ADAPTER | {"backbone.safetensors"}
    assert not any(str(tmp_path.parent).encode() in content for content in files.values())

    monkeypatch.delenv("HF_TOKEN")
    card = ModelCard(files["README.md"].decode())
    assert card.data.library_name == "pov-prompts" and "| c (unseen) | 6 |" in card.text
    scope = {}
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], scope)
    assert_equal(scope["output"], load_pretrained(tiny_run)(scope["clips"], "a"))
    remote = cli("evaluate", "me/run", tiny_data / "train.csv", "--json")
    assert scores.json["checked_for_leaks"] and not remote.json["checked_for_leaks"]
    assert remote.json["views"] == scores.json["views"]


def test_a_backbone_goes_up_once(hub, tiny_run):
    cli("push", tiny_run, "me/base")
    later = load_pretrained("me/base")
    later.add_view("new")
    later.push_to_hub("me/later")
    cli("push", tiny_run, "me/named", "--base", "me/base")
    clips = torch.randn(1, 3, 4, 32, 32)
    for name in ("me/later", "me/named"):
        files = hub.repositories[name].files()
        assert set(files) == ADAPTER and b"base_model: me/base" in files["README.md"]
        assert (
            json.loads(files["config.json"])["base"]["revision"]
            in hub.repositories["me/base"].commits
        )
        assert_equal(load_pretrained(name)(clips, "b"), later(clips, "b"))
    with later.prompts_disabled():
        assert_equal(load_backbone("me/later")[0](clips), later(clips))

    other = load_pretrained(tiny_run)
    other.backbone.norm.weight.data *= 2
    with pytest.raises(InputError, match="another backbone"):
        other.push_to_hub("me/other", base="me/base")
