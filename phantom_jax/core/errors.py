"""Exceptions for conditions that the user can fix, and helpers for their messages."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(ValueError):
    """Invalid settings, files or environment. The command line prints it without a traceback."""


class AmbiguousDataError(UserError):
    """The data has several interpretations. The message gives the setting for each."""


class RunMismatchError(UserError):
    """The run directory contains something other than the requested run."""


class DiskFullError(UserError):
    """A write failed for lack of disk space or quota. Its arguments are `(path, reason)`."""

    def __str__(self) -> str:
        path, reason = self.args
        return (
            f"Could not write {path}: {reason}. Is the disk full? Files that were already saved "
            "are intact. Free some space and repeat the command."
        )


class TrainingInterrupted(KeyboardInterrupt):
    """Training saved a checkpoint and stopped after receiving the signal `signal_number`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> UserError:
    """Returns the error for a `name` not in `valid_names`, which suggests the closest match."""
    names = sorted(valid_names)
    [nearest] = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0)
    listing = f" Choose from: {', '.join(names)}." if len(names) <= 12 else ""
    return UserError(f"Unknown {kind} '{name}'. Did you mean '{nearest}'?{listing}")


def format_truncated_list(items: Sequence[str], max_count: int = 3) -> str:
    """Joins the first `max_count` items for a message, and counts the remainder.

    >>> format_truncated_list(["a", "b", "c", "d", "e"])
    'a, b, c and 2 more'
    """
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix
