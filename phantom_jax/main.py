"""The command-line entry point: parses the arguments and calls a command in `cli/`."""

import importlib
import sys
from collections.abc import Sequence

from phantom_jax.cli.parser import parse_arguments
from phantom_jax.core.errors import TrainingInterrupted, UserError
from phantom_jax.core.files import translate_disk_full
from phantom_jax.core.process import exit_on_interrupt, prepare_process


def dispatch(arguments: Sequence[str]) -> None:
    """Runs one command line in this process."""
    command, flags = parse_arguments(arguments)
    with exit_on_interrupt():  # These imports follow parsing so that --help is fast.
        from phantom_jax.core.logging import enable_logging

        module = importlib.import_module(f"phantom_jax.cli.{command}")
    with enable_logging():
        module.run(**flags)


def main() -> None:
    """Runs `sys.argv`, and converts expected failures to a one-line message and an exit status."""
    try:
        with translate_disk_full():
            prepare_process()
            dispatch(sys.argv[1:])
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        sys.exit("Error: Out of memory. Lower train.batch_size or data.image_size.")
    except TrainingInterrupted as interrupt:
        sys.exit(128 + interrupt.signal_number)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
