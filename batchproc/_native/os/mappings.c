#include "os/mappings.h"
#include "os/threads.h"

#include <errno.h>

#if USES_LINUX
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>

enum { RECHECK_NANOSECONDS = 100 * 1000, MAX_REPEATED_FAULTS = 64 };

/* The signal handler walks the list without a lock, so entries are atomic, and are reused but never freed. */
struct Mapping {
    Mapping *next;
    atomic_bool in_use, faulted;
    _Atomic(uint8_t *) data;
    _Atomic(uint8_t *) copying; /* the page that the handler is reading */
    atomic_size_t size;
    atomic_ulong generation;
};

static _Atomic(Mapping *) mappings;
static struct sigaction displaced;
static atomic_size_t page_size;

/* A page that could not be written can still be read, and keeps its contents. Reading one that was truncated
 * away faults again, and that nested call replaces it with zeros. */
static bool make_private(Mapping *mapping, uint8_t *page)
{
    const int access = PROT_READ | PROT_WRITE, flags = MAP_PRIVATE | MAP_ANONYMOUS;
    mapping->faulted = true;
    if (atomic_exchange(&mapping->copying, page) == page)
        return mmap(page, page_size, access, flags | MAP_FIXED, -1, 0) != MAP_FAILED;
    uint8_t *copy = mmap(NULL, page_size, access, flags, -1, 0);
    if (copy == MAP_FAILED)
        return false;
    memcpy(copy, page, page_size);
    return mremap(copy, page_size, page_size, MREMAP_MAYMOVE | MREMAP_FIXED, page) != MAP_FAILED;
}

static bool repair(uint8_t *address)
{
    for (Mapping *mapping = mappings; mapping; mapping = mapping->next) {
        uint8_t *data = mapping->data;
        size_t offset = (uintptr_t)address - (uintptr_t)data;
        if (data && offset < mapping->size && mapping->generation == fork_generation)
            return make_private(mapping, address - offset % page_size);
    }
    return false;
}

/* Gives the application's own SIGBUS to the handler that we displaced. That handler may in turn have displaced
 * ours, and raise the signal again (faulthandler does), or have been disabled since, and repair nothing.
 * Both cases end in the default action rather than a loop. */
