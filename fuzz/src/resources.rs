// SPDX-License-Identifier: MPL-2.0
//! Descriptions of a machine, and constraints on one.

use std::sync::Arc;

use ferroflux_format::{Idset, JobId, Timestamp, UserId, json};
use ferroflux_job::AttemptId;
use ferroflux_resource::{Constraint, Graph, ResourceSet, Topology};
use ferroflux_sched::{Account, Decision, SchedJob, SchedSettings, Scheduler};

use crate::{Target, parse, texts};

const PLAIN: &str = r#"{"version":1,"execution":{"R_lite":[{"rank":"0-1","children":{"core":"0-1","gpu":"0"}},
{"rank":"3","children":{"core":"0"}}],"nodelist":["n[0-1]","x"],"properties":{"ssd":"0"},"expiration":9.5,"nslots":2}}"#;

/// A rack of two nodes, with memory, a licence and a supply of power.
const GRAPH: &str = r#"{"version":1,"scheduling":{"graph":{"nodes":[
{"id":"0","metadata":{"type":"cluster"}},{"id":"1","metadata":{"type":"rack","id":0}},
{"id":"2","metadata":{"type":"node","name":"n0","rank":0,"properties":{"ssd":""}}},
{"id":"3","metadata":{"type":"socket","id":0}},{"id":"4","metadata":{"type":"core","id":0}},
{"id":"5","metadata":{"type":"core","id":1,"exclusive":true}},{"id":"6","metadata":{"type":"memory","size":4,"unit":"GB"}},
{"id":"7","metadata":{"type":"node","basename":"n","id":1,"rank":1}},{"id":"8","metadata":{"type":"core","size":2}},
{"id":"9","metadata":{"type":"gpu","id":0}},{"id":"a","metadata":{"type":"licence","size":3}},
{"id":"b","metadata":{"type":"power","size":500,"unit":"W","paths":{"power":"/power"}}}],"edges":[
{"source":"0","target":"1"},{"source":"1","target":"2"},{"source":"2","target":"3"},{"source":"3","target":"4"},
{"source":"3","target":"5"},{"source":"3","target":"6"},{"source":"1","target":"7"},{"source":"7","target":"8"},
{"source":"7","target":"9"},{"source":"0","target":"a","metadata":{"subsystem":"containment"}},
{"source":"b","target":"2","metadata":{"subsystem":"power","relationship":"supplies"}}]}}}"#;

fn machine() -> ResourceSet {
    json::parse(GRAPH.as_bytes()).expect("the machine is valid")
}

fn scheduler_of(set: &ResourceSet) -> Scheduler {
    let graph = set
        .graph()
        .and_then(|graph| graph.fit(set).ok())
        .unwrap_or_else(|| Arc::new(Graph::flat(set)));
    let mut scheduler = Scheduler::new(set, graph, SchedSettings::default());
    scheduler.set_up(set.ranks(), true);
    scheduler
}

/// Asks a small machine for resources, and renders what it grants.
pub fn schedule(demand: ferroflux_jobspec::Demand) {
    thread_local!(static MACHINE: ResourceSet = machine());
    schedule_on(MACHINE.with(scheduler_of), demand);
}

fn schedule_on(mut scheduler: Scheduler, demand: ferroflux_jobspec::Demand) {
    let (id, now) = (AttemptId::first(JobId(1)), Timestamp::from_secs_f64(1.0));
    let (account, demand) = (Account::of(UserId(0)), Arc::new(demand));
    let job = SchedJob {
        id,
        account,
        priority: 1,
        t_submit: now,
        demand,
        estimate: None,
        avoid: Idset::new(),
        last_resort: Idset::new(),
    };
    if scheduler.submit(job).is_ok() {
        scheduler.schedule(now, |decision| {
            if let Decision::Start(start) = decision {
                start.resources();
            }
        });
        scheduler.free(id);
    }
}

pub const SET: Target = Target {
    name: "resource-set",
    run: set,
    seeds: || texts(&[PLAIN, GRAPH]),
};

/// R, and the JGF in it.
fn set(input: &[u8]) -> bool {
    let Ok(set) = json::parse::<ResourceSet>(input) else {
        return false;
    };
    if set.node_count().max(set.core_count()).max(set.gpu_count()) > 256 {
        return true;
    }
    let again: ResourceSet = json::parse(&serde_json::to_vec(&set).unwrap()).unwrap();
    assert_eq!(again.groups(), set.groups());
    let plain: ResourceSet = json::parse(PLAIN.as_bytes()).unwrap();
    let first = set.restrict(&set.ranks().lowest(1));
    for derived in [
        set.difference(&plain),
        set.intersection(&plain),
        set.remap(),
        set.difference(&first),
    ] {
        serde_json::to_vec(&derived).unwrap();
    }
    let _ = set.union(&first);
    let one_core = ferroflux_jobspec::shape::parse("slot/core").unwrap();
    schedule_on(scheduler_of(&set), ferroflux_jobspec::Demand::new(one_core));
    true
}

pub const CONSTRAINT: Target = Target {
    name: "constraint",
    run: constraint,
    seeds: || {
        texts(&[
            "ssd,^big and (host:n[0-1] || -rank:1) not 'a b'",
            r#"{"or":[{"properties":["ssd"]},{"not":[{"hostlist":["n[0-3]x"]},{"ranks":["0"]}]},{}]}"#,
        ])
    },
};

/// The query syntax, and JSON.
fn constraint(input: &[u8]) -> bool {
    let Some(constraint) = json::parse::<Constraint>(input).ok().or_else(|| parse(input)) else {
        return false;
    };
    thread_local!(static SET: ResourceSet = json::parse(PLAIN.as_bytes()).unwrap());
    let matching = |constraint: &Constraint| SET.with(|set| constraint.matching(set));
    let all = constraint
        .conditions()
        .iter()
        .fold(matching(&Constraint::Any), |all: Idset, one| {
            all.intersection(&matching(one))
        });
    assert_eq!(all, matching(&constraint));
    if let Ok(again) = json::parse(&serde_json::to_vec(&constraint).unwrap()) {
        assert_eq!(matching(&again), all, "{constraint}");
    }
    true
}

pub const HWLOC: Target = Target {
    name: "hwloc",
    run: |input| str::from_utf8(input).is_ok_and(|text| Topology::from_hwloc(text).is_ok()),
    seeds: || {
        texts(&[
            r#"<topology version="2.0"><object type="Machine" cpuset="0x3"><object type="Package" os_index="0" cpuset="0x3">
<object type="NUMANode" os_index="0" cpuset="0x3" local_memory="4294967296"/><object type="Core" os_index="0" cpuset="0x3">
<object type="PU" os_index="0" cpuset="0x1"/><object type="PU" os_index="1" cpuset="0x2"/></object>
<object type="PCIDev" pci_busid="0000:01:00.0"><object type="OSDev" name="cuda0" osdev_type="5" subtype="CUDA">
<info name="Backend" value="CUDA"/></object></object></object></object></topology>"#,
        ])
    },
};
