// SPDX-License-Identifier: MPL-2.0
//! Fuzz targets for the descriptions and the records of jobs.

use ferroflux_format::eventlog;
use ferroflux_job::{JobRecord, parse_eventlog};
use ferroflux_jobspec::{Demand, Jobspec, ShellOptions, Summary, directives, redact, shape};
use ferroflux_sched::{QueuePolicy, Trace};

use crate::resources::schedule;
use crate::{Target, texts};

pub const JOBSPEC: Target = Target {
    name: "jobspec",
    run: jobspec,
    seeds: || {
        texts(&[
            r#"{"attributes":{"system":{"environment":{"A":"b"},"duration":5,"cwd":"/","job":{"name":"n"},
"constraints":{"properties":["ssd"]},"dependencies":[{"scheme":"afterok","value":"1"}],
"files":{"f":{"mode":33188,"data":"x","encoding":"utf-8"}},"shell":{"options":{"cpu-affinity":"per-task",
"taskmap":{"scheme":"cyclic","value":"2"},"output":{"stdout":{"type":"file","path":"o{{id}}"}},"rlimit":{"core":0}}}}},
"resources":[{"type":"node","count":1,"with":[{"type":"slot","label":"t","count":{"min":1,"max":4,"operator":"*","operand":2},
"with":[{"type":"core","count":1}]}]}],"tasks":[{"command":["a"],"slot":"t","count":{"per_slot":1}}],"version":999}"#,
            "version: 1\nresources:\n  - {type: slot, label: &l t, count: 2, with: [{type: core, count: 1}]}\n\
             tasks:\n  - command: [a, 'b']\n    slot: *l\n    count: {total: 2}\nattributes:\n  system: {duration: 1.5}\n",
        ])
    },
};

fn jobspec(input: &[u8]) -> bool {
    let _ = (
        redact::split(input),
        redact::read_head(input),
        redact::read_body(input),
        Jobspec::from_json(input),
    );
    let Ok(jobspec) = Jobspec::from_file_contents(input) else {
        return false;
    };
    let json = jobspec.to_json();
    let mut redacted = Jobspec::from_json(&redact::split(&json).unwrap().redacted).unwrap();
    redacted
        .attributes
        .system
        .environment
        .clone_from(&jobspec.attributes.system.environment);
    assert_eq!(
        str::from_utf8(&redacted.to_json()),
        str::from_utf8(&Jobspec::from_json(&json).unwrap().to_json())
    );
    let _ = (
        Summary::of(&jobspec),
        ShellOptions::of(&jobspec),
        jobspec.warnings(),
        jobspec.name(),
    );
    schedule(Demand::of(&jobspec));
    true
}

pub const SHAPE: Target = Target {
    name: "shape",
    run: shape,
    seeds: || {
        texts(&[
            "slot=2/node/[core=1+;memory=1{unit:GB}]",
            "rack{-x}/[slot{a}/node{id:1}/gpu;slot=1-2{b}/[socket/core;licence;power=100{unit:W}]]",
        ])
    },
};

fn shape(input: &[u8]) -> bool {
    let Some(resources) = str::from_utf8(input).ok().and_then(|text| shape::parse(text).ok()) else {
        return false;
    };
    // A request reaches the scheduler only in a jobspec that is valid.
    let document = serde_json::json!({"version": 999, "attributes": {}, "resources": resources,
        "tasks": [{"command": ["a"], "slot": "default", "count": {"per_slot": 1}}]});
    if let Ok(demand) = serde_json::from_value(document) {
        schedule(demand);
    }
    true
}

pub const DIRECTIVES: Target = Target {
    name: "directives",
    run: |input| directives::foreign(input).is_some() | directives::parse(input).is_ok(),
    seeds: || {
        texts(&[
            "#!/bin/sh\n# flux: -N4 --a='b c' \"d\\\"\" # e\n# flux: --conf='''\n# flux:  [a]\n# flux: '''\n#SBATCH -n1\nls\n",
        ])
    },
};

pub const EVENTLOG: Target = Target {
    name: "eventlog",
    run: eventlog,
    seeds: || {
        texts(&[
            r#"{"timestamp":1.5,"name":"submit","context":{"userid":1,"urgency":16,"flags":0,"version":1}}
{"timestamp":2,"name":"validate"}
{"timestamp":2,"name":"depend"}
{"timestamp":3,"name":"priority","context":{"priority":16}}
{"timestamp":4,"name":"alloc"}
{"timestamp":5,"name":"memo","context":{"a":{"b":1}}}
{"timestamp":6,"name":"exception","context":{"type":"cancel","severity":0,"note":"n","userid":1}}
{"timestamp":7,"name":"finish","context":{"status":256}}
{"timestamp":8,"name":"release","context":{"ranks":"all","final":true}}
{"timestamp":9,"name":"clean"}
"#,
        ])
    },
};

fn eventlog(input: &[u8]) -> bool {
    let mut written = Vec::new();
    for event in parse_eventlog(input).flatten() {
        event.write(&mut written);
    }
    assert!(parse_eventlog(&written).all(|event| event.is_ok()));
    eventlog::parse(input).is_ok() & JobRecord::replay(input).is_ok()
}

pub const TRACE: Target = Target {
    name: "trace",
    run: trace,
    seeds: || texts(&["; MaxProcs: 4\n1 0 0 9 2 0 0 3 20 0 1 1 1 0 0 0 0 0\n2 1.5 0 5 4 0 0 -1 5 0 1 1 1 0 0 0 0 0\n"]),
};

fn trace(input: &[u8]) -> bool {
    let Ok(trace) = Trace::parse(&String::from_utf8_lossy(input), None) else {
        return false;
    };
    for policy in [QueuePolicy::Easy, QueuePolicy::Conservative]
        .into_iter()
        .filter(|_| trace.cores() <= 64)
    {
        assert!(
            trace
                .starts(&policy.into(), || {})
                .iter()
                .all(|start| start.is_finite())
        );
    }
    true
}
