"""A LeRobot data set's files, in a folder or on the Hugging Face Hub."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pov_prompts._utils.errors import InputError, brief
from pov_prompts._utils.extras import naming_extras
from pov_prompts._utils.files import MAX_CONFIG_BYTES, read_json
from pov_prompts._utils.hub import Source
from pov_prompts._utils.progress import say, track
from pov_prompts.data.importers.common import laid_out_as
from pov_prompts.data.pointers import refuse_pointer
from pov_prompts.data.table import open_text

_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")


class DataSet:
    """The folder `root` of the data set called `name`, and its `meta/info.json` as `info`.

    For a data set on the Hub, `root` is one commit in the cache, and at first holds only `meta/`.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.local = name, Source(name).is_local
        self.root = Path(name).resolve() if self.local else self._snapshot(revision, ["meta/*"])
        self.info_path = self.root / "meta/info.json"
        if not self.info_path.is_file():
            raise InputError(f"{name} has no meta/info.json. Give a LeRobot data set's top folder.")
        refuse_pointer(self.info_path)
        self.info = read_json(self.info_path, MAX_CONFIG_BYTES)

    def filler(self, key: str) -> Callable[..., str]:
        """The `format` method of a path template in `info`.

        Only plain placeholders are allowed, since `{a.b}` would let a data set read Python
        attributes.
        """
        template = self.info[key]
        if not isinstance(template, str) or "{" in _PLACEHOLDER.sub("", template):
            raise ValueError(f"{key!r} is {template!r}")
        return template.format

    def get_tables(self, patterns: list[str]) -> None:
        """Download whichever files fit, if the data set is on the Hub."""
        if not self.local:
            say(f"Getting tables of frames from {self.name}, since they hold the labels.")
            self._snapshot(self.root.name, patterns)

    def get_videos(self, files: Collection[str]) -> None:
        """Download each of these, if the data set is on the Hub."""
        if self.local:
            return
        from huggingface_hub import errors, hf_hub_download

        def get(file: str) -> None:
            try:
                hf_hub_download(self.name, file, repo_type="dataset", revision=self.root.name)
            except (errors.HTTPError, OSError) as error:
                raise InputError(
                    f"Could not get {file} from {self.name}: {brief(error)}"
                ) from error

        say(
            f"Getting {len(files):,} videos from {self.name}. --views and --episodes ask for fewer."
        )
        with ThreadPoolExecutor(8) as pool:
            for _ in track(pool.map(get, files), "downloading", len(files)):
                pass

    def _snapshot(self, revision: str | None, patterns: list[str]) -> Path:
        from huggingface_hub import errors, snapshot_download

        try:
            folder = snapshot_download(
                self.name, repo_type="dataset", revision=revision, allow_patterns=patterns
            )
        except (errors.HTTPError, errors.HFValidationError, OSError) as error:
            raise InputError(
                f"Could not find the folder {self.name}, or get it from the Hub: {brief(error)}"
            ) from error
        return Path(folder)


@contextmanager
def open_parquet(path: Path, kind: str) -> Iterator[Any]:
    """A `ParquetFile`. A fault inside the block names the file, and the `kind` it should be."""
    refuse_pointer(path)
    with naming_extras():
        from pyarrow import ArrowException, parquet

    with laid_out_as(path, kind, ArrowException, OSError), parquet.ParquetFile(path) as table:
        yield table


def parse_records(
    path: Path, kind: str, parse: Callable[[dict[str, Any]], Any], wanted: Callable[[str], object]
) -> Iterator[Any]:
    """Parse each row of a JSON Lines or Parquet file. Of the latter, `wanted` columns are read."""
    if path.suffix == ".parquet":
        with open_parquet(path, kind) as table:
            columns = list(filter(wanted, table.schema_arrow.names))
            for batch in table.iter_batches(4096, columns=columns):
                yield from map(parse, batch.to_pylist())
        return
    with open_text(path) as file:
        for line, text in enumerate(file, 1):
            if text.strip():
                with laid_out_as(f"{path}, row {line},", kind):
                    parsed = parse(json.loads(text))
                yield parsed
