"""Progress bars and notices. They go to standard error, which leaves standard output to results."""

from collections.abc import Iterable, Iterator

from rich import progress
from rich.console import Console

from pov_prompts._utils.errors import printable

console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def say(message: str) -> None:
    """Tell the user something that is not a result."""
    console.print(printable(message), soft_wrap=True)


def track[T](items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """Iterate under a bar that shows the time left, if there is a terminal to draw it on."""
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
    with bar:
        yield from bar.track(items, total=total, description=printable(title))
