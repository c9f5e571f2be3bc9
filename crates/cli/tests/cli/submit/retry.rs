// SPDX-License-Identifier: MPL-2.0
//! The options that let a job run again, and the commands that wait for such a job.

use serde_json::{Value, json};

use crate::harness::{assert_mentions, configured, inside, outside};

/// The three attributes in the jobspec that a script prints.
fn attributes(script: &str) -> Value {
    let system = serde_json::from_str::<Value>(&outside(script)).unwrap()["attributes"]["system"].take();
    json!([system["retry"], system["retry-delay"], system["requeue"]])
}

#[test]
fn options_and_directives_become_attributes() {
    let batch = r"printf '#!/bin/sh\n#flux: -n1 --requeue\n' | flux batch --dry-run";
    assert_eq!(attributes("flux run --dry-run true"), json!([null, null, null]));
    assert_eq!(
        attributes("flux submit --dry-run --retry=3 --retry-delay=2m true"),
        json!([3, 120, null])
    );
    assert_eq!(
        attributes("flux alloc --dry-run -n1 --no-requeue --requeue true"),
        json!([null, null, true])
    );
    assert_eq!(attributes(batch), json!([null, null, true]));
    assert_eq!(attributes(&format!("{batch} --no-requeue")), json!([null, null, false]));
    assert_eq!(
        outside("flux bulksubmit --dry-run --retry={} true ::: 2"),
        "bulksubmit: submit --retry=2 true"
    );
}

#[test]
fn a_bad_value_is_refused_by_name() {
    for (command, message) in [
        ("submit --retry=-1 true", "--retry: expected a number from 0 to 65535"),
        (
            "submit --retry=1 --retry-delay=soon true",
            "--retry-delay: invalid duration",
        ),
        (
            "submit --retry=1 --retry-delay=inf true",
            "retry-delay: expected a finite",
        ),
        ("submit --retry=1 --retry-on=0 true", "--retry-on: expected exit codes"),
        (
            "submit --retry=1 --retry-grow=2 true",
            "--retry-grow: expected time=FACTOR",
        ),
        ("submit --retry=1 --no-requeue true", "retry implies requeue"),
        ("submit -S retry=1.5 true", "system.retry: invalid type"),
        ("alloc -n1 --retry=1", "need a command, or --bg"),
    ] {
        assert_mentions(&outside(&format!("fails flux {command}")), &[message]);
    }
    let raw = r#"flux run --dry-run --retry=1 true | sed 's/"retry":1/"retry":"1"/' | fails flux job submit"#;
    assert_mentions(&inside(raw), &["attributes.system.retry: invalid type"]);
}

#[test]
fn those_who_wait_see_only_the_last_attempt() {
    let output = inside(
        r#"task='echo $FLUX_JOB_CC.$FLUX_JOB_ATTEMPT; [ $FLUX_JOB_ATTEMPT = $FLUX_JOB_CC ] || exit 4'
        for wait in --wait '--wait -v' --wait-event=free --wait-event=start; do
            code=0; flux submit --quiet --cc=0-2 --retry=1 $wait sh -c "$task" 2>err || code=$?
            echo $code $(grep -c 'exit code 4' err)
        done
        flux submit --quiet --cc=0-1 --retry=1 --watch sh -c "$task" | sort | xargs"#,
    );
    assert_eq!(output, "4 1\n4 1\n4 1\n0 0\n0.0 1.0 1.1");
}

#[test]
fn a_background_allocation_is_awaited_until_an_attempt_is_ready() {
    let output = inside(
        r#"mkdir bin; printf '#!/bin/sh\n[ $FLUX_JOB_ATTEMPT = 1 ] && exec %s "$@"\n' $(which flux) >bin/flux; chmod +x bin/flux
        id=$(flux alloc --bg -n1 --retry=1 --env=PATH=$PWD/bin:$PATH)
        flux proxy $id flux getattr instance-level; field $id attempts; flux cancel $id"#,
    );
    assert_eq!(output, "1\n2");
}

#[test]
fn an_update_changes_the_retries_of_a_job_that_waits() {
    let output = inside(
        "id=$(flux submit --urgency=hold false); fails flux update $id retry=many
         flux update $id retry=2 retry-delay=1ms; flux job urgency $id default; event $id clean; field $id attempts",
    );
    assert_mentions(&output, &["system.retry: invalid type", "\n3"]);
}

#[test]
fn a_policy_makes_requeue_the_default() {
    let script = r#"for option in --debug --no-requeue; do
            flux job info $(flux submit --urgency=hold $option true) jobspec | grep -o '"requeue": *[a-z]*'
        done | tr -d ' '"#;
    let output = configured("", "[policy.jobspec.defaults.system]\nrequeue = true", script);
    assert_eq!(output, "\"requeue\":true\n\"requeue\":false");
}
