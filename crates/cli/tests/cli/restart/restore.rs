// SPDX-License-Identifier: MPL-2.0
//! Dumps that have running and waiting jobs.

use super::{cluster, instances};
use crate::harness::{assert_mentions, outside};

#[test]
fn a_job_that_was_running_is_lost_and_the_queues_wait_for_the_administrator() {
    let script = r#"
        start '' 'submit -xN1 bash -c "echo words; echo first >>ran; hold go" >first; submit bash -c "echo second >>ran" >second
            written ran; flux dump -q live.tgz; touch go; flux queue drain; flux shutdown --keep-jobs --background; sleep 300'
        for place in -Sstatedir=state -Sstatedir=new ''; do
            flux start $place -Scontent.restore=live.tgz bash -ec 'event $(cat first) clean; code flux job attach $(cat first)
                field $(cat first) exception.note | grep -o "was lost"; field $(cat second) state' 2>err
            grep -c 'queues are stopped' err
        done | xargs; xargs <ran
        start '' 'flux queue status; flux queue start --quiet; flux queue drain'; xargs <ran"#;
    let output = instances(script);
    let each = "was lost SCHED 1";
    assert_mentions(
        &output,
        &[
            each,
            each,
            each,
            "\nfirst second\n",
            "stopped: restored",
            "first second second",
        ],
    );
    assert!(!output.contains("0 was lost"), "{output}");
}

#[test]
fn a_job_in_its_prolog_is_lost_too() {
    let script = r#"
        echo 'job-manager.prolog.command = ["bash", "-c", "echo >>prologs; hold go"]' >conf.toml
        start '-c conf.toml' 'submit bash -c "echo >>ran" >id; written prologs; flux dump -q live.tgz; touch go; flux queue drain'
        start '-c conf.toml -Scontent.restore=live.tgz' 'flux queue drain; field $(cat id) result'; cat prologs ran | wc -l"#;
    assert_eq!(instances(script), "FAILED\n2");
}

#[test]
fn tasks_that_still_run_are_ended_with_their_lost_job() {
    let script = r#"
        start -s2 'submit -N2 bash -c "echo \$\$ >pid.\$FLUX_TASK_RANK; exec sleep 300" >id; written pid.{0,1}
            flux dump -q live.tgz; crash'
        start '-s2 -Scontent.restore=live.tgz' 'event $(cat id) clean; gone $(cat pid.0); gone $(cat pid.1); field $(cat id) result'"#;
    assert_eq!(instances(script), "FAILED");
}

#[test]
fn the_dump_of_an_instance_that_has_ended_leaves_the_queues_running() {
    let script = r#"
        start -Scontent.dump=end.tgz 'submit --urgency=hold echo ran >id'; flux dump -q --statedir=state down.tgz
        for dump in end down; do
            flux start -Scontent.restore=$dump.tgz bash -ec 'flux job urgency $(cat id) 16 >/dev/null; flux job attach $(cat id)'
        done"#;
    assert_eq!(instances(script), "ran\nran");
}

#[test]
fn no_epilog_runs_on_a_node_that_has_taken_the_rank_of_a_lost_job() {
    let script = r#"
        sed -i 's/, { host = "c", parent = "b" }//' conf.toml
        printf '%s\n' '[job-manager.epilog]' 'per-rank = true' 'command = ["sh", "-c", "flux getattr hostname >>epilogs"]' >>conf.toml
        up a b c d; full; both=$(submit -N2 --requires=host:a,c bash -c 'echo >up.$FLUX_TASK_RANK; hold never')
        last=$(submit --requires=host:d bash -c 'echo >up.2; hold never'); written up.{0..2}
        flux dump -q live.tgz; flux shutdown --quiet; for host in a b c d; do gone $(cat $host.pid); done; rm epilogs
        sed -i 's/a,b,c,d/a,c,d/' conf.toml; OPTIONS=-Scontent.restore=live.tgz; up a c d; full
        for id in $both $last; do event $id clean; done; cat epilogs; flux resource drain -n; flux shutdown --quiet"#;
    assert_eq!(cluster(script), "a");
}

#[test]
fn zeros_are_no_dump_however_many() {
    let script = r#"
        flux start -Sstatedir=state flux kvs put k=kept; head -c 10240 /dev/zero >zeros.tar
        for file in /dev/zero zeros.tar; do fails flux start -Sstatedir=state -Scontent.restore=$file true; done
        fails flux start -c /dev/zero true; flux start -Sstatedir=state flux kvs get k"#;
    assert_mentions(&outside(script), &["is not one", "only zeros", "larger than", "kept"]);
}

#[test]
fn an_automatic_dump_and_restore_keep_the_running_jobs() {
    let script = r#"
        OPTIONS='-Scontent.dump=auto -Scontent.restore=auto'
        up a b c d; full; id=$(submit --requires=host:d bash -c 'echo before; echo >up; hold go; echo after'); written up
        stop a; test -L state/dump/RESTORE; up a; full; touch go; flux job attach $id; flux shutdown --quiet"#;
    assert_eq!(cluster(script), "before\nafter");
}
