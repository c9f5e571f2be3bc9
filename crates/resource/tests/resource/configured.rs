// SPDX-License-Identifier: MPL-2.0
//! `[[resource.config]]` entries, and verification against them.

use ferroflux_format::Rank;
use ferroflux_resource::verify::{NodeHardware, Policy, VerifyMode};
use ferroflux_resource::{ConfigEntry, Configured};
use serde_json::{Value, json};

use crate::fixture::{children, ids, read};

fn configure(entries: Value) -> Result<Configured, String> {
    Configured::new(&read::<Vec<ConfigEntry>>(&entries)?).map_err(|error| error.to_string())
}

#[test]
fn entries_add_up_and_hosts_are_ranked_as_they_first_appear() {
    let configured = configure(json!([
        {"hosts": "b,a[0-1]", "cores": "0-3", "memory": "8G"},
        {"hosts": "a1,c", "cores": "4-5", "gpus": "0", "memory": "1T", "properties": ["fat"]},
    ]))
    .unwrap();
    let resources = &configured.resources;
    assert_eq!(
        resources.to_string(),
        "rank[0-1]/core[0-3] rank2/core[0-5],gpu0 rank3/core[4-5],gpu0"
    );
    assert_eq!(
        (resources.hosts().to_string(), resources.ranks_with("fat")),
        ("b,a[0-1],c".into(), ids("2-3"))
    );
    let memory = configured.memory_in(resources);
    assert_eq!([1, 2].map(|rank| memory.of(Rank(rank))), [8 << 30, 1 << 40]);
}

#[test]
fn bad_entries_are_named() {
    for (entries, cause) in [
        (json!([]), "no entries"),
        (json!([{"cores": "0"}]), "missing field `hosts`"),
        (json!([{"hosts": "", "cores": "0"}]), "[0]: hosts is empty"),
        (json!([{"hosts": "a", "core": "0"}]), "unknown field `core`"),
        (json!([{"hosts": "a", "cores": "0", "memory": "8"}]), "give a unit"),
        (
            json!([{"hosts": "a", "cores": "0"}, {"hosts": "a,b", "gpus": "0"}]),
            "no cores to b",
        ),
        (
            json!([{"hosts": "a", "cores": "0"}, {"hosts": "a", "properties": ["^x"]}]),
            "[1]: invalid property",
        ),
    ] {
        let error = configure(entries).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn each_mode_minds_its_own_differences() {
    let (wanted, had) = (children("0-3", "0"), children("0-1", "0-1"));
    let expected = NodeHardware {
        host: Some("a"),
        children: &wanted,
        memory: 8 << 30,
    };
    let found = NodeHardware {
        host: Some("a"),
        children: &had,
        memory: 6 << 30,
    };
    let faults = |mode| Policy::all(mode).compare(expected, found);
    assert_eq!(
        faults(VerifyMode::AllowExtra).unwrap(),
        "missing resources: core[2-3]; missing memory: 6G of 8G"
    );
    assert_eq!(faults(VerifyMode::AllowMissing).unwrap(), "extra resources: gpu1");
    assert_eq!(faults(VerifyMode::Ignore), None);
    let renamed = NodeHardware {
        host: Some("b"),
        memory: (8 << 30) - (8 << 20),
        ..expected
    };
    assert_eq!(
        Policy::all(VerifyMode::Strict).compare(expected, renamed).unwrap(),
        "the host is b, not a"
    );
}
