// SPDX-License-Identifier: MPL-2.0
//! Run directories on file systems that have no locks, that are mounted `noexec`, or that are cleaned by age.

use super::{refusing, with_faults};
use crate::harness::{assert_mentions, outside};

#[test]
fn an_instance_runs_without_locks_and_a_statedir_names_them() {
    let script = r#"
        flux start bash -ec '
            flux submit --cc=1-3 --wait true >/dev/null; flux job status $(flux batch -n1 --wrap flux run true)
            flux kvs put a=b; flux content flush; flux dump -q all.tgz; flux jobs -an | wc -l' 2>&1
        fails flux start -Sstatedir=state true"#;
    let output = refusing("locks", script);
    assert!(output.starts_with("4\n"), "{output}");
    assert_mentions(&output, &["the mount option `flock`"]);
}

#[test]
fn a_statedir_needs_locks_but_tmpdir_does_not() {
    let script = r#"
        mkdir nolock
        TMPDIR=$PWD/nolock flux start -Sstatedir=state flux run printenv FLUX_JOB_TMPDIR | cut -d- -f1
        fails flux start -Sstatedir=state -Srundir=nolock true
        fails flux start -Sstatedir=nolock true"#;
    assert_mentions(
        &with_faults(script),
        &[
            "/tmp/flux\n",
            "the rundir needs a file system with locks",
            "a statedir needs a file system with locks",
        ],
    );
}

#[test]
fn a_run_directory_is_locked_against_cleaners_while_a_broker_or_a_job_uses_it() {
    let script = r#"
        export check='flock -nx $(flux getattr rundir) echo free || echo locked'
        flux start sh -c "$check"
        flux start -Sstatedir=state bash -ec 'eval "$check"; flock -nx state true || echo locked
            flux getattr rundir >rundir
            flux submit --wait-event=start sh -c "until test -e go; do sleep 0.02; done" >id
            kill -9 $(flux getattr broker.pid)' || true
        flock -nx $(cat rundir) true || echo locked
        touch go; flux start -Sstatedir=state flux job attach $(cat id)"#;
    assert_eq!(outside(script), "locked\nlocked\nlocked\nlocked");
}

#[test]
fn a_statedir_outside_tmp_is_not_guarded_against_cleaners() {
    let script = r#"
        state=$(mktemp -d -p /dev/shm); trap "rm -rf $state" EXIT
        flux start -Sstatedir=$state flock -nx $state echo free"#;
    assert_eq!(outside(script), "free");
}

#[test]
#[ignore = "needs systemd-tmpfiles"]
fn systemd_tmpfiles_leaves_an_instance_alone() {
    let script = r#"
        mkdir -p tmp/litter; echo "d $PWD/tmp - - - 0" >age.conf
        cat >job.sh <<'END'
#!/bin/sh -e
flux run true; systemd-tmpfiles --clean $PWD/age.conf
test ! -e tmp/litter; test -e $0; flux run sh -c 'test -e $FLUX_PMI_LIBRARY_PATH'; echo whole
END
        TMPDIR=$PWD/tmp flux start sh -c 'flux job status $(flux batch -n1 --output=out job.sh)'; cat out"#;
    assert_eq!(outside(script), "whole");
}

#[test]
#[ignore = "needs root"]
fn scripts_and_the_pmi_libraries_work_where_the_run_directory_is_noexec() {
    let script = r#"
        printf '#!/bin/sh -e\necho "script $1"; flux run ./loads; false; echo went on\n' >job.sh
        printf 'echo plain\n' >plain; chmod +x plain
        printf '#!/bin/sh\r\n' >crlf; chmod +x crlf
        cat >loads.c <<'END'
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
int main(void) {
    int has_both = dlopen(getenv("FLUX_PMI_LIBRARY_PATH"), RTLD_NOW) && dlopen("libpmi2.so.0", RTLD_NOW);
    puts(has_both ? "loaded" : dlerror());
}
END
        cc loads.c -o loads -ldl
        cat >test.sh <<'END'
flux run -N2 ./loads
flux job status $(flux batch -n1 --output=out job.sh 'a b') 2>/dev/null || echo $?; cat out
flux run --add-file=plain {{tmpdir}}/plain
flux run --add-file=crlf {{tmpdir}}/crlf 2>&1 || true
flux run --add-file=loads sh -c '$FLUX_JOB_TMPDIR/loads' 2>&1 || true
cp plain tmp; flux run tmp/plain 2>&1 || echo $?
END
        mkdir tmp
        unshare -m sh -c 'mount -t tmpfs -o noexec none tmp && TMPDIR=$PWD/tmp exec flux start -s2 bash -e test.sh'"#;
    assert_mentions(
        &outside(script),
        &[
            "loaded\nloaded\n1\nscript a b\nloaded\n",
            "plain\n",
            "it has CRLF line ends",
            "\"loads\" can't be run or loaded from FLUX_JOB_TMPDIR",
            "tmp/plain: its file system is mounted noexec",
            "126",
        ],
    );
}
