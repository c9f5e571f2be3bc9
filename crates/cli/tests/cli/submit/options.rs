// SPDX-License-Identifier: MPL-2.0
//! The jobspec that each submission option produces, and the options that are refused.

use serde_json::{Value, json};

use super::on_two_nodes;
use crate::harness::{Sandbox, assert_mentions, configured, inside, outside};

fn dry_run(arguments: &str) -> Value {
    serde_json::from_str(&outside(&format!("flux submit --dry-run {arguments}"))).unwrap()
}

/// A request in the manner of RFC 46.
fn shape(resources: &Value) -> String {
    let vertex = |vertex: &Value| {
        let (kind, unit) = (vertex["type"].as_str().unwrap(), vertex["unit"].as_str().unwrap_or(""));
        let exclusive = if vertex["exclusive"] == true { "{x}" } else { "" };
        let below = vertex
            .get("with")
            .map(|with| format!("/{}", shape(with)))
            .unwrap_or_default();
        format!("{kind}={}{unit}{exclusive}{below}", vertex["count"])
    };
    match &resources.as_array().unwrap().iter().map(vertex).collect::<Vec<_>>()[..] {
        [only] => only.clone(),
        several => format!("[{}]", several.join(";")),
    }
}

#[test]
fn sizes_become_resources_and_tasks() {
    let each = json!({"per_slot": 1});
    for (options, resources, count, version) in [
        ("", "slot=1/core=1", &each, 1),
        ("-N2 -n4 -c3 -g1", "node=2/slot=2/[core=3;gpu=1]", &each, 1),
        ("-N2 -g0", "node=2{x}/slot=1/core=1", &each, 1),
        ("-N2 -n3 -x", "node=2{x}/slot=2/core=1", &json!({"total": 3}), 1),
        ("--cores=4", "slot=4/core=1", &each, 1),
        (
            "-N2 --cores=4 --gpus-per-node=2",
            "node=2/slot=1/[core=2;gpu=2]",
            &each,
            1,
        ),
        ("-n2 --mem=1.5G", "slot=2/[core=1;memory=1536MB]", &each, 999),
        (
            "-N1 -n2 --mem-per-node=4G",
            "node=1/[slot=2/core=1;memory=4GB]",
            &each,
            999,
        ),
        (
            "-n5 --resources-shape=slot=2/socket",
            "slot=2/socket=1",
            &json!({"total": 5}),
            999,
        ),
    ] {
        let jobspec = dry_run(&format!("{options} app"));
        assert_eq!(shape(&jobspec["resources"]), resources, "{options}");
        assert_eq!(
            (&jobspec["tasks"][0]["count"], &jobspec["version"]),
            (count, &json!(version)),
            "{options}"
        );
    }
}

#[test]
fn options_become_attributes_and_stop_at_the_command() {
    let jobspec = dry_run(
        "-t 1.5 -q debug -B physics --job-name=7 --cwd=/a --requires=ssd --requires -host:n1 --dependency=afterok:f2 \
         --signal=@2m --env-remove='*' --env 'D={{tmpdir}}' --rlimit='-*,nofile=9,core=inf' -o umask=0 -o pty.ranks=0 \
         -N1 --tasks-per-node=3 --taskmap=cyclic:2 -l --output=o --error=kvs -S user.a.b=[1] -S project=p app -n9 -- x",
    );
    assert_eq!(jobspec["tasks"][0]["command"], json!(["app", "-n9", "--", "x"]));
    let options = json!({
        "env-expand": {"D": "{{tmpdir}}"},
        "output": {"stdout": {"type": "file", "path": "o", "label": true}, "stderr": {"type": "kvs"}},
        "per-resource": {"type": "node", "count": 3},
        "pty": {"ranks": 0},
        "rlimit": {"core": -1, "nofile": 9},
        "signal": {"signum": 10, "timeleft": 120.0},
        "taskmap": {"scheme": "cyclic", "value": "2"},
        "umask": 0,
    });
    let system = json!({
        "duration": 90, "queue": "debug", "bank": "physics", "project": "p", "job": {"name": "7"}, "cwd": "/a",
        "constraints": {"and": [{"properties": ["ssd"]}, {"not": [{"hostlist": ["n1"]}]}]},
        "dependencies": [{"scheme": "afterok", "value": "f2"}],
        "environment": {},
        "shell": {"options": options},
    });
    assert_eq!(
        jobspec["attributes"],
        json!({"system": system, "user": {"a": {"b": [1]}}})
    );
}

#[test]
fn the_limits_that_are_passed_on_are_all_known_to_flux_core() {
    let jobspec = dry_run("app");
    let names: Vec<_> = jobspec["attributes"]["system"]["shell"]["options"]["rlimit"]
        .as_object()
        .unwrap()
        .keys()
        .collect();
    assert_eq!(
        names,
        ["as", "core", "cpu", "data", "fsize", "nofile", "nproc", "rss", "stack"]
    );
}

