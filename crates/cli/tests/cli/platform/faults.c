/* SPDX-License-Identifier: MPL-2.0
 *
 * A library for LD_PRELOAD, with the faults that a seccomp filter can't describe.
 *
 * - Files below a directory named `nolock` can't be locked.
 * - While the file $SANDBOX/users-fail exists, the user database gives an I/O error.
 * - While the file $SANDBOX/users-missing exists, it has no user.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

int flock(int fd, int operation) {
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/nolock/")) {
        errno = ENOSYS;
        return -1;
    }
    return REAL(flock)(fd, operation);
}

static int is_set(const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("SANDBOX"), name);
    return access(path, F_OK) == 0;
}

int getpwuid_r(uid_t user, struct passwd *entry, char *buffer, size_t size, struct passwd **found) {
    *found = NULL;
    if (is_set("users-fail")) return EIO;
    if (is_set("users-missing")) return 0;
    return REAL(getpwuid_r)(user, entry, buffer, size, found);
}

int getpwnam_r(const char *name, struct passwd *entry, char *buffer, size_t size, struct passwd **found) {
    *found = NULL;
    if (is_set("users-fail")) return EIO;
    return REAL(getpwnam_r)(name, entry, buffer, size, found);
}
