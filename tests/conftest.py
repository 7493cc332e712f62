import io
import json
import os
import threading
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

# Tests run side by side, one to a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The Hub client overflows on a timeout of over 24 days, which some machines set to mean "none".
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"

import pytest
from huggingface_hub import constants

from pov_prompts.cli import main
from tests import hub_server
from tests.clips import write_dataset

TINY = ["--backbone", "mvit-tiny", "--frames", 4, "--size", 32, "--batch-size", 6]


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def cli(*arguments, fails=False):
    """Run a command in this process. A traceback fails the test."""
    out, err, code = io.StringIO(), io.StringIO(), 0
    with redirect_stdout(out), redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
    if isinstance(code, str):
        code, _ = 1, err.write(code)
    assert bool(code) == fails, out.getvalue() + err.getvalue()
    return Result(code, out.getvalue(), err.getvalue())


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """A folder with train.csv and test.csv: views a, b and c, and labels open and close."""
    folder = tmp_path_factory.mktemp("data")
    write_dataset(folder, "train", repeats=3)
    write_dataset(folder, "test")
    return folder


@pytest.fixture(scope="session")
def tiny_run(tiny_data, tmp_path_factory):
    """A run trained on views a and b. Tests must not change it."""
    out = tmp_path_factory.mktemp("runs") / "run"
    cli("train", tiny_data / "train.csv", "--views", "a,b", *TINY, "--epochs", 12, "--out", out)
    return out


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub on loopback, with an empty cache, and the owner logged in."""
    server = hub_server.Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_TOKEN", hub_server.TOKEN)
    yield server
    server.shutdown()
    server.server_close()
