"""The model card."""

import re
from collections.abc import Mapping
from typing import Any

from pov_prompts._utils.errors import InputError
from pov_prompts.adapters.config import AdapterConfig

Scores = Mapping[str, Any]
"""What `pov-prompts evaluate --json` prints."""

_PARTS = {
    "statistics": "feature statistics",
    "appearance": "a record of how its pictures look",
    "alignment": "a feature alignment",
    "head": "a linear head that corrects the output",
    "rejection": "a threshold for unknown actions",
}


def _text(value: object) -> str:
    """Users' words as inert Markdown, even in a table cell."""
    return re.sub(r"[^\w ,.-]|_", lambda found: f"&#{ord(found[0])};", str(value))


def _hub_base(config: AdapterConfig) -> str | None:
    weights = config.base.weights if config.base else None
    return None if not weights or weights.startswith(("torchvision/", "pytorchvideo/")) else weights


def _example(config: AdapterConfig, place: str) -> list[str]:
    if not (config.base and config.preprocessing):
        return [
            "from pov_prompts import load_view_prompts",
            "",
            f"model = load_view_prompts(backbone, {place})  # the backbone it was trained on",
        ]
    shape = ", ".join(map(str, (config.preprocessing.num_frames, 3, *config.preprocessing.size)))
    return [
        "import torch",
        "from pov_prompts import load_pretrained",
        "",
        f"model = load_pretrained({place})",
        f"clips = model.preprocessing(torch.zeros(1, {shape}, dtype=torch.uint8))",
        "output = model(clips)  # any camera",
        "output = model(clips, view=model.views[0])  # a camera that it knows",
    ]


def _score_table(scores: Scores) -> list[str]:
    lines = ["", "## Scores", ""]
    if scores.get("synthetic"):
        lines += ["These are measured on synthetic data.", ""]
    if scores.get("leaks"):  # The sentences name local files, so they stay off the card.
        lines += ["Some of the scored clips show events that training saw.", ""]
    lines += ["| View | Clips | Top-1 | Top-5 | Top-1 before |", "|---|---|---|---|---|"]
    for view, entry in scores["views"].items():
        shares = [f"{entry['action'][name]:.1%}" for name in ("top1", "top5")]
        shares.append(f"{entry['before']['top1']:.1%}" if "before" in entry else "")
        cells = [_text(view) + ("" if entry["seen"] else " (unseen)"), str(int(entry["clips"]))]
        lines.append(f"| {' | '.join(cells + shares)} |")
    return lines


def _owned(config: AdapterConfig, view: str) -> str:
    tokens = {True: "trained tokens", False: "untrained tokens", None: "tokens"}
    owned = [tokens[config.tokens_moved.get(view)]] if config.num_tokens else []
    if view in config.ranks:
        owned.append(f"a bottleneck adapter of rank {config.ranks[view]}")
    return ", ".join(owned + [_PARTS.get(p, p) for p in config.parts.get(view, ())]) or "nothing"


def _mapped(config: AdapterConfig) -> list[str]:
    """The added views that change the features which the classifier reads."""
    return [
        view
        for view in config.views
        if view not in config.sources
        and (view in config.ranks or "alignment" in config.parts.get(view, ()))
    ]


def _contents(config: AdapterConfig) -> list[str]:
    if config.num_tokens:
        opening = (
            f"Each camera view has {config.num_tokens} tokens at layers "
            f"{', '.join(map(str, config.layers))}. A source view's tokens start at random. An "
            f"added view's start as the {_text(config.joint)} of the source views' tokens, which "
            "is also what an unknown camera uses."
        )
    else:
        opening = "There are no prompts. A camera with nothing of its own gets the model's output."
    lines = [opening, "", "| View | Kind | Owns |", "|---|---|---|"]
    for view in config.views:
        kind = "source" if view in config.sources else "added"
        lines.append(f"| {_text(view)} | {kind} | {_owned(config, view)} |")
    lines.append("")
    if mapped := _mapped(config):
        cameras, sources = (", ".join(map(_text, names)) for names in (mapped, config.sources))
        lines.append(
            f"- It maps the features of {cameras} onto those of {sources}. That part knows no "
            "classes, so `load_cameras` can put it under your own."
        )
    if config.starter_rank:
        lines.append(f"- A warm start of rank {config.starter_rank}, for new bottleneck adapters")
    if config.lora:
        lines.append(f"- LoRA on {len(config.lora)} layers, for all views")
    return lines


def model_card(config: AdapterConfig, place: str, scores: Scores | None = None) -> str:
    is_opaque = config.host == "Opaque"
    lines = ["---", "library_name: pov-prompts"]
    if not is_opaque:
        lines.append("pipeline_tag: video-classification")
    is_tuned = any(config.tokens_moved.values()) or bool(config.ranks)
    lines.append(f"tags: [pov-prompts, {'prompt-tuning, ' * is_tuned}multi-view]")
    if base := _hub_base(config):
        lines += [f"base_model: {base}", "base_model_relation: adapter"]
    backbone = "a PyTorch model" if is_opaque else config.host
    if config.base:
        backbone = config.base.weights or config.base.architecture
    title = "View prompts" if is_tuned else "Camera views"
    lines += ["---", "", f"# {title} for {_text(backbone)}", "", *_contents(config)]
    if config.classes:
        shown = ", ".join(map(_text, config.classes[:30])) + ", ..." * (len(config.classes) > 30)
        lines.append(f"- {len(config.classes)} classes: {shown}")
    lines += [""] * bool(lines[-1]) + ["## Use", "", "```python", *_example(config, place), "```"]
    try:
        return "\n".join(lines + (_score_table(scores) if scores else [])) + "\n"
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"The scores are not what evaluate --json prints: {error!r}") from error
