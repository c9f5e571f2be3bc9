// SPDX-License-Identifier: MPL-2.0
//! Jobspecs from JSON and YAML, and the errors that name what is wrong with one.

use ferroflux_jobspec::files::Content;
use ferroflux_jobspec::{Dependency, DependencyError, File, Jobspec};
use serde_json::{Value, json};

const GENERAL: &str = "
version: 999
resources:
  - type: node
    count: {min: 2, max: 8, operator: '*', operand: 2}
    with:
      - {type: slot, label: feed, count: 3, with: [&core {type: core, count: 1}, {type: memory, count: 2, unit: GB}]}
      - {type: slot, label: sum, count: 1-2, with: [*core, {type: gpu, count: 1}]}
tasks:
  - {command: [feed, 'y'], slot: feed, count: {per_slot: 2}, attributes: {environment: {ROLE: feed, HOME: null}}}
  - {command: [/opt/sum], slot: sum, count: {per_resource: {type: gpu, count: 1}}, distribution: cyclic}
attributes:
  system: {duration: 90.5, cwd: /tmp, environment: {THREADS: 4}, colour: no}
  user: {anything: [1, {goes: true}]}
";

fn general() -> Jobspec {
    Jobspec::from_file_contents(GENERAL.as_bytes()).unwrap()
}

#[test]
fn all_of_rfc_14_survives_being_written() {
    let jobspec = general();
    assert_eq!(Jobspec::from_json(&jobspec.to_json()).unwrap(), jobspec);
    assert_eq!(
        jobspec
            .attributes
            .system
            .environment
            .as_ref()
            .unwrap()
            .value("THREADS")
            .unwrap()
            .as_str(),
        "4"
    );
    assert_eq!(
        jobspec.warnings(),
        ["the system attribute \"colour\" is unknown and has no effect"]
    );
    let saved_on_windows = format!("\u{feff}{}", GENERAL.replace('\n', "\r\n"));
    assert_eq!(
        Jobspec::from_file_contents(saved_on_windows.trim_end().as_bytes()).unwrap(),
        jobspec
    );
}

#[test]
fn an_error_names_the_field() {
    let file = |mode: u32| json!({"mode": mode, "data": "x", "encoding": "utf-8"});
    for (pointer, value, expected) in [
        ("/version", json!(0), "version: expected 1"),
        ("/version", json!(2), "version: expected 1"),
        ("/resources", json!([]), "resources: expected from 1"),
        ("/resources/0/count", json!(-1), "resources[0].count: "),
        (
            "/resources/0/count/operand",
            json!(1),
            "resources[0].count: the range never advances",
        ),
        (
            "/resources/0/with/1/label",
            json!("feed"),
            "resources[0].with[1].label: the label \"feed\" is used twice",
        ),
        (
            "/resources/0/with/0/with",
            json!([]),
            "resources[0].with[0].with: a slot must hold",
        ),
        (
            "/resources/0/with/0/with/0",
            json!({"type": "core", "cuont": 1}),
            "unknown field `cuont`",
        ),
        ("/tasks/0/command", json!([]), "tasks[0].command: expected a program"),
        (
            "/tasks/0/command/1",
            json!("a\0"),
            "tasks[0].command: an argument cannot contain NUL",
        ),
        (
            "/tasks/0/count",
            json!({"per_slot": 1, "total": 1}),
            "tasks[0].count: expected exactly one",
        ),
        (
            "/tasks/1/slot",
            json!("mus"),
            "tasks[1].slot: no slot has the label \"mus\"; the slots are [\"feed\", \"sum\"]",
        ),
        (
            "/tasks/1/count/per_resource/type",
            json!("disk"),
            "tasks[1].count.per_resource.type: ",
        ),
        (
            "/attributes/system/duration",
            json!(-1),
            "attributes.system.duration: expected 0 or more",
        ),
        (
            "/attributes/system",
            json!({"retry": -1}),
            "attributes.system.retry: invalid value",
        ),
        (
            "/attributes/system",
            json!({"retry-delay": -1}),
            "attributes.system.retry-delay: expected a finite",
        ),
        (
            "/attributes/system",
            json!({"requeue": "yes"}),
            "attributes.system.requeue: invalid type",
        ),
        (
            "/attributes/system",
            json!({"retry": 1, "requeue": false}),
            "requeue: retry implies requeue",
        ),
        (
            "/attributes/system/cwd",
            json!("tmp"),
            "attributes.system.cwd: expected an absolute path",
        ),
        (
            "/attributes/system/environment",
            json!({"A=B": "c"}),
            "attributes.system.environment: \"A=B\"",
        ),
        (
            "/attributes/system",
            json!({"dependencies": [{"value": "1"}]}),
            "dependencies[0]: missing field `scheme`",
        ),
        (
            "/attributes/system",
            json!({"files": {"../x": file(0o100_600)}}),
            "files.\"../x\": a file's name",
        ),
        (
            "/attributes/system",
            json!({"files": {"l": file(0o120_777), "l/x": file(0o100_600)}}),
            "is not a directory",
        ),
        (
            "/attributes/user/anything",
            (0..70).fold(Value::Null, |inner, _| json!([inner])),
            "nested more than",
        ),
    ] {
        let mut document = serde_json::to_value(general()).unwrap();
        *document.pointer_mut(pointer).unwrap() = value;
        let error = Jobspec::from_json(document.to_string().as_bytes())
            .unwrap_err()
            .to_string();
        assert!(error.contains(expected), "{pointer}: {error}");
    }
}

