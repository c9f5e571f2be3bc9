// SPDX-License-Identifier: MPL-2.0
//! The report on failed jobs that ends `--wait`, `flux queue drain --check` and a batch job's output.

use ferroflux_client::Submitter;
use ferroflux_client::jobspec::JobRequest;
use ferroflux_client::proto::job_manager::Placement;

use crate::harness::{Instance, assert_mentions, inside};

/// Runs a script, and writes each job id in its output as `ID`.
#[track_caller]
fn without_ids(script: &str) -> String {
    inside(&format!(
        "export LC_ALL=C; {{ {script}\n}} 2>&1 | sed -E 's/(^ *|@)f[0-9A-Za-z]+( \\(|:|$)/\\1ID\\2/'"
    ))
}

#[test]
fn failures_are_grouped_by_cause_with_their_inputs_and_last_lines() {
    let output = without_ids(
        r#"flux bulksubmit --quiet --wait sh -c 'printf "first\nno \033$0\n\n" >&2; echo out; exit $1' {0} {1} \
            ::: fig pear plum kiwi :::+ 0 3 4 3 || echo exit $?"#,
    );
    assert_eq!(
        output,
        r"2 jobs: task(s) exited with exit code 3
  ID (pear 3): no \x1bpear
  ID (kiwi 3): no \x1bkiwi
ID (plum 4): task(s) exited with exit code 4
  no \x1bplum
3 of 4 jobs failed; to run them again: flux job rerun @ID
exit 4"
    );
}

#[test]
fn the_last_line_is_read_from_a_file_and_is_that_of_the_last_attempt() {
    let output = without_ids(
        r#"mkdir sub; job='echo try $FLUX_JOB_ATTEMPT >&2; exit 1'
        flux submit --quiet --wait --cwd=sub --error=logs/err sh -c "$job" || true
        flux submit --quiet --wait --retry=1 sh -c "$job" || true
        flux submit --quiet --wait --cc=1-2 --output=all sh -c "$job" || true"#,
    );
    let lines = [
        "\n  logs/err: try 0\n",
        "\n  try 1\n",
        "(cc=2): all, which other jobs may write to: try 0",
    ];
    assert_mentions(&output, &lines);
}

#[test]
fn many_failures_make_a_short_report_that_shows_the_odd_one() {
    let output = without_ids(
        "flux submit --quiet --wait --cc=1-60 sh -c '[ {cc} = 15 ] && echo odd >&2 || echo usual >&2; exit 1' || true",
    );
    assert_mentions(
        &output,
        &["60 jobs: ", "(cc=1): usual", "(cc=15): odd", "and 55 more\n60 of 60"],
    );
    assert_eq!(output.lines().count(), 8, "{output}");
}

#[test]
fn draining_can_check_that_every_job_completed() {
    let output = without_ids(
        "flux submit --quiet --cc=1-3 true; flux queue drain --check
         flux submit --quiet --cc=1-2 sh -c 'echo why >&2; [ {cc} = 1 ]'; flux queue drain
         flux queue drain --check || echo exit $?
         flux cancel $(flux submit --urgency=hold true); flux queue drain --check 2>&1 | tail -1 || true",
    );
    assert_eq!(
        output,
        "ID (cc=2): task(s) exited with exit code 1
  why
flux-queue: 1 of 5 jobs failed; to run it again: flux job rerun @ID
exit 1
flux-queue: 1 of 6 jobs failed, and 1 was canceled"
    );
}

#[test]
fn a_failure_that_has_been_replaced_no_longer_counts() {
    let instance = Instance::start("");
    let ids = instance.run("flux submit --cc=1-2 false; flux queue drain");
    let (mut flux, mut submitter) = (instance.client(), Submitter::default());
    let mut checks = Vec::new();
    for id in ids.lines() {
        submitter.place_next(Placement {
            replaces: Some(id.parse().unwrap()),
            ..Placement::default()
        });
        let jobspec = JobRequest::new(["/bin/true"]).build().unwrap();
        submitter.add(&mut flux, jobspec, &Default::default(), Default::default());
        submitter.flush(&mut flux);
        checks.push(instance.run("flux queue drain --check 2>&1 && echo passed || true"));
    }
    assert_mentions(&checks[0], &["(cc=2)", "1 of 2 jobs failed"]);
    assert_eq!(checks[1], "passed");
}

#[test]
fn a_batch_job_tells_of_its_failed_jobs_and_keeps_its_exit_code() {
    let output = without_ids(
        r#"batch() { flux batch --quiet -n1 --watch --wrap "$1" || echo exit $?; }
        batch 'flux submit --quiet --cc=1-2 sh -c "echo no mesh >&2; exit 1"; flux run true; flux queue drain'
        batch 'flux run true; flux cancel $(flux submit --urgency=hold true)'
        batch 'flux run false 2>/dev/null; exit 7'"#,
    );
    let lines = [
        "(cc=2): no mesh\nflux-batch: 2 of 3 jobs failed\nID: task(s) exited with exit code 1\n",
        "flux-batch: 1 of 1 job failed\n",
        "exit 7",
    ];
    assert_mentions(&output, &lines);
}
