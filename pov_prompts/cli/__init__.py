"""The `pov-prompts` command. Commands import their work when they run, so `--help` is instant."""

import sys

from pov_prompts._utils.errors import InputError, TrainingError


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and turn what the user can fix into a message with no traceback."""
    try:
        from pov_prompts.cli.app import app

        app(arguments, prog_name="pov-prompts")
    except ModuleNotFoundError as error:
        sys.exit(f"Error: this needs {error.name}. Install it with pip install 'pov-prompts[all]'.")
    except (InputError, TrainingError, OSError) as error:
        sys.exit(f"Error: {error}")
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # torch's, which is not imported here.
            raise
        sys.exit(
            "Error: the device ran out of memory. Repeat the command with --accumulation 4 or "
            "--checkpointing, and it goes on from the last finished epoch."
        )
