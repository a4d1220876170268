"""Syncs, locks and copies the permissions of files."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

_ACL = "system.posix_acl_access"


def sync(path: Path, permissions_of: Path | None = None) -> None:
    """Waits until a file, or the names in a folder, are on the disk.

    It first gets the owner, mode and access control list of `permissions_of`.
    """
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    except PermissionError:
        if is_folder:  # Windows opens no folder, and elsewhere one may be writable only.
            return
        raise
    try:
        if permissions_of is not None:
            _copy_permissions(permissions_of, path)
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not every file system can.
            raise
    finally:
        os.close(descriptor)


def _copy_permissions(source: Path, target: Path) -> None:
    old, new = source.stat(), target.stat()
    mode = stat.S_IMODE(old.st_mode)
    if stat.S_ISDIR(new.st_mode):  # Or it could not be moved to its place.
        mode |= stat.S_IRWXU
    if sys.platform != "win32" and old.st_uid != new.st_uid:
        with contextlib.suppress(OSError):  # Only root may give a file away.
            os.chown(target, old.st_uid, -1)
    if sys.platform != "win32" and old.st_gid != new.st_gid:
        try:
            os.chown(target, -1, old.st_gid)
        except OSError:  # Another group gets no more than everyone had.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # One that it inherited from its folder.
            os.removexattr(target, _ACL)
        with contextlib.suppress(OSError):
            os.setxattr(target, _ACL, os.getxattr(source, _ACL))
    if mode != stat.S_IMODE(target.stat().st_mode):
        target.chmod(mode)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[bool | None]:
    """Tries for an exclusive lock, which ends with the process.

    False if it is held already, and None if the file system has no locks.
    """
    with path.open("ab") as stream:
        is_ours: bool | None = True
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(stream.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            is_ours = False
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK):
                raise
            is_ours = None
        yield is_ours
