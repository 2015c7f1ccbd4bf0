/* The platform's calls for mapped files and ownership locks. */
#ifndef BATCHPROC_FILES_H
#define BATCHPROC_FILES_H

#include "os/mappings.h"

/* Reserves an empty file's first `size` bytes on the disk, and maps them. Returns NULL with errno set;
 * ENOTSUP means that this filesystem could still run out of room under a mapping. Needs no GIL. */
Mapping *file_map(int fd, size_t size, uint8_t **data);

/* Waits until a mapping's first `size` bytes are on the device. -1 with errno set. Needs no GIL. */
int file_sync(uint8_t *data, size_t size);

#endif
