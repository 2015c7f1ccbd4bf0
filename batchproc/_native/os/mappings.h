/* Shared file mappings that cannot kill the process.
 *
 * Touching a mapped page raises SIGBUS if its file was truncated, or if the write needs disk space and there
 * is none. Our handler then replaces that page with private memory and marks the mapping as faulted. */
#ifndef BATCHPROC_MAPPINGS_H
#define BATCHPROC_MAPPINGS_H

#include "native.h"

typedef struct Mapping Mapping;

/* Maps a file's first `size` bytes at *data; a forked child does not inherit them. NULL with errno set, which is
 * ENOTSUP away from Linux. None of these functions needs the GIL. */
Mapping *mapping_open(int fd, size_t size, uint8_t **data);

void mapping_close(Mapping *mapping);

/* Whether some of the mapping is no longer backed by its file. */
bool mapping_faulted(Mapping *mapping);

/* Call this before touching a mapping. It reinstalls our handler if the application has replaced it, and
 * unblocks SIGBUS in the calling thread. */
void mappings_guard(void);

#endif
