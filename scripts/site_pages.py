"""An MkDocs hook that adds the site's pages whose text lives outside docs/."""

import subprocess
import sys
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
TYPER_DOCS = ["-m", "typer", "pov_prompts.cli.app", "utils", "docs", "--name", "pov-prompts"]
PUBLIC = ["pov_prompts", "pov_prompts.runs", "pov_prompts.data.sync", "pov_prompts.temporal"]
REFERENCE = "\n::: {}\n    options:\n      show_root_heading: true\n"


def on_files(files, config):
    def outside(name):
        return (ROOT / name).read_text("utf-8").replace("](docs/", "](")

    commands = [sys.executable, "-X", "utf8", *TYPER_DOCS, "--title", "Command reference"]
    pages = {
        "index.md": outside("README.md"),
        "changelog.md": outside("CHANGELOG.md"),
        "command-reference.md": subprocess.check_output(commands, encoding="utf-8"),
        "api-reference.md": "# API reference\n" + "".join(map(REFERENCE.format, PUBLIC)),
    }
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files
