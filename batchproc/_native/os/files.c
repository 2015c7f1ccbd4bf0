/* File locks, and opening files on descriptors that the application is unlikely to reuse. */
#include "os/mappings.h"

#include <errno.h>
#include <fcntl.h>

/* A Claim is an exclusive lock on a file, which the system drops when its holder dies.
 * On POSIX, claims_mutex guards its fields. On Windows only the GIL does. */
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
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

/* The C library's `open` would keep other processes from renaming or deleting the file, and its O_APPEND is a seek
 * and then a write, which two processes can interleave. Of the flags, O_TRUNC is not supported. */
static PyObject *open_file(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *path;
    int flags;
    wchar_t *name;
    if (!PyArg_ParseTuple(args, "Ui", &path, &flags) || !(name = PyUnicode_AsWideCharString(path, NULL)))
        return NULL;
    DWORD access = flags & _O_WRONLY ? FILE_READ_ATTRIBUTES : FILE_GENERIC_READ;
    if (flags & (_O_WRONLY | _O_RDWR))
        access |= flags & _O_APPEND ? FILE_GENERIC_WRITE & ~FILE_WRITE_DATA : FILE_GENERIC_WRITE;
    DWORD creation = !(flags & _O_CREAT) ? OPEN_EXISTING : flags & _O_EXCL ? CREATE_NEW : OPEN_ALWAYS;
    DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, error;
    HANDLE handle;
    Py_BEGIN_ALLOW_THREADS
    handle = CreateFileW(name, access, sharing, NULL, creation, FILE_ATTRIBUTE_NORMAL, NULL);
    error = GetLastError();
    Py_END_ALLOW_THREADS
    PyMem_Free(name);
    if (handle == INVALID_HANDLE_VALUE)
        return PyErr_SetExcFromWindowsErrWithFilenameObject(PyExc_OSError, (int)error, path);
    int fd = _open_osfhandle((intptr_t)handle, _O_NOINHERIT); /* binary, since _O_TEXT is not given */
    if (fd >= 0)
        return PyLong_FromLong(fd);
    PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, path);
    CloseHandle(handle);
    return NULL;
}

static int claim_take(Claim *claim, PyObject *path, bool create, bool Py_UNUSED(lasting))
{
    wchar_t *name = PyUnicode_AsWideCharString(path, NULL);
    if (!name)
        return -1;
    int flags = _O_RDWR | _O_NOINHERIT | (create ? _O_CREAT : 0);
    errno = _wsopen_s(&claim->fd, name, flags, _SH_DENYRW, _S_IREAD | _S_IWRITE);
    if (errno == EACCES)
        errno = EAGAIN; /* Python makes no BlockingIOError of this C library's EWOULDBLOCK */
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
    if (!error)
        return 0;
    errno = error;
    PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, path);
    return -1;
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

PyTypeObject ClaimType = {
    TYPE_HEAD(Claim, 0),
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
#endif
    static PyMethodDef functions[] = {
        {"open_file", open_file, METH_VARARGS, NULL},
#ifndef _WIN32
        {"list_folder", list_folder, METH_O, NULL},
#endif
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
