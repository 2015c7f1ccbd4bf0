#include "os/files.h"
#include "os/threads.h"

#include <errno.h>
#include <fcntl.h>

#ifdef __linux__
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>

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

Mapping *file_map(int fd, size_t size, uint8_t **data)
{
    if (!overwrites_in_place(fd)) {
        errno = ENOTSUP;
        return NULL;
    }
    return fallocate(fd, 0, 0, (off_t)size) < 0 ? NULL : mapping_open(fd, size, data);
}

int file_sync(uint8_t *data, size_t size)
{
    return msync(data, size, MS_SYNC);
}
#else
/* No filesystem elsewhere is known to overwrite in place, so nothing is ever mapped. */
Mapping *file_map(int Py_UNUSED(fd), size_t Py_UNUSED(size), uint8_t **Py_UNUSED(data))
{
    errno = ENOTSUP;
    return NULL;
}

int file_sync(uint8_t *Py_UNUSED(data), size_t Py_UNUSED(size))
{
    Py_UNREACHABLE();
}
#endif

/* A Claim is an exclusive lock on a file, which the system drops when its holder dies. */
typedef struct Claim {
    PyObject_HEAD
    struct Claim *next;
    int fd;           /* -1 once released, or if the mapping holds the lock */
    Mapping *mapping; /* only of a lasting claim */
    uint64_t device, inode;
} Claim;

#ifdef _WIN32
#include <io.h>
#include <share.h>

static int claim_take(Claim *claim, PyObject *path, bool create, bool Py_UNUSED(lasting))
{
    wchar_t *name = PyUnicode_AsWideCharString(path, NULL);
    if (!name)
        return -1;
    int flags = _O_RDWR | _O_NOINHERIT | (create ? _O_CREAT : 0);
    errno = _wsopen_s(&claim->fd, name, flags, _SH_DENYRW, _S_IREAD | _S_IWRITE);
    if (errno == EACCES)
        errno = EWOULDBLOCK;
    if (errno)
        PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, path);
    PyMem_Free(name);
    return claim->fd < 0 ? -1 : 0;
}

static void claim_drop(Claim *claim)
{
    if (claim->fd >= 0)
        _close(claim->fd);
    claim->fd = -1;
}

static bool claim_is_held(Claim *claim)
{
    return claim->fd >= 0;
}
#else
#include <dirent.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>

/* An application that closes every descriptor gets the lowest numbers for the files that it opens next. Ours
 * stay clear of those, so that an operation in progress fails rather than touching the application's file.
 * The kernel's first table has 64 entries, and growing it takes milliseconds. */
enum { LOWEST_DESCRIPTOR = 48 };

static int open_high(const char *path, int flags)
{
    int low = open(path, flags | O_CLOEXEC, 0600);
    int high = low < 0 || low >= LOWEST_DESCRIPTOR ? -1 : fcntl(low, F_DUPFD_CLOEXEC, LOWEST_DESCRIPTOR);
    if (high < 0)
        return low;
    close(low);
    return high;
}

static PyObject *open_file(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *path, *name;
    int flags, fd;
    if (!PyArg_ParseTuple(args, "Ui", &path, &flags) || !PyUnicode_FSConverter(path, &name))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    fd = open_high(PyBytes_AS_STRING(name), flags);
    Py_END_ALLOW_THREADS
    PyObject *result = fd < 0 ? PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, path) : PyLong_FromLong(fd);
    Py_DECREF(name);
    return result;
}

