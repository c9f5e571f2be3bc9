// SPDX-License-Identifier: MPL-2.0
//! The forms that options take, and the refusals.

use serde_json::json;

use super::*;

fn refusal(options: Value) -> String {
    ShellOptions::parse(&options).unwrap_err().to_string()
}

#[test]
fn what_the_submission_commands_send_is_accepted() {
    let options = ShellOptions::parse(&json!({
        "rlimit": {"cpu": -1, "nofile": 1024},
        "env-expand": {"A": "{{id}}"},
        "exit-timeout": "none",
        "mpi": "none",
        "per-resource": {"type": "node"},
        "signal": {"signum": 12, "timeleft": 5.0},
        "taskmap": {"scheme": "cyclic", "value": "2"},
        "pty": {"interactive": 1, "capture": 1},
        "input": {"stdin": {"type": "file", "path": "in"}, "batch-timeout": 0.0},
        "output": {
            "stdout": {"type": "file", "path": "out", "label": true, "buffer": {"type": "none"}},
            "stderr": {"buffer": {"type": "none"}},
            "batch-timeout": 0.05,
            "limit": "1k",
        },
    }))
    .unwrap();
    assert_eq!(options.exit_timeout, Some(Seconds(f64::INFINITY)));
    assert_eq!(options.output.stderr_destination().path.as_deref(), Some("out"));
    assert_eq!(options.pty.ranks.to_string(), "0");
    assert!(matches!(options.taskmap, Some(TaskmapScheme::Cyclic(stride)) if stride.get() == 2));
}

#[test]
fn refusals_name_the_option_and_the_choices() {
    assert!(refusal(json!({"cpu-afinity": "off"})).contains("`cpu-affinity`"));
    assert!(refusal(json!({"pmi": "pmix,pals"})).contains("simple, pmi1, pmi2, pmix or off"));
    assert!(refusal(json!({"output": {"stdout": {"type": "file"}}})).contains("output.stdout"));
    assert!(refusal(json!({"exit-timeout": "soon"})).contains("exit-timeout"));
    assert!(refusal(json!({"taskmap": {"scheme": "cyclic", "value": "0"}})).contains("stride"));
    assert!(refusal(json!({"signal": {"signum": 0}})).contains("signal.signum"));
    assert!(refusal(json!({"pty": {"capture": false}})).contains("capture"));
    assert!(refusal(json!({"cpu-affinity": "map:0-4000000000"})).contains("map entry"));
}

#[test]
fn affinity_takes_prefixes_lists_and_masks() {
    let affinity = Affinity::try_from("dry-run,map:3,0-1;0xf0;0x1,0x1".to_owned()).unwrap();
    let Binding::Map(entries) = affinity.binding else {
        panic!("not a map")
    };
    assert_eq!(
        entries.iter().map(ToString::to_string).collect::<Vec<_>>(),
        ["0-1,3", "4-7", "0,32"]
    );
    assert!(affinity.verbose && affinity.dry_run);
    assert_eq!(Affinity::try_from("verbose".to_owned()).unwrap().binding, Binding::On);
}
