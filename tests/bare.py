"""What must hold with no extra installed: python tests/bare.py

Any extras that are installed are hidden first, so this runs in every environment.
"""

import importlib
import os
import pkgutil
import sys
import tempfile
import threading
from pathlib import Path

import hub_server

import pov_prompts
from pov_prompts._utils.extras import EXTRAS


def advice_of(function, *arguments):
    try:
        function(*arguments)
    except ModuleNotFoundError as error:
        return str(error)
    return None


def check_that_missing_extras_name_themselves(folder):
    for module in pkgutil.walk_packages(pov_prompts.__path__, "pov_prompts.", lambda _: None):
        if module.name.split(".")[1] not in ("__main__", "cli", "report"):  # Commands: see below.
            advice = advice_of(importlib.import_module, module.name)
            assert advice is None or '"pov-prompts[' in advice, f"{module.name}: {advice}"
    (folder / "config.json").write_text('{"model_type": "videomae"}')
    (folder / "preprocessor_config.json").write_text('{"do_normalize": false}')
    for name, extra in {
        "mvit-tiny": "train",
        "timm/test_vit": "timm",
        "pytorchvideo/mvit_base_16x4": "pytorchvideo",
        folder: "transformers",
    }.items():
        assert f'"pov-prompts[{extra}]"' in advice_of(pov_prompts.load_backbone, name), name
    try:
        importlib.import_module("pov_prompts.cli").main(["--help"])
    except SystemExit as stop:
        assert '"pov-prompts[train]"' in str(stop.code), stop.code


def check_that_ones_own_model_adapts_and_travels():
    import torch
    from torch import nn

    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv3d(3, 8, 2), nn.GELU(), nn.Flatten(), nn.Linear(8, 3)).eval()
    left = torch.randn(24, 3, 2, 2, 2)
    wrist = left.flip(1)
    model = pov_prompts.wrap_with_view_prompts(network, ["left"], num_tokens=0)
    assert pov_prompts.adapt(model, "wrist", wrist, teachers={"left": left}).applied
    errors = [(y - network(left)).norm() for y in (model(wrist, "wrist"), network(wrist))]
    assert errors[0] < errors[1], errors
    model.push_to_hub("owner/bare")
    loaded = pov_prompts.load_view_prompts(network, "owner/bare")
    torch.testing.assert_close(loaded(wrist, "wrist"), model(wrist, "wrist"))


if __name__ == "__main__":
    sys.modules.update({library: None for libraries in EXTRAS.values() for library in libraries})
    hub = hub_server.Hub()
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(HF_ENDPOINT=hub.url, HF_TOKEN=hub_server.TOKEN, HF_HUB_DISABLE_XET="1")
        os.environ.update(HF_HOME=home, HF_HUB_CACHE=home, HF_HUB_ETAG_TIMEOUT="10")
        check_that_missing_extras_name_themselves(Path(home))
        check_that_ones_own_model_adapts_and_travels()
    print("A bare install works.")
