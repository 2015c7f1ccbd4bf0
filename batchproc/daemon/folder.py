"""What the daemon checks of its disk store before it serves."""

from batchproc.host import diagnostics
from batchproc.host import files as host
from batchproc.settings.daemon import Settings, SettingsError
from batchproc.stores.spool import formats
from batchproc.stores.spool.folder import SpoolFolder
from batchproc.stores.spool.stranded import find_stranded


def prepare(settings: Settings, spool: SpoolFolder) -> None:
    """A store would carry on in memory, and then no request could be acknowledged."""
    try:
        host.make_private(spool.path, formats.VERSION_FOLDER)
    except OSError as error:
        raise SettingsError(
            f"cannot use the folder {spool.path} ({error.strerror or error}); "
            f"set {settings.source('store')} to a folder that this user can write, or to memory"
        ) from None


def report_stranded(spool: SpoolFolder) -> None:
    """Warn of each backlog that no running daemon will send. Our own stores must be open."""
    for backlog in find_stranded(spool):
        line = (
            f"{backlog.records} stored {backlog.noun} for {backlog.endpoint} will not be sent, "
            "because their URL, headers or client certificate are not among the present ones. "
            f"To send them in time, add your headers to `{backlog.replay}`. "
            "With --backlog-name, a backlog follows such changes"
        )
        diagnostics.warn(diagnostics.printable(line, 1000))
