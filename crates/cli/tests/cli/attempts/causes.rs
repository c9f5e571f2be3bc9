// SPDX-License-Identifier: MPL-2.0
//! Retries that depend on the cause of the failure: `--retry-on` and `--retry-grow`.

use std::thread;

use ferroflux_client::proto::job_manager::{Objections, PluginHello, Validate};
use serde_json::Value;

use crate::harness::{Instance, assert_mentions, configured, inside};

#[test]
fn only_the_named_failures_are_retried() {
    let output = inside(
        r#"attempts() { id=$(flux submit --retry=1 "$@"); event $id clean; field $id attempts; }
        for code in 3 4 70; do attempts --retry-on=64-78,3 sh -c "exit $code"; done
        attempts --retry-on=137 sh -c 'kill -9 $$'
        for on in 3 timeout '3 --retry-grow=time=1.1'; do attempts -t 0.1s --retry-on=$on sleep inf; done
        id=$(flux submit --retry=1 --retry-on=3 sleep inf); event $id start
        flux job raise -t stuck $id; event $id clean; field $id attempts"#,
    );
    assert_eq!(output.replace('\n', " "), "2 1 2 2 1 2 2 1");
}

#[test]
fn a_time_limit_grows_after_a_timeout_and_only_up_to_the_queues() {
    let script = r#"
        id=$(flux submit -t 0.25s --retry=3 --retry-grow=time=2,mem=2 sh -c '[ {{attempt}} = 0 ] && exit 1; sleep inf' 2>err)
        event $id clean; flux job usage --json $id | jq -c '[.attempts[].requested.time_limit]'; cat err"#;
    let output = configured("", "[policy.limits]\nduration = '0.75s'", script);
    assert_mentions(&output, &["[0.25,0.25,0.5,0.75]", "no memory to grow"]);
}

#[test]
fn a_limit_does_not_grow_beyond_what_a_plugin_takes() {
    let instance = Instance::start("");
    let mut flux = instance.client();
    flux.offer("site").unwrap();
    let hello = PluginHello {
        service: "site".into(),
        validate: true,
        priority: false,
        schemes: Vec::new(),
    };
    flux.call(&hello).unwrap();
    // The plug-in refuses more than half a second. Its thread ends with the instance.
    thread::spawn(move || {
        while let Ok(request) = flux.recv() {
            let Ok(Validate { jobs }) = request.body() else {
                continue;
            };
            let mut refused = Vec::new();
            for job in jobs {
                let jobspec: Value = serde_json::from_str(job.jobspec.get()).unwrap();
                if jobspec["attributes"]["system"]["duration"].as_f64() > Some(0.5) {
                    refused.push((job.id, "too long".to_owned()));
                }
            }
            let refused = refused.into_iter().collect();
            flux.respond(&request, Ok(Objections { refused })).unwrap();
        }
    });
    let script = "id=$(flux submit -t 0.25s --retry=2 --retry-grow=time=2 sleep inf); event $id clean
        flux job usage --json $id | jq -c '[.attempts[].requested.time_limit]'";
    assert_eq!(instance.run(script), "[0.25,0.5,0.5]");
}

#[test]
#[ignore = "needs root"]
fn memory_grows_after_a_kill_and_only_up_to_a_nodes() {
    let config = "[resource]\nnoverify = true\nconfig = [{hosts = 'n0', cores = '0', memory = '300M'}]";
    let script = r#"
        id=$(flux submit --mem=50M --retry=3 --retry-grow=mem=3 python3 -c 'held = b"x" * (200 << 20)')
        event $id clean; field $id result; flux job usage --json $id | jq -c '[.attempts[].requested.mem / 1048576]'"#;
    assert_eq!(
        configured("--test-hosts=n0 -s1", config, script),
        "COMPLETED\n[50,150,300]"
    );
}

#[test]
fn a_job_that_is_canceled_between_attempts_is_not_said_to_run_again() {
    let output = inside(
        "id=$(flux submit --retry=1 --retry-delay=1e15 false); event $id free
         eventually \"flux job explain $id | grep 'retry delay until a date beyond'\"
         flux cancel $id; event $id clean; fails flux watch $id",
    );
    assert_mentions(&output, &[": attempt 0 failed: task(s) exited with exit code 1"]);
    assert!(!output.contains("runs again"), "{output}");
}

#[test]
fn a_job_that_moves_gets_its_new_queues_default_for_requeue() {
    let config = "[queues.plain]\n[queues.safe.policy.jobspec.defaults.system]\nrequeue = true";
    let script = r#"
        step() { flux update $id "$@"; flux job info $id jobspec | jq .attributes.system.requeue; }
        id=$(flux submit -q safe --urgency=hold true)
        step queue=plain; step queue=safe; step requeue=true; step queue=plain
        id=$(flux submit -q plain --no-requeue --urgency=hold true); step queue=safe"#;
    assert_eq!(
        configured("", config, script).replace('\n', " "),
        "null true true true false"
    );
}
