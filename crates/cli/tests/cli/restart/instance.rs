// SPDX-License-Identifier: MPL-2.0
//! A whole instance that is killed or shut down, and started again.

use super::instances;
use crate::harness::{assert_mentions, inside};

#[test]
fn jobs_run_on_and_keep_their_output_and_status() {
    let script = r#"
        task='echo before; echo $PPID >up.$FLUX_TASK_RANK; hold go; seq 400000; echo >done.$FLUX_TASK_RANK; exit 3'
        export task
        start '-s3 -Stbon.topo=kary:1' 'submit -N3 -n3 bash -c "$task" >id; written up.{0..2}; crash'
        touch go; written done.{0..2}
        start '-s3 -Stbon.topo=kary:1' 'flux job attach -l $(cat id) >out 2>/dev/null || echo $?
            flux job eventlog -p exec $(cat id) | cut -d" " -f2 | sort | uniq -d'
        for task in 0 1 2; do sed -n "s/^$task: //p" out | cmp - <(echo before; seq 400000); gone $(cat up.$task); done
        ls -d flux-* 2>/dev/null || true"#;
    assert_eq!(instances(script), "3");
}

#[test]
fn a_host_with_nothing_to_do_leaves_its_results_and_exits() {
    let script = r#"
        start '' 'submit bash -c "echo \$PPID >host; hold go; echo last words; exit 4" >id; written host; crash'
        touch go; gone $(cat host)
        start '' 'flux job attach $(cat id) 2>/dev/null || echo $?'"#;
    assert_eq!(instances(script), "last words\n4");
}

#[test]
fn a_job_whose_host_has_died_too_fails_and_does_not_run_again() {
    let script = r#"
        start '' 'submit bash -c "echo ran >>ran; sleep 300 & echo \$PPID \$! >pids; wait" >id; written pids; crash'
        read host child <pids; kill -9 $host; gone $host
        start '' 'event $(cat id) clean; field $(cat id) exception.note'
        gone $child; cat ran"#;
    assert_mentions(
        &instances(script),
        &["the shell host has died, or the node has restarted\nran"],
    );
}

#[test]
fn a_host_that_no_broker_can_find_ends_its_tasks() {
    let script = r#"
        start '' 'submit bash -c "echo \$\$ >pid; exec sleep 300" >id; written pid; flux getattr rundir >dir; crash'
        rm -r $(cat dir); gone $(cat pid)
        start '' 'event $(cat id) clean; field $(cat id) result'"#;
    assert_eq!(instances(script), "FAILED");
}

#[test]
fn time_limits_hold_while_the_instance_is_down() {
    let script = r#"
        start -s2 'submit -t1h bash -c "echo \$\$ >quick; hold go" >in-time
            submit -t1h --signal=USR1@1s bash -c "trap \"echo warned\" USR1; echo \$\$ >slow; hold never" >late
            written quick slow
            for job in in-time late; do
                flux update $(cat $job) duration=$(field $(cat $job) runtime | awk "{print \$1 + 6}")s
                event $(cat $job) resource-update
            done
            flux job tasks $(cat in-time) >/dev/null; flux job tasks $(cat late) >/dev/null; crash'
        touch go; gone $(cat quick); gone $(cat slow)
        start -s2 'for job in $(cat in-time late); do event $job clean; field $job result; done
            flux job attach $(cat late) 2>/dev/null || true'"#;
    assert_eq!(instances(script), "COMPLETED\nTIMEOUT\nwarned");
}

#[test]
fn input_signals_and_cancellation_reach_a_job_that_was_taken_up() {
    let script = r#"
        start -s2 'submit -N2 -n2 bash -c "echo >up.\$FLUX_TASK_RANK; cat" >cat; written up.{0,1}; crash'
        start -s2 'echo hello | flux job attach $(cat cat)
            submit bash -c "trap \"echo >got\" USR1; echo >up; hold never" >id; written up; crash'
        start -s2 'flux job tasks $(cat id) >/dev/null; flux job kill -s USR1 $(cat id); written got; crash'
        start -s2 'flux cancel $(cat id); event $(cat id) clean; field $(cat id) result'"#;
    assert_eq!(instances(script), "hello\nhello\nCANCELED");
}

#[test]
fn input_that_was_under_way_arrives_once() {
    let script = r#"
        start '' 'seq 300000 | flux run bash -c "read first; echo >up; hold go; echo \$first; cat" >out & echo $! >pid
            written up; crash'
        touch go; start '' 'gone $(cat pid)'; seq 300000 | cmp - out && echo same"#;
    assert_eq!(instances(script), "same");
}