#[test]
fn a_bad_option_is_named_with_what_was_expected() {
    for (options, message) in [
        ("-n0", "-n: expected a number from 1"),
        ("-N3 -n2", "2 tasks or slots cannot be spread over 3 nodes"),
        ("-N2 --cores=3", "does not divide evenly"),
        ("--cores=2 -n2", "cannot be used with"),
        ("--tasks-per-core=2", "needs -N or --cores"),
        ("--mem=4000", "give a unit"),
        ("--resources-shape=node", "need a slot"),
        ("-t -1s", "-t: invalid duration"),
        ("--urgency=32", "from 0 to 31"),
        ("--dependency=f123", "write afterok:f123"),
        ("--begin-time=soon", "'soon' is not a time"),
        ("--signal=USR3", "unknown signal \"USR3\""),
        ("--rlimit=nofiles=1", "nofiles"),
        ("--taskmap=round", "expected block, cyclic"),
        ("--add-file=missing", "--add-file: cannot read missing"),
        ("--add-file=script=/dev/null", "reserved"),
        ("-o a..b", "is not a key"),
        ("-S job.name=3", "system.job.name: invalid type"),
        ("--cc=0-4000000000", "the most for one command"),
    ] {
        assert_mentions(
            &outside(&format!("fails flux submit --dry-run {options} app")),
            &[message],
        );
    }
    let once = "flux-run: invalid jobspec: tasks[0].command: expected a program and its arguments";
    assert_eq!(outside("fails flux run ''"), once);
    assert_eq!(outside("flux run --no-such-option app 2>/dev/null || echo $?"), "2");
}

#[test]
fn the_job_has_the_surroundings_of_its_submitter() {
    let sandbox = Sandbox::new();
    sandbox.write("rules", "\u{feff}# comment\r\n-DROP\r\n\r\nNEW=$KEEP+\r\n");
    let script = r#"
        export KEEP=1 DROP=2 RAW=$'caf\351'; mkdir 'a dir'; echo data >in; umask 027; ulimit -Sn 123
        flux run --env=NEW=0 --env-file=rules --env='NEW=${NEW}3' --cwd='a dir' --add-file=in --add-file=$'x:700=echo x\n' \
            sh -c 'echo $KEEP-$DROP-$NEW ${PWD##*/} $(umask) $(ulimit -n); cd $FLUX_JOB_TMPDIR; cat in; ./x'
        flux run sh -c 'printf %s "$RAW$0"' $'\377' | od -An -tx1"#;
    assert_eq!(
        sandbox.inside("", script),
        "1--1+3 a dir 0027 123\ndata\nx\n 63 61 66 e9 ff"
    );
}

#[test]
fn what_can_never_run_is_refused_and_leaves_no_job() {
    let output = on_two_nodes(
        "fails flux run -N3 true
         fails flux submit --mem=9G true
         fails flux submit --requires=ssd true
         fails flux submit -o pmi=simpel true
         fails flux submit -q nowhere true
         echo '{\"version\": 1}' | fails flux job submit
         fails flux submit --cc=1-600 -g1 true
         echo jobs: $(flux jobs -ano {id} | wc -l)",
    );
    let causes = [
        "3 nodes",
        "memory",
        "ssd",
        "simpel",
        "nowhere",
        "missing field",
        "600 of 600 jobs failed",
        "jobs: 0",
    ];
    assert_mentions(&output, &causes);
}

#[test]
fn defaults_reach_the_stored_jobspec_and_not_the_signed_one() {
    let config = "[policy.jobspec.defaults.system]\nduration = '1h'";
    let script = "id=$(flux submit --urgency=hold --env=SECRET=x true)
                  flux job info $id jobspec; flux job info --original $id jobspec";
    let output = configured("", config, script);
    let mut documents = serde_json::Deserializer::from_str(&output).into_iter::<Value>();
    let [stored, signed] = [(); 2].map(|()| documents.next().unwrap().unwrap()["attributes"]["system"].take());
    assert_eq!(
        (&stored["duration"], &stored["environment"]),
        (&json!(3600), &Value::Null)
    );
    assert_eq!(
        (&signed["duration"], &signed["environment"]["SECRET"]),
        (&json!(0), &json!("x"))
    );
}

#[test]
fn job_submit_takes_yaml_and_warns_of_unknown_attributes() {
    let output = inside(
        "cat >job.yaml <<END
version: 1
resources: [{type: slot, count: 1, label: s, with: [{type: core, count: 1}]}]
tasks: [{command: [/bin/echo, from yaml], slot: s, count: {per_slot: 1}}]
attributes: {system: {duration: 600, cwd: /, colour: red}}
END
        id=$(flux job submit --urgency=3 job.yaml 2>warning); cat warning; flux job attach $id; field $id urgency",
    );
    assert_mentions(&output, &["warning", "colour", "\nfrom yaml\n3"]);
}

#[test]
fn more_tasks_than_a_job_may_have_are_refused() {
    let refusal = inside("fails flux submit --cores=1 --tasks-per-core=4000000000 true");
    assert_mentions(&refusal, &["4000000000 tasks", "may have 67108864"]);
}
