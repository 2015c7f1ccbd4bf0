"""Reading a file that may be damaged, and keeping it for inspection."""

import errno
import os

from batchproc.host import files as host
from batchproc.stores.spool import formats
from batchproc.stores.spool.directories import DAMAGED, Entry
from batchproc.stores.spool.quota import Quota


def read_entry(entry: Entry, created: int = 0) -> formats.Contents:
    """A file that can never be read counts as damaged."""
    try:
        return formats.read(entry.signal, entry.path, created)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EIO, errno.EISDIR):
            raise
        return formats.Contents({}, [], True)


def set_aside(quota: Quota, entry: Entry) -> str:
    """Keep a damaged file for inspection, and say where."""
    folder = os.path.join(os.path.dirname(entry.folder), DAMAGED)
    try:
        data = host.read(entry.path)
        os.makedirs(folder, 0o700, exist_ok=True)
        host.write_durably(os.path.join(folder, str(entry.name)), data)
    except OSError:
        return f"{entry.path} cannot be read"
    quota.sweep_soon()  # which counts the copy
    return f"{entry.name} is set aside in {folder}"
