"""Writing a command's output file whole, and never over another unasked."""

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO

from feedline.errors import ConfigError


def require_free(path: str, force: bool) -> None:
    if not os.path.isdir(folder := os.path.dirname(os.path.abspath(path))):
        raise ConfigError(f"There is no folder {folder}.")
    if not path or (os.path.exists(path) and not os.path.isfile(path)):
        raise ConfigError(f"{path!r} is not a regular file. Choose another name.")
    if os.path.lexists(path) and not force:
        raise ConfigError(f"{path} exists. Pass --force to replace it, or choose another name.")


@contextlib.contextmanager
def new_file(path: str, force: bool) -> Iterator[BinaryIO]:
    """It gets its name only once it is complete."""
    partial = os.path.join(os.path.dirname(path), f".feedline-{os.urandom(6).hex()}.part")
    try:
        with open(partial, "xb") as file:
            yield file
        require_free(path, force)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)
