"""The core needs no extra, and each missing extra names itself."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from pov_prompts._utils.extras import EXTRAS, naming_extras

ROOT = Path(__file__).parents[1]


def test_the_advice_names_the_extra_that_installs_each_library():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    imported_as = {"pillow": "PIL", "scikit-learn": "sklearn"}
    declared = {
        extra: {imported_as.get(name, name) for name in re.findall(r"([\w-]+)>=", str(libraries))}
        for extra, libraries in project["optional-dependencies"].items()
        if extra not in ("all", "dev")
    }
    assert declared == {extra: set(libraries) for extra, libraries in EXTRAS.items()}


def test_other_missing_modules_are_left_as_they_are():
    with pytest.raises(ModuleNotFoundError, match="No module named"), naming_extras():
        import a_module_of_the_users  # noqa: F401


def test_with_no_extra():
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, ROOT / "tests/bare.py"], check=True, env=environment)