#[test]
fn pmi_goes_on_from_the_middle_of_a_barrier() {
    let script = r#"
        cat >task <<'END'
me=$FLUX_TASK_RANK
ask 'cmd=init pmi_version=1 pmi_subversion=1' >/dev/null; name=$(ask cmd=get_my_kvsname); name=${name##*=}
test $me = 0 && ask 'cmd=publish_name service=s port=p' >/dev/null
ask cmd=barrier_in >/dev/null; ask "cmd=put kvsname=$name key=k$me value=v$me" >/dev/null
echo >up.$me; test $me = 1 && hold go
ask cmd=barrier_in >/dev/null
ask "cmd=get kvsname=$name key=k$((1 - me))" | grep -o 'v[01]'; ask 'cmd=lookup_name service=s' | grep -o port=p
END
        start -s2 'submit -N2 -n2 bash task >id; written up.{0,1}; crash'
        touch go; start -s2 'flux job attach $(cat id) | sort'"#;
    assert_eq!(instances(script), "port=p\nport=p\nv0\nv1");
}

#[test]
fn a_batch_job_and_its_jobs_run_on() {
    let script = r#"
        echo '#!/bin/bash
            flux run -o cpu-affinity=off -N2 bash -c "echo >up.\$FLUX_TASK_RANK; hold go; echo inner"
            eventually "test \$(flux job timeleft) -gt 4000"; echo longer' >script
        start -s2 'flux batch -N2 -t1h -o cpu-affinity=off --output=out script >id; written up.{0,1}; crash'
        touch go
        start -s2 'flux update $(cat id) duration=3h; event $(cat id) clean; field $(cat id) result'; cat out"#;
    assert_eq!(instances(script), "COMPLETED\ninner\ninner\nlonger");
}

#[test]
fn a_batch_job_can_begin_while_the_instance_is_down() {
    let script = r#"
        start '' 'submit bash -c "echo >up; hold go; echo \$\$ >pid; exec flux start flux getattr instance-level" >id
            written up; crash'
        touch go; written pid; eventually "test -n \"\$(find /proc/$(cat pid)/fd -lname 'socket:*')\""
        start '' 'flux job attach $(cat id)'"#;
    assert_eq!(instances(script), "1");
}

#[test]
fn a_shutdown_can_keep_the_jobs_and_the_hooks_that_it_cuts_short_run_again() {
    let script = r#"
        printf '%s\n' '[job-manager.epilog]' 'per-rank = true' \
            'command = ["bash", "-c", "echo >>epilogs; hold go"]' >conf.toml
        options='-s3 -c conf.toml'
        start "$options" 'submit --requires=rank:2 true >short; written epilogs
            submit -N2 -n2 bash -c "echo before; echo >up.\$FLUX_TASK_RANK; hold go; echo after" >id; written up.{0,1}
            flux shutdown --keep-jobs --background; sleep 300'
        touch go
        start "$options" 'flux job attach $(cat id) | sort | xargs; flux queue drain
            flux jobs -ano "{result} {exception.occurred}"; flux resource drain -n'"#;
    assert_eq!(
        instances(script),
        "after after before before\nCOMPLETED False\nCOMPLETED False"
    );
}

#[test]
fn jobs_cannot_be_kept_without_a_state_directory() {
    assert_mentions(
        &inside("fails flux shutdown --keep-jobs; flux run echo alive"),
        &["statedir", "alive"],
    );
}

#[test]
fn a_start_that_fails_harms_no_job() {
    let script = r#"
        start '' 'submit bash -c "echo >up; hold go; echo done" >id; written up; crash'
        fails flux start -Sstatedir=state --conf=resource.path=missing true >/dev/null
        touch go; start '' 'flux job attach $(cat id)'"#;
    assert_eq!(instances(script), "done");
}

#[test]
fn jobs_run_on_when_only_the_first_broker_or_the_launcher_or_its_process_group_is_killed() {
    let script = r#"
        start -s3 'submit -N3 -n3 bash -c "echo >up.\$FLUX_TASK_RANK; hold go; echo done" >id; written up.{0..2}
            flux exec -x0 flux getattr broker.pid >pids; kill -9 $(flux getattr broker.pid)' || true
        for pid in $(cat pids); do gone $pid; done
        for group in '' -; do
            setsid bash -c 'echo $$ >launcher; exec "$@"' - flux start -Sstatedir=state -s3 bash -c \
                'flux exec flux getattr broker.pid >brokers; mv brokers ready; exec sleep 300' &
            written ready; kill -9 $group$(cat launcher); for pid in $(cat ready); do gone $pid; done; rm ready
        done
        touch go; start -s3 'flux job attach $(cat id) | xargs'"#;
    assert_eq!(instances(script), "done done done");
}

#[test]
fn a_run_directory_that_was_made_for_a_test_instance_stays_for_its_jobs() {
    let script = r#"
        start '-s2 --rundir=run' 'submit bash -c "echo >up; hold go; echo done" >id; written up; crash'
        touch go; start '-s2 --rundir=run' 'flux job attach $(cat id)'"#;
    assert_eq!(instances(script), "done");
}

#[test]
fn jobs_are_found_by_a_start_with_another_tmpdir() {
    let script = r#"
        mkdir one two
        TMPDIR=$PWD/one start -s2 'submit -N2 bash -c "echo >up.\$FLUX_TASK_RANK; hold go; echo done" >id; written up.{0,1}; crash'
        touch go; TMPDIR=$PWD/two start -s2 'flux job attach $(cat id)'
        TMPDIR=$PWD/two start -s2 'basename $(dirname $(flux getattr rundir))'"#;
    assert_eq!(instances(script), "done\ndone\ntwo");
}

#[test]
fn a_look_at_the_state_harms_no_running_job_and_skips_no_prolog() {
    let script = r#"
        echo 'job-manager.prolog.command = ["bash", "-c", "test ! -e slow || { echo >>prologs; hold go; }"]' >conf.toml
        start '-s3 -c conf.toml' 'submit -N2 bash -c "echo >up.\$FLUX_TASK_RANK; hold go; echo done" >id; written up.{0,1}
            touch slow; submit echo second >next; written prologs; crash'
        flux start --recovery=state flux jobs -no {state}
        touch go; start '-s3 -c conf.toml' 'for job in id next; do flux job attach $(cat $job); done; wc -l <prologs'"#;
    assert_eq!(instances(script), "RUN\nRUN\ndone\ndone\nsecond\n2");
}

#[test]
fn a_job_keeps_its_namespace_its_files_and_its_resources() {
    let script = r#"
        cat >task <<'END'
flux kvs put mine=key; echo file >$FLUX_JOB_TMPDIR/mine; read first; cat /proc/$PPID/comm; echo >up; hold go
flux kvs get mine; cat $FLUX_JOB_TMPDIR/mine -; flux kvs put later=too; echo >over
END
        seq 2 >input
        start '' 'submit -xN1 --input=input bash -e task >id; written up; submit -n1 test -e over >next
            submit --dependency=afterok:$(cat id) echo dependent >last; crash'
        start '' 'flux jobs -no {state} | sort | xargs; touch go; flux job attach $(cat id); flux job status $(cat next)
            flux job attach $(cat last); flux job info $(cat id) guest.later'"#;
    assert_eq!(
        instances(script),
        "DEPEND RUN SCHED\nshell-host\nkey\nfile\n2\ndependent\ntoo"
    );
}

#[test]
fn a_job_that_has_changed_size_runs_on() {
    let script = r#"
        start -s3 'submit -N2 -n2 --requires=rank:0-2 bash -c "echo >up.\$FLUX_TASK_RANK; hold go; echo \$FLUX_TASK_RANK" >id
            written up.{0,1}; flux job grow $(cat id) -N1 >/dev/null; flux job shrink $(cat id) 1 >/dev/null; crash'
        start -s3 'flux job tasks $(cat id) >/dev/null; flux job exec $(cat id) flux getattr rank 2>/dev/null | sort | xargs
            flux run -o cpu-affinity=off -xN1 flux getattr rank; touch go; flux job attach $(cat id)'"#;
    assert_eq!(instances(script), "0 2\n1\n0");
}

#[test]
fn a_new_program_takes_up_the_jobs_and_a_plain_shutdown_ends_them() {
    let script = r#"
        mkdir bin; built=$(which flux); install $built bin; PATH=$PWD/bin:$PATH
        start -s2 'submit bash -c "echo >up; hold go; flux getattr size" >id
            submit bash -c "echo \$\$ >pid; exec sleep 300" >endless; written up pid
            flux shutdown --keep-jobs --background; sleep 300'
        install $built bin
        start -s2 'touch go; flux job attach $(cat id); flux run -o cpu-affinity=off -N2 -n2 flux getattr size'
        gone $(cat pid); start -s2 'field $(cat endless) result'"#;
    assert_eq!(instances(script), "2\n2\n2\nCANCELED");
}

#[test]
fn a_broker_that_cannot_come_back_fails_its_jobs_and_no_other() {
    let script = r#"
        start '-s3 --test-exit-mode=leader' 'submit --requires=rank:1 bash -c "echo >up.1; hold go; echo done" >safe
            submit --requires=rank:2 bash -c "echo \$\$ >up.2; exec sleep 300" >id; written up.{1,2}
            kill -9 $(flux exec -r2 flux getattr broker.pid); event $(cat id) clean; field $(cat id) exception.type
            touch go; flux job attach $(cat safe)'
        start -s3 'gone $(cat up.2)'"#;
    assert_eq!(instances(script), "node-failure\ndone");
}
