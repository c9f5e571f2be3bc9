// SPDX-License-Identifier: MPL-2.0
//! `--resume`.

use ferroflux_client::jobspec::JobRequest;
use ferroflux_client::{Errno, ResumeStep, Resumption, SubmitAnswer, Submitter, WantedJob};

use crate::harness::{Instance, Sandbox, assert_mentions, inside};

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
    let wanted = [WantedJob::new(&jobspec)];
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

/// Runs `script` on one statedir for each list of inputs, with a purge after it, and gives what each run has logged.
fn logs_of_runs(script: &str, inputs: &[&str]) -> String {
    let sandbox = Sandbox::new();
    let purge = "flux queue drain; flux job purge --force --num-limit=0 >/dev/null 2>&1";
    sandbox.write("campaign.sh", format!("{script}\n{purge}"));
    let mut runs = "run() { : >log; flux start -Sstatedir=state sh -e campaign.sh $1; echo [$(sort log)]; }".to_owned();
    for inputs in inputs {
        runs += &format!("\nrun '{inputs}'");
    }
    sandbox.outside(&runs).replace('\n', " ")
}

#[test]
fn a_completed_job_runs_again_only_if_its_prerequisites_have() {
    let script = "setup=$(flux submit true)
        id=$(flux bulksubmit --resume --dependency=afterok:$setup sh -c 'echo {} >>log' ::: $@ | tail -1)
        id=$(flux submit --resume --cc=1-2 --dependency=afterok:@$id sh -c 'echo g{cc} >>log' | tail -1)
        id=$(flux submit --resume --cc=1-2 --dependency=aftercorr:@$id sh -c 'echo h{cc} >>log' | tail -1)
        id=$(flux submit --resume --dependency=afterany:@$id sh -c 'echo i >>log')
        flux submit --quiet --resume --dependency=afterok:$id sh -c 'echo j >>log'";
    assert_eq!(
        logs_of_runs(script, &["a b", "b a", "c a b", "a b c"]),
        "[a b g1 g2 h1 h2 i j] [] [c g1 g2 h1 h2 i j] []"
    );
}

#[test]
fn a_job_that_still_waits_for_its_array_covers_what_that_gains() {
    let script = "campaign() {
            id=$(flux bulksubmit --resume sh -c 'echo {} >>log' ::: $@ | tail -1)
            flux submit --quiet --resume --dependency=afterok:@$id sh -c 'echo gather >>log'
        }
        flux queue stop --quiet; campaign a; campaign $@; flux queue start --quiet";
    assert_eq!(logs_of_runs(script, &["a b", "a b"]), "[a b gather] []");
}

#[test]
fn a_failed_job_leaves_its_array_with_its_input_and_returns_with_it() {
    let script = "flux queue stop --quiet
        id=$(flux bulksubmit --resume sh -c 'echo {0} >>log; [ {0} != bad ]' ::: $@ 2>err | tail -1)
        grep -o 'left' err >>log || true
        flux submit --quiet --resume --dependency=afterok:@$id sh -c 'echo gather >>log' 2>/dev/null || true
        flux queue start --quiet";
    assert_eq!(
        logs_of_runs(script, &["a b bad", "a", "a b c", "a b c", "a b bad c"]),
        "[a b bad] [] [c gather left] [] [bad]"
    );
}

#[test]
fn failures_without_a_record_are_reported() {
    let output = inside(
        "id=$(flux submit --cc=1-2 test {cc} = 1 | tail -1); flux queue drain
         flux job purge --force $id >/dev/null 2>&1; fails flux watch @$id
         fails flux bulksubmit --quiet --wait -N{} false ::: 1 999",
    );
    assert_mentions(
        &output,
        &[
            "1 purged job did not complete",
            "2 of 2 jobs failed; to run what is left",
        ],
    );
}

#[test]
fn a_job_that_has_left_its_array_is_neither_reported_nor_rerun_as_a_dependent() {
    let output = inside(
        "flux queue stop --quiet; first=$(flux submit test -e ready)
         sweep() { flux bulksubmit --quiet --resume --dependency=afterok:$first sh -c 'echo {} >>log' ::: $@ 2>/dev/null; }
         sweep a b; flux queue start --quiet; flux queue drain
         flux queue stop --quiet; first=$(flux submit --resume test -e ready); sweep a
         flux queue start --quiet; flux queue drain; touch ready
         flux job rerun --quiet --wait $first; flux queue drain --check; cat log",
    );
    assert_eq!(output, "a");
}
