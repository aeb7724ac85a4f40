"""Who may read the cache and the copies of Hub datasets, which hold private data in the clear.

What we create is closed to other users, unless it lies in a folder that was set up for a group: one with the setgid
bit, or one that its group may write and nobody else may enter. The group then has the access that it has to the folder.
"""

import contextlib
import os
import stat

Path = str | os.PathLike[str]


def make_folder(path: Path) -> None:
    """Creates a folder, and any that are missing above it."""
    if os.path.isdir(path):
        return
    make_folder(os.path.dirname(os.path.abspath(path)))
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, stat.S_IRWXU)
        _share(path)


def open_private(path: Path, flags: int) -> int:
    """Opens a file that may have to be created. It also serves as the `opener` of `open`."""
    fd = os.open(path, flags, stat.S_IRUSR | stat.S_IWUSR)
    _share(path)
    return fd


def restrict(path: Path) -> None:
    """Gives a folder or a file that exists, with all that is in it, the access that a new one would have."""
    if os.path.islink(path):
        return
    _share(path, even_if_private=True)
    if os.path.isdir(path):
        for name in os.listdir(path):
            restrict(os.path.join(path, name))


def close_to_others(folder: Path) -> None:
    """Takes away the access to a folder that a lax umask has given, and leaves that of a group which shares it."""
    with contextlib.suppress(OSError):  # it is missing, or another user's
        status = os.stat(folder)
        if unwanted := status.st_mode & (stat.S_IRWXG | stat.S_IRWXO) & ~_group_access(status):
            os.chmod(folder, stat.S_IMODE(status.st_mode) & ~unwanted)


def _group_access(folder: os.stat_result) -> int:
    """Returns the group's permission bits if a folder was set up for sharing, and otherwise 0."""
    is_for_group_alone = folder.st_mode & stat.S_IWGRP and not folder.st_mode & stat.S_IRWXO
    return folder.st_mode & stat.S_IRWXG if folder.st_mode & stat.S_ISGID or is_for_group_alone else 0


def _share(path: Path, even_if_private: bool = False) -> None:
    """Opens a file or a folder to the group that shares the folder above it, whatever the umask."""
    with contextlib.suppress(OSError):  # it is another user's, or the filesystem has no permissions
        above = os.stat(os.path.dirname(os.path.abspath(path)))
        if group := _group_access(above):
            os.chown(path, -1, above.st_gid)
        if group or even_if_private:
            mode = stat.S_IRWXU | group
            os.chmod(path, mode | stat.S_ISGID * bool(group) if os.path.isdir(path) else mode & 0o666)
