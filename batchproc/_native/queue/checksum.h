#pragma once

#include "native.h"

/* Continues a CRC-32C; start from 0. Set by checksum_init to the processor's own instruction if it has one. */
extern uint32_t (*crc32c)(uint32_t crc, const uint8_t *data, size_t size);

void checksum_init(void);
