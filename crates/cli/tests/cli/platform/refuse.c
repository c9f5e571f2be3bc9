/* SPDX-License-Identifier: MPL-2.0
 *
 * refuse WHAT COMMAND...: runs a command under a seccomp filter that stands in for another system.
 *
 *   old-kernel    Linux 4.18: every later system call gives ENOSYS, and every later flag EINVAL.
 *   container     The same, with EPERM for the system calls.
 *   locks         No file can be locked, as on Lustre with `noflock`.
 *   small-masks   sched_getaffinity wants room for 4,096 processors.
 *   affinity      sched_getaffinity is forbidden for every mask of 1,024 processors or more.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The calls that came after Linux 4.18 have these numbers on every architecture. The headers may be too old for them. */
enum { FIRST_NEW_CALL = 424, CLONE3 = 435, FACCESSAT2 = 439 };
enum { NEW_CLONE_PIDFD = 0x1000, NEW_P_PIDFD = 3, NEW_GRND_INSECURE = 4, NEW_MFD_FLAGS = 0x18 };
enum { NEW_PR_GET_AUXV = 0x41555856, NEW_MADV_COLD = 20, NEW_SO_PEERPIDFD = 77 };

static struct sock_filter rules[128];
static unsigned short count;

static void add(unsigned short code, unsigned value, unsigned char skip_if_true, unsigned char skip_if_false) {
    rules[count++] = (struct sock_filter){code, skip_if_true, skip_if_false, value};
}

static void load(size_t offset) { add(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0); }

static void load_argument(int index) {
    load(offsetof(struct seccomp_data, args) + 8 * index + (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? 4 : 0));
}

static void fail_with(int error) { add(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error, 0, 0); }

/* Refuses the calls whose number passes a comparison, such as BPF_JEQ, with `call`. */
static void refuse(int comparison, int call, int error) {
    load(offsetof(struct seccomp_data, nr));
    add(BPF_JMP | comparison | BPF_K, call, 0, 1);
    fail_with(error);
}

/* Refuses a call if the comparison of one of its arguments with `value` has this `outcome`. */
static void refuse_if(int call, int argument, int comparison, unsigned value, int outcome, int error) {
    load(offsetof(struct seccomp_data, nr));
    add(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3);
    load_argument(argument);
    add(BPF_JMP | comparison | BPF_K, value, !outcome, outcome);
    fail_with(error);
}

static void refuse_new_features(int error) {
    /* glibc falls back from these two only on ENOSYS. With EPERM it starts no thread, and shells find no program. */
    refuse(BPF_JEQ, CLONE3, ENOSYS);
    refuse(BPF_JEQ, FACCESSAT2, ENOSYS);
    refuse(BPF_JGE, FIRST_NEW_CALL, error);
    refuse_if(SYS_clone, 0, BPF_JSET, NEW_CLONE_PIDFD, 1, EINVAL);
    refuse_if(SYS_waitid, 0, BPF_JEQ, NEW_P_PIDFD, 1, EINVAL);
    refuse_if(SYS_getrandom, 2, BPF_JSET, NEW_GRND_INSECURE, 1, EINVAL);
    refuse_if(SYS_memfd_create, 1, BPF_JSET, NEW_MFD_FLAGS, 1, EINVAL);
    refuse_if(SYS_prctl, 0, BPF_JEQ, NEW_PR_GET_AUXV, 1, EINVAL);
    refuse_if(SYS_madvise, 2, BPF_JGE, NEW_MADV_COLD, 1, EINVAL);
    refuse_if(SYS_getsockopt, 2, BPF_JEQ, NEW_SO_PEERPIDFD, 1, ENOPROTOOPT);
}

static void refuse_locks(void) {
    const int commands[] = {F_GETLK, F_SETLK, F_SETLKW, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW};
    refuse(BPF_JEQ, SYS_flock, ENOSYS);
    for (size_t index = 0; index < sizeof commands / sizeof *commands; index++)
        refuse_if(SYS_fcntl, 1, BPF_JEQ, commands[index], 1, ENOSYS);
}

int main(int argc, char **argv) {
    const char *what = argc > 2 ? argv[1] : "";
    if (!strcmp(what, "old-kernel"))
        refuse_new_features(ENOSYS);
    else if (!strcmp(what, "container"))
        refuse_new_features(EPERM);
    else if (!strcmp(what, "locks"))
        refuse_locks();
    else if (!strcmp(what, "small-masks"))
        refuse_if(SYS_sched_getaffinity, 1, BPF_JGE, 4096 / 8, 0, EINVAL);
    else if (!strcmp(what, "affinity"))
        refuse_if(SYS_sched_getaffinity, 1, BPF_JGE, 1024 / 8, 1, EPERM);
    else {
        fputs("usage: refuse WHAT COMMAND...\n", stderr);
        return 2;
    }
    add(BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0, 0);
    struct sock_fprog program = {count, rules};
    /* Root need not give up new privileges first, so a setuid flux-imp still works below it. */
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0 ||
        (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0))
        execvp(argv[2], argv + 2);
    perror("refuse");
    return 2;
}
