from itertools import count
from pathlib import Path

import pytest

from pov_prompts.cli import main
from pov_prompts.data.manifest import read_manifest


@pytest.fixture(scope="session")
def real_data():
    """Other people's videos and annotations, which are not part of the repository."""
    folder = Path(__file__).resolve().parents[3] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real test data is not here")
    return folder


@pytest.fixture
def command(capsys):
    """Run `pov-prompts`, and return whether it succeeded and all that it printed."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return not stop.value.code, "".join(capsys.readouterr()) + str(stop.value.code or "")

    return run


@pytest.fixture
def imported(tmp_path, command):
    numbers = count()

    def run(kind, source, *options):
        out = tmp_path / f"manifest{next(numbers)}.csv"
        root = [] if kind in ("folders", "lerobot") else ["--root", tmp_path]
        ok, output = command("import", kind, source, *root, "--out", out, *options)
        assert ok, output
        return read_manifest(out)

    return run
