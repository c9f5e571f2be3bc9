// SPDX-License-Identifier: MPL-2.0
//! Constraints as JSON (RFC 31) and as queries (RFC 35).

use ferroflux_resource::{Constraint, ResourceSet};
use proptest::prelude::*;
use serde_json::json;

use crate::fixture::{ids, read, seeded, set};

fn machine() -> ResourceSet {
    let mut resources = set(&[("0-3", "0", "")]);
    resources.add_property("ssd", &ids("0-1")).unwrap();
    resources.add_property("big", &ids("1-2")).unwrap();
    resources
}

#[test]
fn each_operator_chooses_its_ranks() {
    for (document, ranks) in [
        (json!({}), "0-3"),
        (json!({"properties": ["ssd", "^big"]}), "0"),
        (json!({"properties": ["absent"]}), ""),
        (json!({"hostlist": ["n[0,9]", "n3"]}), "0,3"),
        (json!({"ranks": ["2-7"]}), "2-3"),
        (json!({"or": [{"properties": ["ssd"]}, {"ranks": ["3"]}]}), "0-1,3"),
        (
            json!({"not": [{"properties": ["ssd"]}, {"properties": ["big"]}]}),
            "0,2-3",
        ),
        (json!({"and": []}), "0-3"),
        (json!({"or": []}), "0-3"),
        (json!({"not": []}), ""),
    ] {
        let constraint: Constraint = read(&document).unwrap();
        assert_eq!(constraint.matching(&machine()), ids(ranks), "{document}");
        assert_eq!(json!(constraint), document);
    }
}

#[test]
fn queries_bind_not_then_and_then_or() {
    for (query, ranks) in [
        ("ssd,big", "1"),
        ("^ssd big", "2"),
        ("-ssd&&big", "2"),
        ("not ssd and big or rank:0", "0,2"),
        ("not (ssd|big)", "3"),
        ("ssd or big and host:n[2-3]", "0-2"),
        ("'ssd' -host:n0", "1"),
    ] {
        assert_eq!(
            query.parse::<Constraint>().unwrap().matching(&machine()),
            ids(ranks),
            "{query}"
        );
    }
}

#[test]
fn mistakes_are_named() {
    let deep = "(".repeat(10_000);
    for (query, cause) in [
        ("", "found the end"),
        ("(ssd", "unmatched ("),
        ("ssd)", "unmatched )"),
        ("'ssd", "unmatched '"),
        ("ssd and or big", "found 'or'"),
        ("-(ssd)", "negates one term"),
        ("colour:red", "unknown operator \"colour\""),
        ("rank:x", "invalid idset"),
        ("a!b", "invalid property name"),
        (&deep, "nested more than"),
    ] {
        let error = query.parse::<Constraint>().unwrap_err().to_string();
        assert!(error.contains(cause), "{query:.20}: {error}");
    }
    assert!(
        read::<Constraint>(&json!({"xor": []}))
            .unwrap_err()
            .contains("use properties, hostlist")
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_query_means_the_same_once_it_is_written_out(query in r"((not |-|\()?(ssd|\^big|rank:1-2|host:n3)\)?( | or |&)){0,3}big\)?") {
        if let Ok(constraint) = query.parse::<Constraint>() {
            let again: Constraint = constraint.to_string().parse().unwrap();
            prop_assert_eq!(again.matching(&machine()), constraint.matching(&machine()));
            prop_assert_eq!(read::<Constraint>(&json!(constraint)).unwrap(), constraint);
        }
    }
}

#[test]
fn the_limits_hold_for_the_whole_constraint() {
    let spelled = json!({"hostlist": ["n[0-39999]x"]});
    assert_eq!(read::<Constraint>(&spelled).unwrap().size(), 40_000);
    assert!(
        read::<Constraint>(&json!({"or": [spelled, spelled]}))
            .unwrap_err()
            .contains("65536 ranges")
    );
    assert!(
        "host:n[0-39999]x host:m[0-39999]x"
            .parse::<Constraint>()
            .unwrap_err()
            .to_string()
            .contains("65536 ranges")
    );
    assert!(
        read::<Constraint>(&json!({"and": vec![json!({}); 4096]}))
            .unwrap_err()
            .contains("4096 terms")
    );
}
