"""The `pov-prompts` command. Commands import their work when they run, so `--help` is instant."""

import sys

from pov_prompts._utils.errors import InputError, TrainingError
from pov_prompts._utils.extras import naming_extras
from pov_prompts._utils.memory import is_out_of_memory


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and turn what the user can fix into a message with no traceback."""
    try:
        with naming_extras():
            from pov_prompts.cli.app import app

            app(arguments, prog_name="pov-prompts")
    except (InputError, ModuleNotFoundError, TrainingError, OSError) as error:
        sys.exit(f"Error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(
            "Error: the device ran out of memory. Close other programs, or choose another "
            "--device. To train in less, repeat the command with --checkpointing or a higher "
            "--accumulation, and it goes on from the last finished epoch."
        )
