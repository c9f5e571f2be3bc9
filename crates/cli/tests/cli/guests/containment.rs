// SPDX-License-Identifier: MPL-2.0
//! The limits that a cgroup enforces on a job.

use super::on_site;
use crate::harness::assert_mentions;

/// `check USER` prints what a job with one core and the second GPU can reach, and whether its daemon dies with it.
const CHECK: &str = r#"
    echo "resource = {noverify = true, config = [{hosts = '$(hostname)', cores = '0', gpus = '0-1', memory = '1G'}]}" \
        >>instance.toml
    check() {
        first=$(as $1 flux submit --resources-shape='slot/gpu' -o cpu-affinity=off sleep infinity)
        as $1 flux job wait-event -q $first start
        as $1 flux run -g1 sh -c 'for n in 0 1; do head -c0 /dev/nvidia$n 2>/dev/null && echo gpu $n; done
            echo number $CUDA_VISIBLE_DEVICES
            setsid env -i sh -c "sleep infinity & echo \$! >pid" </dev/null >/dev/null 2>&1'
        grep -s '^State:.[^Z]' /proc/$(<home/$1/pid)/status || echo daemon gone
        as $1 flux cancel $first; as $1 flux job wait-event -q $first clean; leftovers
    }
"#;
const CHECKED: &str = "gpu 1\nnumber 0\ndaemon gone";

#[test]
#[ignore = "needs root and MUNGE"]
fn a_guest_has_only_its_gpus_and_leaves_no_process() {
    assert_eq!(on_site(&format!("{CHECK} start; check alice")), CHECKED);
}

