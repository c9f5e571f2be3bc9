// SPDX-License-Identifier: MPL-2.0
//! Inheritance, defaults, limits and refused configurations.

use serde_json::{Value, from_value, json};

use super::*;
use crate::{Demand, Resource};

fn policies(policy: Value, queues: Value) -> Result<Policies, PolicyError> {
    Policies::new(from_value(policy).unwrap(), from_value(queues).unwrap())
}

fn site() -> Policies {
    let policy = json!({
        "jobspec": {"defaults": {"system": {"queue": "batch", "duration": "1h"}}},
        "limits": {"duration": "4h", "job-size": {"max": {"nnodes": 8, "ngpus": 4}}},
    });
    let queues = json!({
        "batch": {"requires": ["big"], "policy": {"limits": {"job-size": {"min": {"nnodes": 2}, "max": {"ngpus": -1}}}}},
        "urgent": {"parent": "batch", "policy": {"limits": {"duration": "0"}, "access": {"allow-user": ["ada"]}}},
        "debug": {"hosts": "n[0-1]"},
    });
    policies(policy, queues).unwrap()
}

#[test]
fn each_key_comes_from_the_nearest_table_that_sets_it() {
    let site = site();
    let urgent = site.queue(Some("urgent")).unwrap();
    assert_eq!(
        urgent.limits,
        Limits {
            nodes: Bounds { min: 2, max: Some(8) },
            ..Limits::default()
        }
    );
    assert_eq!(urgent.requires, Constraint::Properties(vec!["big".into()]));
    assert_eq!(
        urgent.access,
        Some(Admitted {
            users: vec!["ada".into()],
            groups: Vec::new()
        })
    );
    assert_eq!(site.queue(Some("debug")).unwrap().limits.gpus.max, Some(4));
}

#[test]
fn defaults_fill_only_what_the_job_left_open() {
    let (site, own) = (site(), Constraint::Properties(vec!["big".into(), "fast".into()]));
    let mut system = System {
        duration: Some(0.0),
        constraints: own.clone(),
        ..System::default()
    };
    assert_eq!(site.apply_defaults(&mut system), Ok(true));
    assert_eq!(
        (system.queue.as_deref(), system.duration),
        (Some("batch"), Some(3600.0))
    );
    assert_eq!(
        system.queue_constraints,
        Some(Constraint::Properties(vec!["big".into()]))
    );

    let mut system = System {
        duration: Some(5.0),
        queue: Some("debug".into()),
        ..System::default()
    };
    assert_eq!(
        (site.apply_defaults(&mut system), system.duration),
        (Ok(true), Some(5.0))
    );
    assert_eq!(Policies::default().apply_defaults(&mut System::default()), Ok(false));

    let error = site
        .apply_defaults(&mut System {
            queue: Some("x".into()),
            ..System::default()
        })
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "there is no queue \"x\": choose one of batch, debug, urgent"
    );
}

#[test]
fn requeue_is_a_default_that_a_queue_or_a_job_can_override() {
    let requeue = |on: bool| json!({"jobspec": {"defaults": {"system": {"requeue": on}}}});
    let site = policies(requeue(true), json!({"long": {}, "debug": {"policy": requeue(false)}})).unwrap();
    for (system, expected) in [
        (json!({"queue": "long"}), Some(true)),
        (json!({"queue": "long", "requeue": false}), Some(false)),
        (
            json!({"queue": "long", "shell": {"options": {"pty": {"interactive": 1}}}}),
            None,
        ),
        (json!({"queue": "debug"}), None),
    ] {
        let mut system: System = from_value(system).unwrap();
        site.apply_defaults(&mut system).unwrap();
        assert_eq!(system.requeue, expected, "{system:?}");
    }
}