#[test]
fn a_stored_jobspec_may_hold_anything_under_a_key_that_was_once_unknown() {
    let mut document = serde_json::to_value(general()).unwrap();
    document["attributes"]["system"]["requeue"] = json!(1);
    assert_eq!(
        Jobspec::from_stored_json(document.to_string().as_bytes()).unwrap(),
        general()
    );
}

#[test]
fn documents_past_reason_are_refused() {
    let aliases: String = (1..40)
        .map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1))
        .collect();
    for text in [
        "",
        "[]",
        "{\"version\": 1,}x",
        &"[".repeat(100_000),
        &format!("a0: &a0 [x, x]\n{aliases}"),
    ] {
        assert!(Jobspec::from_file_contents(text.as_bytes()).is_err());
    }
}

#[test]
fn a_fault_that_cannot_be_seen_is_named() {
    for (text, cause) in [
        (
            "version:\u{a0}1\nresources: []\n",
            "line 1 has an unusual space, U+00A0",
        ),
        (
            "{\"version\": 1,\n\u{201c}tasks\u{201d}: [}",
            "line 2 has a curly quote",
        ),
        ("// mine\n{\n  \"version\": 1\n}", "at line 1 column 1"),
    ] {
        let error = Jobspec::from_file_contents(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_file_holds_any_bytes() {
    for bytes in [&b"text\n"[..], b"\xff\0", b""] {
        let file: File = serde_json::from_value(json!(File::regular(bytes, 0o4755))).unwrap();
        assert_eq!(
            (file.content(), file.permissions()),
            (Ok(Content::Regular(bytes.into())), 0o755)
        );
    }
}

#[test]
fn dependencies_are_read_as_rfc_26_writes_them() {
    let read = |text: &str| text.parse::<Dependency>().map(|dependency| json!(dependency));
    assert_eq!(read("afterok:f2"), Ok(json!({"scheme": "afterok", "value": "f2"})));
    assert_eq!(
        read("string:a?type=out"),
        Ok(json!({"scheme": "string", "value": "a", "type": "out", "scope": "user"}))
    );
    assert_eq!(read("f2"), Err(DependencyError::BareJobId("f2".into())));
    assert_eq!(read("afterok:"), Err(DependencyError::Syntax("afterok:".into())));
    assert_eq!(read("a:b?c=1&c=2"), Err(DependencyError::Option("c=2".into())));
}
