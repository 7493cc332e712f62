"""Reading and writing CSV files, allowing for the ways in which spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.data.pointers import refuse_pointer

MAX_ROWS = 20_000_000
MAX_TITLE_ROWS = 20

_FORMULA = re.compile(r"'*(?!-[\d.]+$)[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE](-\d+|\+?\d\d?))?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_CLOCK = re.compile(r"(?:(\d{1,4}):)?([0-5]?\d):([0-5]?\d)([.,]\d+)?")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8 text, with errors that name the file."""
    refuse_pointer(path)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


class Table:
    """A file of rows under a header that has the `required` columns. Column names are lower case.

    Iterating gives each row's line number and its cells by column. `headerless` says that the file
    may lack a header, and that `required` then lists all its columns.
    """

    def __init__(
        self,
        path: Path,
        required: Sequence[str],
        *,
        delimiters: str = ",;\t|",
        headerless: bool = False,
    ) -> None:
        self.path = path
        self.delimiter, self.columns, self._skip = delimiters[0], list(required), 0
        if not self._find_header(required, delimiters) and not headerless:
            raise InputError(
                f"{path} has no header row. Its first row should name the columns, "
                f"including {listed(required)}."
            )
        found = [name for name in self.columns if name]
        if missing := [name for name in required if name not in found]:
            raise InputError(f"{path} has no column {listed(missing)}. It has {listed(found)}.")
        if twice := [name for name, count in Counter(found).items() if count > 1]:
            raise InputError(f"{path} has more than one column {listed(twice)}.")

    def _find_header(self, required: Sequence[str], delimiters: str) -> bool:
        """Find the header: the line near the top, and the delimiter, with most required columns."""
        with open_text(self.path) as file:
            lines = re.split(r"\r\n?|\n", file.read(100_000))[: MAX_TITLE_ROWS + 1]
        # With no header to go by, the delimiter is the commonest one.
        best, self.delimiter = 0, max(delimiters, key="".join(lines).count)
        for number, line in enumerate(lines, 1):
            for delimiter in delimiters:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                names = [_unescaped(cell.strip()).lower() for cell in cells]
                if (score := len(set(names).intersection(required))) > best:
                    best, self._skip = score, number
                    self.delimiter, self.columns = delimiter, names
        while not self.columns[-1]:
            self.columns.pop()
        return best > 0

    def __iter__(self) -> Iterator[tuple[int, dict[str, str]]]:
        width, line = len(self.columns), self._skip + 1
        with open_text(self.path) as file:
            body = islice(file, self._skip, None)
            reader = csv.reader(body, delimiter=self.delimiter, skipinitialspace=True, strict=True)
            try:
                for raw in reader:
                    cells = list(map(str.strip, raw))
                    if "'" in "".join(cells):
                        cells = list(map(_unescaped, cells))
                    if any(cells) and not self._is_header(cells):
                        if len(cells) < width or any(cells[width:]):
                            raise csv.Error(f"expected {width} cells but found {len(cells)}")
                        if line > MAX_ROWS:
                            raise InputError(f"{self.path} has more than {MAX_ROWS:,} rows.")
                        yield line, dict(zip(self.columns, cells, strict=False))
                    line = self._skip + reader.line_num + 1
            except csv.Error as error:
                raise InputError(
                    f"{self.path}, row {line}: {error}. Give every column a cell, and put double "
                    f"quotes around a cell that holds {self.delimiter!r}."
                ) from None

    def _is_header(self, cells: list[str]) -> bool:
        """Whether a row repeats the header and any byte-order mark, as in concatenated files."""
        if cells[0].lstrip('\ufeff"').rstrip('"').lower() != self.columns[0]:
            return False
        return [cell.lower() for cell in cells[1 : len(self.columns)]] == self.columns[1:]

    def parsed[T](self, parse: Callable[[dict[str, str]], T]) -> Iterator[T]:
        """Apply `parse` to each row's cells, adding the file and the row to its errors."""
        for line, cells in self:
            try:
                yield parse(cells)
            except InputError as error:
                raise InputError(f"{self.path}, row {line}: {error}.") from None

    def whole(self, text: str) -> int:
        """Read a frame number or an id."""
        if (value := self.number(text)) < 0 or not value.is_integer():
            raise InputError(f"{text!r} is not a whole number from 0 up")
        return int(value)

    def number(self, text: str) -> float:
        return read_number(text, self.delimiter)

    def seconds(self, text: str) -> float:
        return read_seconds(text, self.delimiter)


def read_number(text: str, delimiter: str = ",") -> float:
    """Read a finite number that has a decimal point or a decimal comma."""
    if not text:
        raise InputError("a cell that needs a number is empty")
    if not _NUMBER.fullmatch(text) or len(text) > 40:
        raise InputError(f"{text!r} is not a number. Write it like 1234.5")
    if "," in text and delimiter != ";" and _THOUSANDS.fullmatch(text):
        raise InputError(
            f"{text!r} could be {text.replace(',', '.')} or {text.replace(',', '')}. "
            "Write it with no comma"
        )
    return float(text.replace(",", "."))


def read_seconds(text: str, delimiter: str = ",") -> float:
    """Read a time given in seconds, as hh:mm:ss.ff or as mm:ss.ff."""
    if ":" not in text:
        return read_number(text, delimiter)
    clock = _CLOCK.fullmatch(text)
    if not clock or not (clock[1] or clock[4]):  # 01:30 alone could be hours and minutes
        raise InputError(f"{text!r} is not a clear time. Write seconds, or hh:mm:ss.ff")
    whole = int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + int(clock[3])
    return float(f"{whole}.{(clock[4] or '.0')[1:]}")


def write_table(path: Path, rows: Iterable[Iterable[str]]) -> None:
    """Write CSV, with an apostrophe before text that a spreadsheet would run. `Table` undoes it."""
    try:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(
                ["'" + cell if _FORMULA.match(cell) else cell for cell in map(str.strip, row)]
                for row in rows
            )
    except UnicodeEncodeError as error:  # Only a file's name can hold such bytes.
        raise InputError(f"A name in {error.object.strip()} is not UTF-8. Rename it.") from None


def _unescaped(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell
