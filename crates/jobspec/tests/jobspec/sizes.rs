// SPDX-License-Identifier: MPL-2.0
//! The version, the totals and the number of tasks that are derived from the size of a request.

use ferroflux_jobspec::{Demand, Jobspec, Slots, Summary, shape};

fn shaped(text: &str) -> Jobspec {
    Jobspec::from_resources(&["/bin/app".into()], shape::parse(text).unwrap())
}

#[test]
fn only_the_shapes_of_rfc_25_are_version_1() {
    for text in ["slot=2/core", "node=2/slot/[gpu;core=4]"] {
        assert_eq!(shaped(text).version, 1, "{text}");
    }
    for text in [
        "slot=2+/core",
        "slot/node",
        "slot/[core;memory]",
        "node/[slot{a}/core;slot{b}/core]",
        "slot/core{id:1}",
    ] {
        assert_eq!(shaped(text).version, Jobspec::GENERAL_VERSION, "{text}");
    }
}

#[test]
fn slots_are_rounded_up_to_fill_nodes_and_memory_to_megabytes() {
    let slots = Slots {
        count: 3,
        nodes: 2,
        memory: 1,
        memory_per_node: 2 << 30,
        ..Slots::default()
    };
    let jobspec = Jobspec::from_command(["app"], slots);
    assert_eq!(
        jobspec.resources,
        shaped("node=2/[slot=2{task}/[core;memory{unit:MB}];memory=2{unit:GB}]").resources
    );
    assert_eq!(Summary::of(&jobspec).ntasks, Some(3));
}

#[test]
fn a_summary_has_only_the_sizes_that_are_certain() {
    for (text, expected) in [
        ("node=2/[slot=3{a}/core;slot{b}/core=4]", [Some(2), Some(14), Some(8)]),
        ("node=2{x}/slot/core", [Some(2), None, Some(2)]),
        ("slot=2-4/core", [None, None, None]),
    ] {
        let Summary {
            name,
            nnodes,
            ncores,
            ntasks,
            ..
        } = Summary::of(&shaped(text));
        assert_eq!((name.as_str(), [nnodes, ncores, ntasks]), ("app", expected), "{text}");
    }
}

#[test]
fn a_demand_is_a_valid_jobspec_for_an_outside_scheduler() {
    let mut jobspec = shaped("node=2/[slot{a}/core;slot{b}/gpu]");
    jobspec.attributes.system.duration = Some(1.5);
    jobspec.attributes.system.constraints = "ssd".parse().unwrap();
    let demand = Demand::of(&jobspec);
    let json = serde_json::to_vec(&demand).unwrap();
    assert_eq!(Demand::of(&Jobspec::from_json(&json).unwrap()), demand);
    assert_eq!(serde_json::from_slice::<Demand>(&jobspec.to_json()).unwrap(), demand);
}
