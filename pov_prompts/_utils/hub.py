"""Moving named files between a folder and the Hugging Face Hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import finish_moves


@contextmanager
def _explained(action: str) -> Iterator[None]:
    """Turn any Hub error into an `InputError`.

    The client's errors have no common base class, since its HTTP library differs by release.
    """
    try:
        yield
    except Exception as error:
        raise InputError(f"Could not {action}: {error}") from error


@dataclass
class Source:
    """A local folder, or else a Hub repository, to read files from.

    The first download pins the commit, so that all later files come from the same one.
    """

    location: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    subfolder: str | None = None
    local_files_only: bool = False
    remote: bool = False  # For names from a downloaded file, which must never be read as paths.

    @property
    def is_local(self) -> bool:
        path = Path(self.location)
        is_id = self.location.count("/") == 1 and self.location[0].isalnum()
        return not self.remote and (path.exists() or not is_id)

    def file(self, name: str) -> Path:
        """The local path of `name`, downloaded if need be."""
        if self.is_local:
            path = Path(self.location, self.subfolder or "", name)
            finish_moves(path.parent)
            if not path.is_file():
                raise InputError(f"{path} does not exist. Is {self.location} the right folder?")
            return path

        from huggingface_hub import hf_hub_download

        with _explained(f"find the folder {self.location}, or get {name} from it on the Hub"):
            path = Path(
                hf_hub_download(
                    self.location,
                    name,
                    revision=self.revision,
                    token=self.token,
                    subfolder=self.subfolder,
                    local_files_only=self.local_files_only,
                )
            )
        self.revision = path.parents[len(Path(self.subfolder or "").parts)].name
        return path


def upload(
    files: Sequence[Path],
    repo_id: str,
    *,
    private: bool = True,
    token: str | bool | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> str:
    """Commit `files`, and nothing else, in one commit. Returns the commit's URL.

    `private` applies if the repository is new; an existing one keeps its visibility. A
    `revision` is a branch, which is made if need be, or an open pull request such as `refs/pr/5`.
    """
    from huggingface_hub import CommitOperationAdd, HfApi

    api = HfApi(token=token, library_name="pov-prompts")
    with _explained(f"push to {repo_id}"):
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if revision and not revision.startswith("refs/pr/"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        added = [CommitOperationAdd(Path(subfolder or "", f.name).as_posix(), f) for f in files]
        commit = api.create_commit(
            repo_id, added, commit_message="Upload with pov-prompts", revision=revision
        )
    return commit.commit_url
