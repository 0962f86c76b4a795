/* Loaded before the C library, this makes one chosen allocation of one thread fail. */
#define _GNU_SOURCE
#include <errno.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

static __thread long countdown __attribute__((tls_model("initial-exec")));

/* Fail the nth allocation from now, or with 0 none. Return what was left of the last count. */
long fail_allocation(long n) {
    long left = countdown;
    countdown = n;
    return left;
}

static int fails(void) {
    if (countdown <= 0 || --countdown) return 0;
    errno = ENOMEM;
    return 1;
}

void *malloc(size_t size) { return fails() ? NULL : __libc_malloc(size); }
void *calloc(size_t n, size_t size) { return fails() ? NULL : __libc_calloc(n, size); }
void *realloc(void *old, size_t size) { return fails() ? NULL : __libc_realloc(old, size); }

void *mmap64(void *at, size_t size, int access, int flags, int file, off64_t offset) {
    return fails() ? MAP_FAILED : (void *)syscall(SYS_mmap, at, size, access, flags, file, offset);
}
