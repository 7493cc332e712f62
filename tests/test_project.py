"""The rooms import downwards only, and the examples in the docs run as written."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ROOMS = [
    *("errors", "files", "progress", "preprocessing"),
    *("updates", "prompts", "masking", "losses", "hosts", "adapters", "weights", "backbones"),
    *("saving", "wrapper", "wrapping", "loading"),
    *("data", "temporal", "training", "runs", "report", "cli", "__init__", "__main__"),
]
BASICS = {"errors", "files", "progress", "preprocessing"}
ONLY = {"hosts": {"updates"}, "adapters": set(), "data": set(), "temporal": {"adapters", "data"}}


def imported_rooms(node):
    if isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom) and node.module.startswith("pov_prompts"):
        yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]
    for child in ast.iter_child_nodes(node):
        yield from imported_rooms(child)


def test_imports_point_down():
    for path in (ROOT / "pov_prompts").rglob("*.py"):
        room = path.relative_to(ROOT).parts[1].removesuffix(".py")
        allowed = ONLY[room] | BASICS if room in ONLY else set(ROOMS[: ROOMS.index(room)])
        assert set(imported_rooms(ast.parse(path.read_text("utf-8")))) <= allowed | {room}, path


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), scope)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = "".join(page.read_text("utf-8").split("```")[::2])
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / (file or page.name)).read_text("utf-8"), re.M
        )
        anchors = [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_in_the_docs_have_those_flags(page):
    from typer.main import get_command

    from pov_prompts.cli.app import app

    text = page.read_text("utf-8").replace("\\\n", " ")
    for line in re.findall(r"^(?:\S*/)?pov-prompts ([^#>|\n]*)", text, re.MULTILINE):
        command, words = get_command(app), line.split()
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        flags = {
            flag for option in command.params for flag in (*option.opts, *option.secondary_opts)
        }
        assert {word for word in words if word.startswith("--")} <= flags, line
