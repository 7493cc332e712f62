"""The rooms import downwards only, and the examples in the docs run as written."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import pov_prompts

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ROOMS = [
    *("_utils", "method", "kernels", "hosts", "backbones", "adapters", "model", "data"),
    *("temporal", "training", "adaptation", "runs", "report", "cli"),
]
ONLY = {
    "kernels": {"_utils"},
    "data": {"_utils"},
    "temporal": {"_utils", "data"},
    "adaptation": {"_utils", "method", "hosts", "backbones", "model", "training"},
}
PACKAGE = ROOT / "pov_prompts"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    """Every module of the package that this one names, in a function or for typing too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in MODULES else node.module


def test_the_top_level_shows_only_the_rooms():
    shown = {module.split(".")[1] for module in MODULES if "." in module}
    assert shown == {*ROOMS, "__main__"}


def test_imports_point_down():
    for module in MODULES:
        if (room := module.partition(".")[2].partition(".")[0]) in ROOMS:
            allowed = ONLY.get(room, set(ROOMS[: ROOMS.index(room)])) | {room}
            assert {name.split(".")[1] for name in imports(module)} <= allowed, module


def test_imports_point_down_among_the_long_video_packages():
    def rank(module):
        """The modules beside the four packages are shared by them all, and rank lowest."""
        order, part = ["features", "steps", "tasks", "models"], module.split(".")[2]
        return order.index(part) if part in order else -1

    inside = {module for module in MODULES if module.startswith("pov_prompts.temporal.")}
    for module in inside:
        assert "pov_prompts.temporal" not in imports(module), module
        assert all(rank(name) <= rank(module) for name in inside & {*imports(module)}), module


def test_imports_make_no_circle():
    order = TopologicalSorter({module: set(imports(module)) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


def test_each_public_name_lives_where_the_package_says():
    for name in pov_prompts.__all__:
        assert getattr(pov_prompts, name).__module__ == f"pov_prompts.{pov_prompts._HOMES[name]}"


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
        target = page.parent / (file or page.name)
        assert target.is_file(), file
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else []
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


def commands(group=None, path=()):
    from typer.main import get_command

    from pov_prompts.cli.app import app

    for name, command in (group or get_command(app)).commands.items():
        is_group = hasattr(command, "commands")
        yield from commands(command, (*path, name)) if is_group else [((*path, name), command)]


def test_every_command_has_an_example_and_every_option_a_sentence():
    for path, command in commands():
        example = command.help.partition(f"Example: pov-prompts {' '.join(path)}")
        assert example[1], path
        flags = {
            flag for option in command.params for flag in (*option.opts, *option.secondary_opts)
        }
        assert {word for word in example[2].split() if word.startswith("--")} <= flags, path
        for option in command.params:
            assert option.help and option.help.endswith("."), (path, option.name)
