// SPDX-License-Identifier: MPL-2.0
//! `job-manager.list` and `job-manager.getattr`.

use ferroflux_format::JobId;
use serde_json::json;

use crate::harness::Instance;

#[test]
fn the_job_manager_lists_its_queue_in_order_and_shows_a_job_as_it_is_now() {
    let instance = Instance::start("");
    let submit = |urgency| format!("flux submit --wait-event=priority --urgency={urgency} true;");
    let ids = instance.run(&format!(
        "flux queue stop >/dev/null; {} {} {}",
        submit(5),
        submit(20),
        submit(1)
    ));
    let ids: Vec<JobId> = ids.lines().map(|id| id.parse().unwrap()).collect();
    instance.run(&format!("flux update {} name=renamed", ids[0]));
    let mut flux = instance.client();

    let jobs = flux.call_json("job-manager.list", json!({"max_entries": 2})).unwrap()["jobs"].take();
    let listed: Vec<_> = jobs
        .as_array()
        .unwrap()
        .iter()
        .map(|job| json!([job["id"], job["state"]]))
        .collect();
    assert_eq!(listed, [json!([ids[1], 8]), json!([ids[0], 8])]);

    let mut get = |attrs| flux.call_json("job-manager.getattr", json!({"id": ids[0], "attrs": attrs}));
    let found = get(json!(["jobspec", "eventlog"])).unwrap();
    assert_eq!(found["jobspec"]["attributes"]["system"]["job"]["name"], "renamed");
    assert_eq!(found["eventlog"][0]["name"], "submit");
    assert!(get(json!(["J"])).is_err() && get(json!(["R"])).is_err());
}
