"""Writing to a standard stream from a thread that may stay blocked while the process exits."""

import select


def write_all(descriptor: int, data: bytes) -> None:
    """It bypasses `sys.stdout` and `sys.stderr`, whose locks the interpreter needs as it exits."""
    with open(descriptor, "wb", buffering=0, closefd=False) as file:
        while data:
            if not (count := file.write(data)):  # any program on a terminal can make it non-blocking
                select.select([], [file], [])
            data = data[count or 0 :]