#[test]
fn a_demand_exchanges_only_the_constraints_that_its_queue_added() {
    let submit = |site: &Policies, own: &str| {
        let forged = Some("fast".parse().unwrap());
        let mut system = System {
            constraints: own.parse().unwrap(),
            queue_constraints: forged,
            ..System::default()
        };
        site.apply_defaults(&mut system).unwrap();
        let System {
            constraints,
            queue,
            queue_constraints,
            ..
        } = system;
        Demand {
            constraints,
            queue,
            queue_constraints,
            ..Demand::new(Vec::new())
        }
    };
    let with_batch = |batch| {
        policies(
            json!({"jobspec": {"defaults": {"system": {"queue": "b"}}}}),
            json!({"b": batch}),
        )
    };
    let sites = [json!({}), json!({"hosts": "n[0-2]"}), json!({"requires": ["big"]})].map(|it| with_batch(it).unwrap());
    for own in ["fast", "big", "host:n[0-2]", "not host:n1 and big"] {
        for before in &sites {
            let demand = submit(before, own);
            assert_eq!(before.refreshed(&demand), None);
            for after in sites.iter().filter(|after| *after != before) {
                assert_eq!(after.refreshed(&demand), Some(submit(after, own)), "{own}");
            }
            let unrecorded = Demand {
                queue_constraints: None,
                ..demand.clone()
            };
            assert_eq!(before.refreshed(&unrecorded), Some(demand));
        }
    }
}

#[test]
fn a_request_must_lie_within_the_limits() {
    let limits = site().queue(Some("batch")).unwrap().limits;
    let check = |nodes: Value, hours: Option<u64>| {
        let node = Resource {
            count: from_value(nodes).unwrap(),
            ..Resource::new(Resource::NODE, 1, Vec::new())
        };
        let duration = hours.map(|hours| Duration::from_secs(hours * 3600));
        limits
            .check(&Demand {
                duration,
                ..Demand::new(vec![node])
            })
            .map_err(|excess| excess.to_string())
    };
    assert_eq!(check(json!("2-8"), Some(4)), Ok(()));
    assert_eq!(
        check(json!(9), Some(1)).unwrap_err(),
        "the node count of 9 exceeds the policy limit of 8"
    );
    assert_eq!(
        check(json!(1), Some(1)).unwrap_err(),
        "the node count of 1 is below the policy minimum of 2"
    );
    assert!(check(json!("2+"), Some(1)).unwrap_err().contains("range"));
    assert_eq!(
        check(json!(2), Some(5)).unwrap_err(),
        "the time limit of 5h exceeds the policy limit of 4h"
    );
    assert_eq!(
        check(json!(2), None).unwrap_err(),
        "the job needs a time limit, of at most 4h"
    );
}

#[test]
fn a_contradiction_is_refused_with_its_key() {
    let default_queue = json!({"jobspec": {"defaults": {"system": {"queue": "b"}}}});
    for (policy, queues, cause) in [
        (
            default_queue.clone(),
            json!({"a": {}}),
            "system.queue: there is no queue \"b\"",
        ),
        (
            json!({}),
            json!({"a": {"policy": default_queue}}),
            "queues.a: the default queue",
        ),
        (
            json!({}),
            json!({"a": {"parent": "b"}}),
            "queues.a: its parent \"b\" is not",
        ),
        (json!({}), json!({"a": {"parent": "a"}}), "itself a virtual queue"),
        (
            json!({}),
            json!({"a": {}, "b": {"parent": "a", "requires": []}}),
            "queues.b: a virtual queue",
        ),
        (json!({}), json!({"a": {"requires": ["x|y"]}}), "queues.a: requires"),
        (
            json!({}),
            json!({"a": {"requires": ["x"], "hosts": "n0"}}),
            "exclude each other",
        ),
        (json!({}), json!({"a,b": {}}), "commas"),
        (
            json!({"limits": {"job-size": {"max": {"ncores": -2}}}}),
            json!({}),
            "max.ncores must be",
        ),
        (
            json!({"limits": {"job-size": {"max": {"ngpus": 1}, "min": {"ngpus": 2}}}}),
            json!({}),
            "exceeds max.ngpus",
        ),
    ] {
        let error = policies(policy, queues).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
