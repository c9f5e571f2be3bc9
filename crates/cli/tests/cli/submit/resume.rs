// SPDX-License-Identifier: MPL-2.0
//! `--resume`.

use ferroflux_client::jobspec::{Fingerprint, JobRequest};
use ferroflux_client::{Errno, ResumeStep, Resumption, SubmitAnswer, Submitter, WantedJob};

use crate::harness::{Instance, Sandbox, inside};

#[test]
fn a_sweep_continues_its_array_though_it_was_first_submitted_plainly() {
    let output = inside(
        r#"sweep() { flux bulksubmit --wait "$@" 2>/dev/null || true; }
         work='echo {0} >>log; [ {0} != c -o -e mended ]'
         sweep sh -c "$work" ::: a b b c >first; rm log; touch mended
         sweep --resume sh -c "$work" ::: new c b b b a >second
         sort log | xargs; sort -u second | wc -l
         [ $(head -1 first) = $(tail -1 second) ] && echo same
         flux jobs --arrays -a -no '{njobs} {ncompleted}'"#,
    );
    assert_eq!(output, "b c new\n6\nsame\n6 6");
}

#[test]
fn jobs_that_may_do_other_work_are_not_skipped() {
    let output = inside(
        r#"resume() { flux submit --resume --urgency=hold "$@"; }
         batch() { printf '#!/bin/sh\n%s\n' $1 >job.sh; flux batch --resume --urgency=hold -n1 job.sh; }
         all() {
             resume "$@" true; resume --env=A=1 true; resume --env=A=2 true; resume --input=/dev/null true
             resume --cc=1-2 true; resume --job-name=n true; resume --cwd=/ true; batch one; batch two
         }
         all >first; export INHERITED=1; all -t 5m --dependency=singleton --job-name=true >second
         cmp first second; sort -u first | wc -l; flux cancel --all 2>/dev/null"#,
    );
    assert_eq!(output, "10");
}

#[test]
fn commands_that_race_submit_each_job_once() {
    let output = inside(
        "for n in 1 2 3; do flux submit --resume --urgency=hold --cc=1-5000 true >ids$n & done; wait
         cmp ids1 ids2; cmp ids1 ids3; flux jobs --arrays -no {njobs}; flux cancel --all 2>/dev/null",
    );
    assert_eq!(output, "5000");
}

#[test]
fn it_holds_after_a_purge_a_rerun_and_a_restart() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "campaign.sh",
        "a=$(flux submit --resume sh -c 'echo a >>log')
         flux submit --resume --dependency=afterok:$a sh -c 'echo b >>log; test -e mended' >b
         flux submit --resume --cc=1-2 sh -c 'echo {cc} >>log; [ {cc} = 1 -o -e mended ]' >copies
         flux submit --resume sh -c 'echo r >>log; test -e rerun' >r
         flux queue drain
         test -e rerun || { touch rerun; flux job rerun --quiet --wait $(cat r); }
         flux job purge --force --num-limit=0 >/dev/null 2>&1",
    );
    let output = sandbox.outside(
        "run() { : >log; flux start -Sstatedir=state sh -e campaign.sh; sort log | xargs; }
         run; touch mended; run; run; echo end",
    );
    assert_eq!(output, "1 2 a b r r\n2 b\n\nend");
}

#[test]
fn the_output_of_skipped_jobs_is_kept() {
    let output = inside(
        r#"sweep() { file=$1; shift; flux bulksubmit --quiet --resume --wait --job-name=${file%%.*} --output=$file echo {} ::: "$@"; }
         sweep all a b; sweep all c b a; sort all | xargs
         sweep each.{seq} a; sweep each.{seq} b a; xargs <each.0"#,
    );
    assert_eq!(output, "a b c\na b");
}

#[test]
fn jobs_of_another_array_are_skipped_with_a_warning() {
    let output = inside(
        "flux bulksubmit --quiet --wait echo {} ::: a; flux bulksubmit --quiet --wait echo {} ::: b c
         flux bulksubmit --quiet --wait --resume echo {} ::: a b c d 2>&1 | grep -c '1 of the 4 jobs'
         flux jobs --arrays -a -no {njobs} | sort | xargs",
    );
    assert_eq!(output, "1\n1 3");
}

#[test]
fn a_command_that_has_lost_its_turn_submits_nothing() {
    let instance = Instance::start("");
    let jobspec = JobRequest::new(["/bin/true"]).build().unwrap();
    let wanted = [WantedJob {
        fingerprint: Fingerprint::of(&jobspec),
        index: None,
        cc: None,
    }];
    // Each connection closes at once, as that of a killed command does, while its job is still to arrive.
    let plan = || Resumption::begin(&mut instance.client(), &wanted).unwrap().steps[0];
    let (mut flux, mut submitter) = (instance.client(), Submitter::default());
    for step in [plan(), plan()] {
        let ResumeStep::Submit(placement) = step else {
            panic!("no job has been submitted yet");
        };
        submitter.place_next(placement);
        submitter.add(&mut flux, jobspec.clone(), &Default::default(), Default::default());
    }
    submitter.flush(&mut flux);
    let results: Vec<_> = submitter
        .take_answers()
        .into_iter()
        .map(SubmitAnswer::into_result)
        .collect();
    assert_eq!(results[0].as_ref().unwrap_err().errno, Errno::EAGAIN);
    assert!(matches!(plan(), ResumeStep::Skip(job) if Ok(job.id) == results[1]));
    flux.job_outcome(results[1].clone().unwrap()).unwrap();
}