/// The site's first GPU is divided into two MIG instances. The second job is an instance, whose own job reports.
#[test]
#[ignore = "needs root and MUNGE"]
fn a_guest_has_only_the_capability_files_of_its_mig_instance() {
    let output = on_site(
        r#"
        mount -t tmpfs driver /proc/driver; driver=/proc/driver/nvidia; mkdir /dev/nvidia-caps
        for n in 0 1; do
            mkdir -p $driver/gpus/0000:0$n:00.0
            printf "GPU UUID: GPU-$n\nDevice Minor: $n\n" >$driver/gpus/0000:0$n:00.0/information
        done
        for entry in gi1:12 gi1/ci0:13 gi2:21 gi2/ci0:22; do
            instance=$driver/capabilities/gpu0/mig/${entry%:*}; minor=${entry#*:}
            mkdir -p $instance; echo "DeviceFileMinor: $minor" >$instance/access
            mknod -m 444 /dev/nvidia-caps/nvidia-cap$minor c 510 $minor
        done
        echo 'echo $CUDA_VISIBLE_DEVICES; cd /dev
            for file in nvidia[01] nvidia-caps/*; do if test -r $file; then echo $file; fi; done' >report
        start; flux resource list -s all -no {ngpus}
        first=$(as alice flux submit --resources-shape='slot/gpu' -o cpu-affinity=off sleep infinity)
        as alice flux job wait-event -q $first start
        as alice flux alloc -n1 -g1 flux run -g1 sh $site/report | xargs
        as alice flux cancel $first"#,
    );
    assert_eq!(
        output,
        "3\nMIG-GPU-0/2/0 nvidia0 nvidia-caps/nvidia-cap21 nvidia-caps/nvidia-cap22"
    );
}

/// On a machine that has both versions, each is tried without the other. On any other, this repeats the test above.
#[test]
#[ignore = "needs root and MUNGE"]
fn either_version_of_cgroups_serves() {
    for kind in ["cgroup", "cgroup2"] {
        let hide = format!(
            r#"if [[ $(findmnt -nt cgroup) && $(findmnt -nt cgroup2) ]]; then
                findmnt -lnt {kind} -o TARGET | xargs umount; CGROUPS=$(ls -d $CGROUPS 2>/dev/null || true)
            fi"#
        );
        assert_eq!(
            on_site(&format!("{CHECK} {hide}; start; check alice")),
            CHECKED,
            "without {kind}"
        );
    }
}

#[test]
#[ignore = "needs root, MUNGE and cgroups of version 2"]
fn a_guest_cannot_leave_their_cgroup_or_make_it_too_deep_to_remove() {
    let output = on_site(
        r#"
        cat >job.sh <<'END'
            for cgroup in $CGROUPS; do (echo 0 >$cgroup/cgroup.procs) 2>/dev/null && echo escaped; done
            cd $(findmnt -lnt cgroup2 -o TARGET)$(sed -n 's/^0:://p' /proc/self/cgroup)
            for file in ../cgroup.procs ../cgroup.max.depth; do (echo 0 >$file) 2>/dev/null && echo escaped; done
            setsid env -i sleep infinity </dev/null >/dev/null 2>&1 &
            # Some kernels allow a name that is longer than a file's.
            python3 -c 'import os, sys
name = "x" * (4095 if os.system("mkdir %s 2>/dev/null" % ("y" * 300)) == 0 else 255)
for _ in range(3): os.mkdir(name); os.chdir(name)
print(sys.argv[1], file=open("cgroup.procs", "w"), flush=True)' $! && echo buried
END
        start
        as alice flux run bash $site/job.sh; leftovers"#,
    );
    assert_eq!(output, "buried");
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_site_can_contain_all_of_the_owners_jobs() {
    // Only root may withhold devices, so this instance is root's, and has no guests.
    let script = format!(
        "{CHECK} sed -i 1,2d instance.toml; as() {{ (cd $site/home/$1; \"${{@:2}}\"); }}; start --conf=exec.cgroup.owner-jobs=all; check owner"
    );
    assert_eq!(on_site(&script), CHECKED);
}

#[test]
#[ignore = "needs root and MUNGE"]
fn cores_and_memory_are_limited() {
    let output = on_site(
        r#"
        start -s2 --conf=exec.cgroup.memory-per-core=200M
        eat() { echo "data = b'x' * ($1 << 20); print('ate', $1)"; }
        for user in alice owner; do
            as $user flux run --mem=100M python3 -c "$(eat 40)"
            killed as $user flux run --mem=100M python3 -c "$(eat 150)"
        done
        as owner flux run python3 -c "$(eat 250)"
        killed as bob flux run python3 -c "$(eat 250)"
        as bob flux run --mem=50M sh -c 'python3 -c "$0"; true' "$(eat 150)" 2>&1
        bound=$(as owner flux run grep Cpus_allowed_list /proc/self/status)
        [[ $(as bob flux run -o cpu-affinity=off taskset -c 0-1023 grep Cpus_allowed_list /proc/self/status) == "$bound" ]]
        [[ -z $(leftovers) && $(as bob flux resource info 2>&1) != *'no cgroup can limit'* ]]"#,
    );
    let killed = |limit| format!("killed for lack of memory, of which the job may use {limit} on this node");
    let [small, usual, large] = ["50M", "100M", "200M"].map(killed);
    assert_mentions(
        &output,
        &["ate 40", &usual, "ate 40", &usual, "ate 250", &large, &small],
    );
}

#[test]
#[ignore = "needs root and MUNGE"]
fn a_limit_that_cannot_be_enforced_is_reported() {
    let output = on_site(
        r#"
        findmnt -lnt cgroup,cgroup2 -o TARGET | xargs umount
        start -s2
        as bob flux resource info 2>&1 >/dev/null
        as owner flux run --mem=1M echo unlimited
        id=$(as bob flux submit true); as bob flux job wait-event -q --count=2 $id requeue
        as bob flux job explain $id; as bob flux cancel $id; as owner flux resource drain -no {ranks}"#,
    );
    let limits = [
        "the cores of guests' jobs",
        "the memory of guests' jobs",
        "the memory of the owner's jobs",
    ];
    assert_mentions(
        &output,
        &[&limits[..], &["unlimited", "no cgroup file system is writable", "0-1"]].concat(),
    );
}

#[test]
#[ignore = "needs root and MUNGE"]
fn the_report_of_limits_follows_the_configuration() {
    let output = on_site(
        r#"
        findmnt -lnt cgroup,cgroup2 -o TARGET | xargs umount
        start -s2
        owners() { as bob flux resource info 2>&1 | grep -c "of the owner's jobs" || true; }
        owners
        { cat instance.toml; echo 'exec.cgroup.owner-jobs = "none"'; } | as owner flux config load
        owners"#,
    );
    assert_eq!(output, "1\n0");
}

#[test]
#[ignore = "needs root and MUNGE"]
fn memory_per_core_holds_on_each_shared_node_and_on_no_whole_one() {
    let output = on_site(
        r#"
        start -s2 --conf=exec.cgroup.memory-per-core=60M
        eat='import os, sys
if os.environ["FLUX_TASK_RANK"] == sys.argv[1]: data = b"x" * (200 << 20); print("ate on", sys.argv[2])'
        killed as bob flux run --resources-shape='[node/slot{a}/[core;memory=300{unit:MB}];node/slot{b}/core]' python3 -c "$eat" 1 shared
        as bob flux run -N1 python3 -c "$eat" 0 whole
        mixed='[slot{a}/node;slot{b}/core]'
        as bob flux run --resources-shape=$mixed python3 -c "$eat" 0 mixed
        killed as bob flux run --resources-shape=$mixed python3 -c "$eat" 1 shared
        { cat instance.toml; echo 'exec.cgroup.memory-per-core = "60M"'; echo 'sched.node-exclusive = true'; } | as owner flux config load
        as bob flux run python3 -c "$eat" 0 exclusive"#,
    );
    assert_mentions(
        &output,
        &[
            "may use 60M",
            "ate on whole\nate on mixed",
            "may use 60M",
            "ate on exclusive",
        ],
    );
}
