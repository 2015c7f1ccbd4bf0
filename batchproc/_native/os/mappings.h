/* Shared file mappings that cannot kill the process.
 *
 * Touching a mapped page raises SIGBUS if its file was truncated, or if the write needs disk space and there
 * is none. Our handler then replaces that page with private memory and marks the mapping as faulted. */
#pragma once

#include "native.h"

typedef struct Mapping Mapping;

/* Maps a file's first `size` bytes at *data; a forked child does not inherit them. NULL with errno set, which is
 * ENOTSUP except on Linux. None of these functions needs the GIL. */
Mapping *mapping_open(int fd, size_t size, uint8_t **data);

/* As mapping_open, but first reserves the bytes on the disk for an empty file. ENOTSUP also means that this
 * filesystem could still run out of room under a mapping. */
Mapping *mapping_create(int fd, size_t size, uint8_t **data);

/* Waits until a mapping's first `size` bytes are on the device. -1 with errno set. */
int mapping_sync(uint8_t *data, size_t size);

void mapping_close(Mapping *mapping);

/* Whether some of the mapping is no longer backed by its file. */
bool mapping_faulted(Mapping *mapping);

/* Call this before touching a mapping. It reinstalls our handler if the application has replaced it, and
 * unblocks SIGBUS in the calling thread. */
void mappings_guard(void);
