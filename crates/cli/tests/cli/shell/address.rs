// SPDX-License-Identifier: MPL-2.0
//! A job's first host and its port, and each task's share of the cores and GPUs.

use super::cluster;
use crate::harness::outside;

#[test]
fn all_tasks_have_the_same_first_host_and_port() {
    let script = r#"
        echo 'test $1 = $FLUX_JOB_FIRST_HOST:$FLUX_JOB_PORT && echo $1' >task
        FLUX_JOB_PORT=1 run -N3 -n6 --requires=rank:1-3 sh task '{{first_host}}:{{port}}' | uniq -c >seen
        awk -F'[ :]+' '{print $2, $3, ($4 > 1024)}' seen

        id=$(submit -N2 -n2 sh -c 'echo $FLUX_JOB_FIRST_HOST:$FLUX_JOB_PORT >at.$FLUX_TASK_RANK; exec sleep 600')
        written at.0 at.1
        flux job exec -r1 $id sh -c 'echo $FLUX_JOB_FIRST_HOST:$FLUX_JOB_PORT' | cmp - at.0"#;
    assert_eq!(cluster(4, script), "6 n1 1");
}

#[test]
fn jobs_of_all_instances_on_a_host_have_different_ports() {
    // Each task has its port until all ten have written theirs.
    let script = r#"
        echo 'echo $FLUX_JOB_PORT >>ports; until test $(wc -l <ports) = 10; do sleep 0.05; done' >task
        cat >jobs <<'END'
flux submit -N1 sh -c '(. ./task) & exec flux start flux run sh task' >/dev/null
flux submit --cc=1-2 -N1 sh task >/dev/null
flux submit -N2 sh -c 'test $FLUX_TASK_RANK = 0 || . ./task' >/dev/null
flux queue drain
END
        flux start -s5 sh -e jobs & flux start -s5 sh -e jobs; wait $!
        sort -u ports | wc -l"#;
    assert_eq!(outside(script), "10");
}

#[test]
#[ignore = "needs root"]
fn a_port_is_never_ephemeral_and_is_free_again_after_its_job() {
    let script = r#"
        echo 'test $FLUX_JOB_PORT -gt 61000
            test $FLUX_TASK_RANK != 0 || grep -c @flux-job-port-$FLUX_JOB_PORT /proc/net/unix' >task
        cat >script <<'END'
ip link set lo up; echo 15000 61000 >/proc/sys/net/ipv4/ip_local_port_range
flux start -s2 bash -ec 'for nodes in 1 2; do
    flux run -N$nodes sh -e task
    eventually "! grep -q flux-job-port /proc/net/unix"
done'
END
        unshare --net bash -e script"#;
    assert_eq!(outside(script), "1\n1");
}

#[test]
fn a_job_whose_launch_waits_for_the_port_can_be_canceled_or_go_on() {
    let script = r#"
        kill -STOP $(flux exec -r1 flux getattr broker.pid | tee broker)
        both() { submit -N2 -n2 --requires=rank:1-2 --wait-event=start "$@"; }
        canceled=$(both sleep 600); kept=$(both printenv FLUX_JOB_PORT)
        flux cancel $canceled; kill -CONT $(cat broker)
        flux job attach $kept | uniq -c | awk '{print $1}'; event $canceled clean; field $canceled result"#;
    assert_eq!(cluster(3, script), "2\nCANCELED");
}

#[test]
fn a_launch_that_waits_for_the_port_outlasts_a_restart() {
    let script = r#"
        start() { flux start -s3 -Sstatedir=state bash -ec "$1"; }
        start 'flux run -N3 true; pids=$(flux exec -l flux getattr broker.pid | sort -n | cut -d" " -f2)
            kill -STOP $(flux exec -r1 flux getattr broker.pid)
            flux submit -N2 --requires=rank:1-2 --wait-event=start printenv FLUX_JOB_PORT >id; kill -9 $pids' || true
        start 'flux job attach $(cat id)' | uniq -c | awk '{print $1}'"#;
    assert_eq!(outside(script), "2");
}

#[test]
fn a_task_on_a_node_with_fewer_tasks_has_no_larger_share() {
    let script = r#"
        show() { run -l -o gpu-affinity=per-task "$@" sh -c 'echo $FLUX_TASK_NCORES {{task.ncores}} $CUDA_VISIBLE_DEVICES' | sort | xargs; }
        show -N2 -n3 -c2 -g1; show -N1; show -N1 --tasks-per-node=2"#;
    assert_eq!(
        cluster(2, script),
        "0: 2 2 0 1: 2 2 1 2: 2 2 0\n0: 4 4 0,1\n0: 2 2 0 1: 2 2 1"
    );
}
