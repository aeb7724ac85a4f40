"""The `feedline` command.

Each command is a module here, with `add_arguments(parser)`; `run(args)`, which returns the report that `--json` prints;
and `lines(report)`, which words it. A report that lists "faults" makes the command fail. What the commands
share is in `common`. A module's docstring, from its second paragraph on, ends its `--help`.
"""

import argparse
import contextlib
import importlib
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from feedline import __version__
from feedline.cli.common.output import emit
from feedline.errors import ConfigError, FeedlineError, StateError
from feedline.storage.faults import FileFault, explained

COMMANDS = {
    "inspect": "Show a dataset's format, size, columns and first rows",
    "verify": "Read everything, and list every fault",
    "show": "Show what a training step held",
    "order": "Write an epoch's ids to a .npy file",
    "plan": "Work out a run's steps, downloads, cache and shuffle quality",
    "prepare": "Fetch, decompress and scan ahead of a job",
    "cache": "List, prune or clear this node's cache",
    "bench": "Measure the loading rate, and find the stage that limits it",
    "convert": "Write a dataset as MDS or token files",
}

OK, BAD_DATA, BAD_USAGE, INTERRUPTED, PIPE_CLOSED = 0, 1, 2, 130, 141

# The library's errors name Python's keywords.
_KEYWORD = re.compile(r"(?<![/\w-])(split|columns|format|cache|cache_limit|offline|allow_pickle|last)=")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See '{self.prog} --help'.")


class _Log(logging.Handler):
    """This shows each logged message once, as safe text.

    A masked row's may quote the data, and recurs in every epoch.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._seen:
            self._seen.add(message)
            _show_warning(message)


@contextlib.contextmanager
def _logging_as_text() -> Iterator[None]:
    logger, handler = logging.getLogger("feedline"), _Log()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with warnings.catch_warnings(), _logging_as_text():
            warnings.filterwarnings("default", category=UserWarning)
            warnings.showwarning = _show_warning
            return _run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return _fail("interrupted.", INTERRUPTED)
    except BrokenPipeError:
        with contextlib.suppress(OSError):  # or Python complains again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (ConfigError, StateError) as error:
        return _fail(str(error), BAD_USAGE)
    except (FeedlineError, OSError) as error:
        advice = [note for note in getattr(error, "__notes__", ()) if "\n" not in note]  # not a worker's traceback
        return _fail(" ".join([str(error), *advice]), BAD_DATA)
    except FileFault as fault:
        return _fail(str(explained(fault)), BAD_DATA)


def _run(argv: list[str]) -> int:
    parser = _Parser(prog="feedline", description="Look into training data, and the order in which it is read.")
    parser.add_argument("--version", action="version", version=f"feedline {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=f"{summary}.", allow_abbrev=False)
        if name in argv[:1]:  # only the chosen command is imported
            command = importlib.import_module(f"feedline.cli.{name}")
            command.add_arguments(subparser)
            subparser.epilog = (command.__doc__ or "").partition("\n\n")[2]
            subparser.formatter_class = argparse.RawDescriptionHelpFormatter
            subparser.add_argument("--json", action="store_true", help="print the report as JSON")
    try:
        args = parser.parse_args(argv or ["--help"])
    except SystemExit:  # after --help or --version
        sys.stdout.flush()
        return OK
    report = command.run(args)
    emit([json.dumps(report, allow_nan=False)] if args.json else command.lines(report), sys.stdout)
    return BAD_DATA if report.get("faults") else OK


def _fail(message: str, code: int) -> int:
    flags = [f"{word}= is --{word.replace('_', '-')}" for word in dict.fromkeys(_KEYWORD.findall(message))]
    _tell(f"feedline: {message}")
    if flags:
        _tell(f"For a path on the command line, {' and '.join(flags)}.")
    return code


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    _tell(f"feedline: warning: {message}")


def _tell(line: str) -> None:
    with contextlib.suppress(OSError):
        emit([line], sys.stderr)