static PyObject *list_folder(PyObject *Py_UNUSED(module), PyObject *path)
{
    PyObject *name;
    if (!PyUnicode_FSConverter(path, &name))
        return NULL;
    char *text = NULL; /* the names, each followed by a slash */
    size_t size = 0;
    int error = 0;
    Py_BEGIN_ALLOW_THREADS
    int fd = open_high(PyBytes_AS_STRING(name), O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    FILE *names = folder ? open_memstream(&text, &size) : NULL;
    for (struct dirent *entry; names && (errno = 0, entry = readdir(folder));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            fprintf(names, "%s/", entry->d_name);
    error = errno;
    if (names && fclose(names) != 0)
        error = ENOMEM;
    if (folder)
        closedir(folder);
    else if (fd >= 0)
        close(fd);
    Py_END_ALLOW_THREADS
    errno = error;
    PyObject *result = error ? PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, path)
                             : PyUnicode_DecodeFSDefaultAndSize(text, (Py_ssize_t)size);
    free(text);
    Py_DECREF(name);
    return result;
}

/* A forked child shares its parent's locks, and would keep them alive. So every claim is listed,
 * and the child closes them all. The mutex guards the list, and is held across a fork. */
static pthread_mutex_t claims_mutex = PTHREAD_MUTEX_INITIALIZER;
static Claim *claims;

/* The application may have closed our descriptor, and its number may now be someone else's. */
static bool owns_descriptor(Claim *claim)
{
    struct stat status;
    return fstat(claim->fd, &status) == 0 && (uint64_t)status.st_dev == claim->device && status.st_ino == claim->inode;
}

static void close_if_ours(Claim *claim)
{
    if (owns_descriptor(claim))
        close(claim->fd);
    claim->fd = -1;
}

static void lock_claims(void)
{
    pthread_mutex_lock(&claims_mutex);
}

static void unlock_claims(void)
{
    pthread_mutex_unlock(&claims_mutex);
}

static bool claim_is_held(Claim *claim)
{
    bool held;
    Py_BEGIN_ALLOW_THREADS
    lock_claims();
    held = claim->fd < 0 ? claim->mapping != NULL : owns_descriptor(claim);
    unlock_claims();
    Py_END_ALLOW_THREADS
    return held;
}

static void disown_claims(void)
{
    for (; claims; claims = claims->next)
        close_if_ours(claims);
    unlock_claims();
}

/* A mapping keeps its file open, and so locked, with no descriptor for the application to close. That does not
 * hold on an overlay filesystem, so this tries the lock again. Returns the descriptor to keep, or -1. */
static int hold_by_mapping(Claim *claim, int fd, const char *path)
{
    uint8_t *never_touched;
    int second = open_high(path, O_RDWR | O_NOFOLLOW);
    if (second < 0)
        return fd;
    if ((claim->mapping = mapping_open(fd, 1, &never_touched))) {
        close(fd);
        if (flock(second, LOCK_EX | LOCK_NB) == 0)
            return second;
        fd = -1;
    }
    close(second);
    return fd;
}

static int claim_take(Claim *claim, PyObject *path, bool create, bool lasting)
{
    PyObject *name;
    if (!PyUnicode_FSConverter(path, &name))
        return -1;
    int error = 0, flags = O_RDWR | O_NOFOLLOW | (create ? O_CREAT : 0);
    Py_BEGIN_ALLOW_THREADS
    struct stat status;
    lock_claims();
    int fd = open_high(PyBytes_AS_STRING(name), flags);
    if (fd < 0 || flock(fd, LOCK_EX | LOCK_NB) < 0 || fstat(fd, &status) < 0)
        error = errno;
    else if (status.st_nlink == 0) /* the previous holder removed it just before letting go */
        error = ENOENT;
    if (!error) {
        claim->fd = lasting ? hold_by_mapping(claim, fd, PyBytes_AS_STRING(name)) : fd;
        claim->device = (uint64_t)status.st_dev;
        claim->inode = status.st_ino;
        claim->next = claims;
        claims = claim;
    }
    else if (fd >= 0)
        close(fd);
    unlock_claims();
    Py_END_ALLOW_THREADS
    Py_DECREF(name);
    if (error) {
        errno = error;
        PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, path);
    }
    return error ? -1 : 0;
}

static void claim_drop(Claim *claim)
{
    Py_BEGIN_ALLOW_THREADS
    lock_claims();
    for (Claim **link = &claims; *link; link = &(*link)->next)
        if (*link == claim) {
            *link = claim->next;
            close_if_ours(claim);
            break;
        }
    if (claim->mapping)
        mapping_close(claim->mapping);
    claim->mapping = NULL;
    unlock_claims();
    Py_END_ALLOW_THREADS
}
#endif

static PyObject *Claim_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    PyObject *path;
    int create = 0, lasting = 0;
    char *names[] = {"path", "create", "lasting", NULL};
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "U|$pp", names, &path, &create, &lasting))
        return NULL;
    Claim *claim = (Claim *)type->tp_alloc(type, 0);
    if (!claim)
        return NULL;
    claim->fd = -1;
    if (claim_take(claim, path, create, lasting) < 0)
        Py_CLEAR(claim);
    return (PyObject *)claim;
}

static PyObject *Claim_release(Claim *claim, PyObject *Py_UNUSED(ignored))
{
    claim_drop(claim);
    Py_RETURN_NONE;
}

static PyObject *Claim_held(Claim *claim, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(claim_is_held(claim));
}

static void Claim_dealloc(Claim *claim)
{
    if (claim->inode || claim->fd >= 0)
        claim_drop(claim);
    Py_TYPE(claim)->tp_free(claim);
}

static PyTypeObject ClaimType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "batchproc._native.Claim",
    .tp_basicsize = sizeof(Claim),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Claim_new,
    .tp_dealloc = (destructor)Claim_dealloc,
    .tp_getset = (PyGetSetDef[]){{"held", (getter)Claim_held, NULL, NULL, NULL}, {0}},
    .tp_methods = (PyMethodDef[]){{"release", METHOD(Claim_release), METH_NOARGS, NULL}, {0}},
};

int files_init(PyObject *module)
{
#ifndef _WIN32
    static bool registered; /* a second registration would lock the mutex twice */
    if (!registered && pthread_atfork(lock_claims, unlock_claims, disown_claims) != 0) {
        PyErr_NoMemory();
        return -1;
    }
    registered = true;
    static PyMethodDef functions[] = {
        {"open_file", open_file, METH_VARARGS, NULL},
        {"list_folder", list_folder, METH_O, NULL},
        {0},
    };
    if (PyModule_AddFunctions(module, functions) < 0)
        return -1;
#endif
    return PyModule_AddType(module, &ClaimType);
}
