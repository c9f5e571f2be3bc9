// SPDX-License-Identifier: MPL-2.0
//! An instance that has only some memory or some time. Scripts on the `PATH` stand in for `squeue` and `qstat`.

use crate::harness::{Sandbox, assert_mentions, outside};

/// Makes the script's instances part of Slurm job 7, which ends at the time in the file `end`.
const IN_SLURM: &str = r#"
mkdir bin; export PATH=$PWD/bin:$PATH SLURM_JOB_ID=7
printf '#!/bin/sh\nend=$(cat $SANDBOX/end) && echo 7 RUNNING 1:00 $end\n' >bin/squeue; chmod +x bin/squeue
from_now() { echo $(($(date +%s) + $1)); }
hours() { awk '{print ($1 > 1e9) ? "unlimited" : int($1 / 3600 + 0.5)}'; }
export -f from_now hours
"#;

#[test]
fn the_end_comes_from_slurm_pbs_or_the_option() {
    let script = r#"
        left() { flux start "$@" flux run flux job timeleft | hours; }
        SLURM_JOB_END_TIME=$(from_now 3600) left
        SLURM_JOB_END_TIME=$(from_now -60) left
        from_now 7200 >end
        SLURM_JOB_END_TIME=$(from_now 3600) left -s2
        left -t 60; left -s2 -t 3h; left -Sallocation.job=none
        flux start sh -c 'flux module reload resource; flux module reload sched-simple; flux job timeleft' | hours

        unset SLURM_JOB_ID
        echo '#!/bin/sh
            echo "    job_state = R"; echo "    Resource_List.walltime = 05:00:00"
            date -d "1 hour ago" "+    stime = %a %b %e %T %Y"' >bin/qstat; chmod +x bin/qstat
        TZ=EST5 PBS_JOBID=7.server left
        flux start -t 3h flux run flux start -t 2h flux job timeleft | hours"#;
    let out = outside(&format!("{IN_SLURM}{script}"));
    assert_eq!(out.replace('\n', " "), "1 unlimited 2 1 2 unlimited 2 4 2");
}

#[test]
fn bad_settings_are_refused() {
    let out = outside("fails flux start -t soon true; fails flux start -Sallocation.job=lsf:1 true");
    assert_mentions(&out, &["invalid duration", "allocation.job", "slurm:ID"]);
}

#[test]
fn a_job_is_warned_of_the_end_of_a_slurm_job_and_outlives_one_that_does_not_come() {
    let script = r#"
        export SLURM_JOB_END_TIME=$(from_now 12) END=$(from_now 14)
        echo 'trap "echo warned" USR1; until (($(date +%s) > END)); do sleep 0.1; done; echo alive' >job
        flux start flux run --signal=USR1@5s bash job 2>/dev/null"#;
    assert_eq!(outside(&format!("{IN_SLURM}{script}")), "warned\nalive");
}

#[test]
fn an_extension_of_the_slurm_job_reaches_running_and_waiting_jobs() {
    let script = r#"
        from_now 100 >end
        flux start -Sstatedir=state bash -ec '
            running=$(flux submit --wait-event=start --resources-shape="slot/core{-x}" sleep 300)
            waiting=$(flux submit -t 1h --resources-shape="slot/core{-x}" true)
            from_now 7200 >end
            event $waiting clean; field $waiting result
            flux job timeleft $running | hours'"#;
    assert_eq!(outside(&format!("{IN_SLURM}{script}")), "COMPLETED\n2");
}

#[test]
fn a_job_that_does_not_fit_runs_at_the_next_start() {
    let script = r#"
        flux start -t 10m flux run -t 1h echo no statedir
        flux start -t 10m -Sstatedir=state bash -ec '
            long=$(flux submit -xN1 -t 1h touch long); flux submit --dependency=afterok:$long touch after >/dev/null
            flux run -t 1m echo short
            flux jobs -no "{contextual_info}" $long; flux job explain $long
            fails flux queue drain; fails flux watch $long; fails flux job status $long
            fails flux run -t 2h touch run'
        test ! -e long
        flux start -t 3h -Sstatedir=state flux queue drain; ls after long run"#;
    let why = "limit exceeds the instance's time left";
    let one = "1 job has a time limit longer";
    let parts = [
        "no statedir\nshort",
        why,
        why,
        one,
        one,
        one,
        "still waits",
        "2 jobs",
        "after\nlong\nrun",
    ];
    assert_mentions(&outside(script), &parts);
}

#[test]
fn the_time_limit_warns_requeues_and_ends_the_instance() {
    let script = r#"
        echo 'test $FLUX_JOB_ATTEMPT = 0 || exit 0; trap "touch warned" USR1; while :; do sleep 0.1; done' >job
        flux start -s2 -t 8s -Sstatedir=state sh -c '
            flux submit --requeue --signal=USR1@2s bash job >id; sleep 300' 2>&1 || echo exit $?
        ls warned
        flux start -Sstatedir=state bash -c 'flux queue drain; flux jobs -no "{result} {attempts}" $(<id)'"#;
    assert_mentions(
        &outside(script),
        &["time limit of 8s", "exit 129", "warned\nCOMPLETED 2"],
    );
}

#[test]
#[ignore = "needs root"]
fn the_brokers_in_a_cgroup_share_its_memory() {
    let script = r#"
        within() { flux run --mem=500M -o pmi=off env -u FLUX_URI -u FLUX_JOB_ID flux start "$@"; }
        try='for size; do flux run --mem=$size true 2>/dev/null && echo yes || echo no; done'
        within sh -c "$try" - 500M 501M
        within -s2 sh -c "$try" - 250M 251M
        within --conf=resource.norestrict=true sh -c "$try" - 501M"#;
    assert_eq!(Sandbox::new().inside("", script), "yes\nno\nyes\nno\nyes");
}