static void forward(int number, siginfo_t *info, void *context)
{
    static atomic_bool forwarding;
    static _Atomic(void *) last_address;
    static atomic_int repeats;
    bool sent = info->si_code <= 0;
    repeats = !sent && atomic_exchange(&last_address, info->si_addr) == info->si_addr ? repeats + 1 : 0;
    if (displaced.sa_handler == SIG_IGN && sent)
        return;
    if (displaced.sa_handler == SIG_DFL || displaced.sa_handler == SIG_IGN || (sent && forwarding) ||
        repeats > MAX_REPEATED_FAULTS) {
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    forwarding = true;
    if (displaced.sa_flags & SA_SIGINFO)
        displaced.sa_sigaction(number, info, context);
    else
        displaced.sa_handler(number);
    forwarding = false;
}

static void on_sigbus(int number, siginfo_t *info, void *context)
{
    int saved = errno;
    if (info->si_code <= 0 || !repair(info->si_addr))
        forward(number, info, context);
    errno = saved;
}

/* Nothing tells us when a handler or a mask changes, and a system call for every record would cost too much. */
void mappings_guard(void)
{
    static _Atomic int64_t checked_at;
    static _Thread_local int64_t unblocked_at;
    int64_t now = monotonic_nanos(), before = checked_at;
    if (now - unblocked_at >= RECHECK_NANOSECONDS) {
        unblocked_at = now;
        unblock_signal(SIGBUS); /* a fault with it blocked kills the process, whatever the handler */
    }
    if (now - before < RECHECK_NANOSECONDS || !atomic_compare_exchange_strong(&checked_at, &before, now))
        return;
    struct sigaction current, ours = {.sa_sigaction = on_sigbus, .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
    if (sigaction(SIGBUS, NULL, &current) == 0 && current.sa_sigaction != on_sigbus) {
        displaced = current;
        sigaction(SIGBUS, &ours, NULL);
    }
}

static Mapping *unused_entry(void)
{
    Mapping *mapping = mappings;
    while (mapping && (mapping->in_use || atomic_exchange(&mapping->in_use, true)))
        mapping = mapping->next;
    if (!mapping && (mapping = calloc(1, sizeof(Mapping)))) {
        mapping->in_use = true;
        mapping->next = mappings;
        while (!atomic_compare_exchange_weak(&mappings, &mapping->next, mapping))
            ;
    }
    return mapping;
}

Mapping *mapping_open(int fd, size_t size, uint8_t **data)
{
    Mapping *mapping = unused_entry();
    if (!mapping)
        return NULL;
    if ((*data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED) {
        mapping->in_use = false;
        return NULL;
    }
    /* A child's copy of the mapping would keep a deleted file's space allocated, and a lock on it held. */
    madvise(*data, size, MADV_DONTFORK);
    page_size = (size_t)sysconf(_SC_PAGESIZE);
    mapping->faulted = false;
    mapping->copying = NULL;
    mapping->size = size;
    mapping->generation = fork_generation;
    mapping->data = *data;
    return mapping;
}

void mapping_close(Mapping *mapping)
{
    uint8_t *data = atomic_exchange(&mapping->data, NULL);
    if (mapping->generation == fork_generation)
        munmap(data, mapping->size);
    mapping->in_use = false;
}

bool mapping_faulted(Mapping *mapping)
{
    atomic_signal_fence(memory_order_seq_cst); /* the caller's writes may be what faults */
    return mapping->faulted;
}

enum { EXT = 0xEF53, XFS = 0x58465342, TMPFS = 0x01021994, OVERLAY = 0x794C7630, PROBE = 1 << 16 };

/* Copy-on-write and network filesystems need new space for every write, whatever was reserved, so a mapping
 * there would fault whenever the disk filled. Only these qualify. */
static bool overwrites_in_place(int fd)
{
    struct statfs system;
    if (fstatfs(fd, &system) < 0)
        return false;
    if (system.f_type != OVERLAY)
        return system.f_type == EXT || system.f_type == XFS || system.f_type == TMPFS;
    /* An overlay hides what lies under it, but btrfs and ZFS cannot collapse a range. */
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur >= 2 * PROBE && ftruncate(fd, 2 * PROBE) == 0 &&
           fallocate(fd, FALLOC_FL_COLLAPSE_RANGE, 0, PROBE) == 0 && ftruncate(fd, 0) == 0;
}

Mapping *mapping_create(int fd, size_t size, uint8_t **data)
{
    if (!overwrites_in_place(fd)) {
        errno = ENOTSUP;
        return NULL;
    }
    return fallocate(fd, 0, 0, (off_t)size) < 0 ? NULL : mapping_open(fd, size, data);
}

int mapping_sync(uint8_t *data, size_t size)
{
    return msync(data, size, MS_SYNC);
}
#else
/* No filesystem elsewhere is known to overwrite in place, so nothing is ever mapped. */
Mapping *mapping_open(int Py_UNUSED(fd), size_t Py_UNUSED(size), uint8_t **Py_UNUSED(data))
{
    errno = ENOTSUP;
    return NULL;
}

Mapping *mapping_create(int fd, size_t size, uint8_t **data)
{
    return mapping_open(fd, size, data);
}

int mapping_sync(uint8_t *Py_UNUSED(data), size_t Py_UNUSED(size))
{
    Py_UNREACHABLE();
}

void mapping_close(Mapping *Py_UNUSED(mapping))
{
    Py_UNREACHABLE();
}

bool mapping_faulted(Mapping *Py_UNUSED(mapping))
{
    Py_UNREACHABLE();
}

void mappings_guard(void)
{
}
#endif
