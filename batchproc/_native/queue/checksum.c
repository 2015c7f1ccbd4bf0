#include "queue/checksum.h"

static uint32_t table[256];

static uint32_t by_table(uint32_t crc, const uint8_t *data, size_t size)
{
    crc = ~crc;
    while (size--)
        crc = table[(crc ^ *data++) & 0xFF] ^ (crc >> 8);
    return ~crc;
}

uint32_t (*crc32c)(uint32_t, const uint8_t *, size_t) = by_table;

#if defined(__GNUC__) && defined(__x86_64__)
#include <nmmintrin.h>
#if defined(__clang__) && __clang_major__ >= 16 /* zig's clang turns crc32 off by name, which sse4.2 does not undo */
#define HARDWARE __attribute__((target("sse4.2,crc32")))
#else
#define HARDWARE __attribute__((target("sse4.2")))
#endif
#define HAS_HARDWARE __builtin_cpu_supports("sse4.2")
#define STEP_WORD _mm_crc32_u64
#define STEP_BYTE _mm_crc32_u8
#elif defined(__aarch64__) && defined(__ARM_FEATURE_CRC32) && PY_LITTLE_ENDIAN
#include <arm_acle.h>
#define HARDWARE
#define HAS_HARDWARE true
#define STEP_WORD __crc32cd
#define STEP_BYTE __crc32cb
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__) && PY_LITTLE_ENDIAN
#include <arm_acle.h>
#include <sys/auxv.h>
#define HARDWARE __attribute__((target("+crc")))
#define HAS_HARDWARE (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define STEP_WORD __crc32cd
#define STEP_BYTE __crc32cb
#endif

#ifdef HARDWARE
HARDWARE static uint32_t by_hardware(uint32_t crc, const uint8_t *data, size_t size)
{
    uint64_t state = ~crc, word;
    for (; size >= 8; data += 8, size -= 8) {
        memcpy(&word, data, 8);
        state = STEP_WORD(state, word);
    }
    while (size--)
        state = STEP_BYTE((uint32_t)state, *data++);
    return ~(uint32_t)state;
}
#endif

void checksum_init(void)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78 : 0);
        table[byte] = crc;
    }
#ifdef HARDWARE
    if (HAS_HARDWARE)
        crc32c = by_hardware;
#endif
}
