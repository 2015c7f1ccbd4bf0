"""`batchproc serve`."""

import logging
import math

from batchproc.cli.flags import with_settings
from batchproc.cli.output import Exit, fail
from batchproc.host import diagnostics
from batchproc.settings.daemon import Settings
from batchproc.stores.shared_server import StoreUnavailable


@with_settings()
def serve(settings: Settings) -> None:
    """Receive OTLP, store it, and deliver it in batches.

    With no --to, it prints what it receives.

    Each flag is also a variable (--max-age-millis is BATCHPROC_MAX_AGE_MILLIS) and a key of the TOML file.

    The exit code is 0 if nothing was lost, 1 if anything was, 2 for a mistake in the settings, and 3 if a
    shared store is unavailable at the start.
    """
    from batchproc.daemon import service

    logging.basicConfig(format="%(message)s")
    diagnostics.logger.setLevel(logging.INFO)
    try:
        lost = service.serve(settings)
    except StoreUnavailable as error:
        fail(error, Exit.UNREACHABLE)
    diagnostics.wait_until_written(math.inf)
    if lost:
        fail(f"stopped, having lost {lost} of the records that were accepted")
    diagnostics.logger.info("batchproc: stopped, and nothing was lost")
