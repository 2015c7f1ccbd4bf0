"""Reading the spans that were open when their process died."""

from tests.support.app import flush_with_recovered


def attributes_of(span):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}


def is_interrupted(span):
    return attributes_of(span).get("batchproc.interrupted") is True


def outcomes(backend):
    """Each span's name, with a "!" before those that were interrupted."""
    return sorted(
        "!" * is_interrupted(span) + span.name for span in backend.spans if span.name != "successor"
    )


def recover(app, backend, **options):
    """Start the next process, let it send what is in the spool, and return the `outcomes`."""
    successor = app(backend.destination(), **options)
    successor.end("successor")
    flush_with_recovered(successor.flush)
    successor.shutdown()
    return outcomes(backend)


def stored_bytes(folder):
    """Empty files are passed over, since Windows lets nobody open a lock that is held."""
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
