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
    assert_eq!(attributes("flux submit --dry-run --retry=3 --retry-delay=2m true"), json!([3, 120, null]));
    assert_eq!(attributes("flux alloc --dry-run -n1 --no-requeue --requeue true"), json!([null, null, true]));
    assert_eq!(attributes(batch), json!([null, null, true]));
    assert_eq!(attributes(&format!("{batch} --no-requeue")), json!([null, null, false]));
    assert_eq!(outside("flux bulksubmit --dry-run --retry={} true ::: 2"), "bulksubmit: submit --retry=2 true");
}

#[test]
fn a_bad_value_is_refused_by_name() {
    for (command, message) in [
        ("submit --retry=-1 true", "--retry: expected a number from 0 to 65535"),
        ("submit --retry=1 --retry-delay=soon true", "--retry-delay: invalid duration"),
        ("submit --retry=1 --retry-delay=inf true", "retry-delay: expected a finite"),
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
fn a_policy_makes_requeue_the_default() {
    let script = r#"for option in --debug --no-requeue; do
            flux job info $(flux submit --urgency=hold $option true) jobspec | grep -o '"requeue": *[a-z]*'
        done | tr -d ' '"#;
    let output = configured("", "[policy.jobspec.defaults.system]\nrequeue = true", script);
    assert_eq!(output, "\"requeue\":true\n\"requeue\":false");
}
