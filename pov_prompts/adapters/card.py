"""The model card."""

import re
from collections.abc import Mapping
from typing import Any

from pov_prompts._utils.errors import InputError
from pov_prompts.adapters.config import AdapterConfig

Scores = Mapping[str, Any]
"""What `pov-prompts evaluate --json` prints."""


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
    lines += ["| View | Clips | Top-1 | Top-5 | Top-1 without prompts |", "|---|---|---|---|---|"]
    for view, entry in scores["views"].items():
        shares = (entry["action"]["top1"], entry["action"]["top5"], entry["unprompted"]["top1"])
        cells = [_text(view) + ("" if entry["seen"] else " (unseen)"), str(int(entry["clips"]))]
        lines.append(f"| {' | '.join(cells + [f'{share:.1%}' for share in shares])} |")
    return lines


def model_card(config: AdapterConfig, place: str, scores: Scores | None = None) -> str:
    lines = ["---", "library_name: pov-prompts", "pipeline_tag: video-classification"]
    lines += ["tags: [pov-prompts, prompt-tuning, multi-view]"]
    if base := _hub_base(config):
        lines += [f"base_model: {base}", "base_model_relation: adapter"]
    backbone = (config.base.weights or config.base.architecture) if config.base else config.host
    lines += [
        "---",
        "",
        f"# View prompts for {_text(backbone)}",
        "",
        f"Each camera view has {config.num_tokens} learned tokens at layers "
        f"{', '.join(map(str, config.layers))}. A camera with none of its own uses the "
        f"{_text(config.joint)} of the source views' tokens.",
        "",
        f"- Views: {', '.join(map(_text, config.views))}",
        f"- Source views: {', '.join(map(_text, config.sources))}",
    ]
    if config.classes:
        shown = ", ".join(map(_text, config.classes[:30])) + ", ..." * (len(config.classes) > 30)
        lines.append(f"- {len(config.classes)} classes: {shown}")
    lines += ["", "## Use", "", "```python", *_example(config, place), "```"]
    try:
        return "\n".join(lines + (_score_table(scores) if scores else [])) + "\n"
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"The scores are not what evaluate --json prints: {error!r}") from error
