// SPDX-License-Identifier: MPL-2.0
//! Guests' jobs on old kernels, in hardened directories, and under old versions of systemd.

use super::on_site;
use crate::platform::BUILD_REFUSE;

/// Where the machine has both versions of cgroups, only version 1 is left, as on RHEL 8. It has no `cgroup.kill`.
#[test]
#[ignore = "needs root and MUNGE"]
fn a_guest_needs_no_kernel_after_4_18() {
    let script = r#"
        if [[ $(findmnt -nt cgroup) ]]; then
            findmnt -lnt cgroup2 -o TARGET | xargs -r umount; CGROUPS=$(ls -d $CGROUPS 2>/dev/null || true)
        fi
        cat >sample.sh <<'END'
start
as alice flux run id -un
as alice flux run sh -c 'setsid env -i sh -c "sleep inf & echo \$! >pid" </dev/null >/dev/null 2>&1'
grep -s '^State:.[^Z]' /proc/$(<home/alice/pid)/status || echo daemon gone
killed as alice flux run --mem=64M python3 -c "b'x' * (150 << 20)" | grep -om1 'lack of memory'
id=$(as alice flux submit sh -c 'trap "echo signalled; exit 0" USR1; echo >ready; while :; do sleep 0.05; done')
eventually 'test -s home/alice/ready'; as alice flux job kill -s USR1 $id; as alice flux job attach $id 2>/dev/null
id=$(as alice flux submit --wait-event=start sleep inf); as alice flux cancel $id; as alice flux job wait-event -q $id clean
as alice flux alloc -n1 flux run echo nested
leftovers
END
        export -f start killed"#;
    for system in ["old-kernel", "container"] {
        assert_eq!(
            on_site(&format!("{BUILD_REFUSE}{script}\n./refuse {system} bash -e sample.sh")),
            "alice\ndaemon gone\nlack of memory\nsignalled\nnested",
            "{system}"
        );
    }
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_guest_runs_batch_scripts_and_loads_libpmi_where_tmp_is_noexec_and_cleaned() {
    let script = r#"
        mount --rbind $site $site; mount -o remount,bind,noexec /tmp; cd $site; start
        cat >home/alice/job.sh <<'END'
#!/bin/sh -e
flock -nx $(dirname $(dirname $0)) true || echo locked
flux run python3 -c 'import ctypes; print(ctypes.CDLL("libpmi.so.0").PMI_Init.__name__)'
END
        as alice flux job status $(as alice flux batch -n1 --output=out job.sh); cat home/alice/out
        as alice flux run python3 -c 'import ctypes, os; ctypes.CDLL(os.environ["FLUX_PMI_LIBRARY_PATH"]); print("loaded")'
        leftovers"#;
    assert_eq!(on_site(script), "locked\nPMI_Init\nloaded");
}

/// systemd is played by hand: it makes the cgroups of the slice and its two units, and starts a broker at the top of
/// its own. That works only while the broker's unit has enabled no controller.
#[test]
#[ignore = "needs root, MUNGE and cgroups of version 2"]
fn jobs_are_not_in_the_brokers_unit() {
    let script = r#"
        for cgroup in $CGROUPS; do [[ ! -e $cgroup/cgroup.subtree_control ]] || slice=$cgroup; done
        mkdir $slice/flux{,-jobs}.service; chown -R owner $slice/flux{,-jobs}.service
        echo $$ >$slice/flux.service/cgroup.procs
        for controller in $(<$slice/cgroup.controllers); do echo +$controller >$slice/cgroup.subtree_control || true; done
        export $(sed -n 's/^Environment=//p' shipped/systemd/flux.service); start
        for user in alice owner; do
            as $user flux run --mem=100M grep -o 'flux[-a-z]*.service/flux-[a-z]*' /proc/self/cgroup
        done
        find $slice/flux.service -mindepth 1 -type d; cat $slice/flux.service/cgroup.subtree_control"#;
    assert_eq!(
        on_site(script),
        "flux-jobs.service/flux-imp\nflux-jobs.service/flux-job"
    );
}

#[test]
#[ignore = "needs root, MUNGE and cgroups of version 2"]
fn jobs_run_without_their_unit_and_the_log_says_so() {
    let script = r#"
        export FLUX_JOBS_UNIT=stopped.service; start; as alice flux run echo ran
        as owner flux dmesg | grep -o "jobs stay in the broker's unit""#;
    assert_eq!(on_site(script), "ran\njobs stay in the broker's unit");
}

/// The owner's job leaves rank 1 descriptors for fewer than four shells. So the last job waits there, and its port
/// comes meanwhile.
#[test]
#[ignore = "needs root and MUNGE"]
fn a_guests_launch_that_waits_for_descriptors_still_gets_its_port() {
    let script = r#"
        echo "resource = {noverify = true, config = [{hosts = 'n[0-1]', cores = '0-15'}]}" >>instance.toml
        ulimit -n 1024; start -s2 --test-hosts=n[0-1]; cd home/alice
        submit() { as alice flux submit -o cpu-affinity=off "$@"; }
        large=$(as owner flux submit -o pmi=off --requires=rank:1 --cores=1 --tasks-per-core=325 sleep inf)
        as owner flux job wait-event -qp exec $large shell.start
        submit --cc=1-4 --requires=rank:1 --wait-event=start sleep inf >/dev/null
        id=$(submit -N2 -n2 sh -c 'echo $FLUX_JOB_PORT >port.$FLUX_TASK_RANK')
        eventually 'test -s port.0'; test ! -e port.1
        as owner flux cancel $large
        eventually 'test -s port.1'; cmp port.0 port.1; as alice flux job status $id; echo same"#;
    assert_eq!(on_site(script), "same");
}
