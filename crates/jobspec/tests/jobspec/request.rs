// SPDX-License-Identifier: MPL-2.0
//! The jobspecs that requests make.

use ferroflux_jobspec::{JobRequest, ShellOptions};
use serde_json::{Value, json};

fn build(request: Value) -> Result<Value, String> {
    let jobspec = serde_json::from_value::<JobRequest>(request)
        .unwrap()
        .build()
        .map_err(|error| error.to_string())?;
    ShellOptions::of(&jobspec).unwrap();
    Ok(json!(jobspec))
}

#[test]
fn options_by_key_override_the_typed_ones() {
    let jobspec = build(json!({
        "command": ["app"],
        "retry": 2,
        "shell": {"output": {"file": "o"}, "error": "kvs", "label_io": true, "umask": 7, "taskmap": {"scheme": "cyclic"}},
        "shell_options": [["umask", 0]],
        "attributes": [["retry", 3], ["user.a.b", 1]],
    }));
    let output = json!({"stdout": {"type": "file", "path": "o", "label": true}, "stderr": {"type": "kvs"}});
    let options = json!({"output": output, "taskmap": {"scheme": "cyclic"}, "umask": 0});
    let system = json!({"duration": 0, "retry": 3, "shell": {"options": options}});
    assert_eq!(
        jobspec.unwrap()["attributes"],
        json!({"system": system, "user": {"a": {"b": 1}}})
    );
}

#[test]
fn a_nested_instance_runs_a_command_a_script_or_nothing() {
    for (command, instance, expected) in [
        (json!([]), json!({}), "flux broker"),
        (
            json!([]),
            json!({"background": true, "flux": "/opt/flux"}),
            "/opt/flux broker -Sbroker.rc2_none=1",
        ),
        (
            json!(["-app"]),
            json!({"broker_options": ["-v"]}),
            "flux broker -v -- -app",
        ),
        (
            json!(["-x"]),
            json!({"script": "#!/bin/sh", "config": {}}),
            "flux broker -c{{tmpdir}}/conf.json {{tmpdir}}/script -x",
        ),
    ] {
        let jobspec = build(json!({"command": command, "instance": instance})).unwrap();
        assert_eq!(jobspec["tasks"][0]["command"], Value::from_iter(expected.split(' ')));
    }
}

#[test]
fn a_contradiction_is_named() {
    for (slots, cause) in [
        (
            json!({"count": 2, "nodes": 3}),
            "2 tasks or slots cannot be spread over 3 nodes",
        ),
        (json!({"exclusive": true}), "exclusive needs a number of nodes"),
        (json!({"memory_per_node": 1}), "memory per node needs a number of nodes"),
        (json!({"cores": 0}), "at least 1"),
    ] {
        let error = build(json!({"command": ["app"], "size": {"slots": slots}})).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    let attributes = vec![("project".to_owned(), json!("p"))];
    let endless = JobRequest {
        retry_delay: Some(f64::INFINITY),
        attributes,
        ..JobRequest::new(["app"])
    };
    assert!(endless.build().unwrap_err().to_string().contains("retry-delay"));
}
