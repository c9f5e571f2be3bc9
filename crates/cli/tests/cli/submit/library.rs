// SPDX-License-Identifier: MPL-2.0
//! Submitting through the client library.

use std::thread;

use ferroflux_client::job::JobId;
use ferroflux_client::jobspec::{Environment, Jobspec, Slots};
use ferroflux_client::proto::ingest::{Accepted, Submit};
use ferroflux_client::{Batch, Errno, Rpc, SubmitOptions};

use crate::harness::Instance;

fn variable(name: &str, value: &str) -> Environment {
    Environment::from_iter([(name.into(), value.into())])
}

fn exit_with_sum() -> Jobspec {
    Jobspec::from_command(["/bin/sh", "-c", "exit $((COMMON + OWN))"], Slots::default())
}

#[test]
fn a_batch_can_be_filled_again_after_it_is_sent() {
    let instance = Instance::start("");
    let (mut flux, mut batch) = (instance.client(), Batch::new(&variable("COMMON", "10")));
    batch.add(exit_with_sum(), SubmitOptions::default());
    let first = flux.send_batch(&mut batch).unwrap();
    batch.repeat(&variable("OWN", "1"));
    batch.add(
        Jobspec::from_command(
            ["app"],
            Slots {
                nodes: 2,
                count: 2,
                ..Slots::default()
            },
        ),
        SubmitOptions::default(),
    );
    let second = flux.send_batch(&mut batch).unwrap();
    let results = [first, second].map(|sent| flux.wait_batch(sent).unwrap()).concat();
    let codes: Vec<_> = results
        .into_iter()
        .map(|id| Some(flux.job_outcome(id.ok()?).unwrap().exit_code()))
        .collect();
    assert_eq!(codes, [Some(10), Some(11), None]);
}

#[test]
fn jobs_go_one_by_one_to_an_instance_that_has_only_the_topic_of_flux_core() {
    let instance = Instance::start("");
    instance.run("flux module remove job-ingest");
    let (mut flux, mut ingest) = (instance.client(), instance.client());
    ingest.offer("job-ingest").unwrap();
    let server = thread::spawn(move || {
        let batch = ingest.next_request().unwrap();
        ingest.refuse(&batch, Errno::ENOSYS).unwrap();
        [7, 8].map(|id| {
            let request = ingest.next_request().unwrap();
            assert_eq!(request.topic, Submit::TOPIC);
            ingest.respond(&request, Ok(Accepted { id: JobId(id) })).unwrap();
            let Submit { envelope, .. } = request.into_result().unwrap();
            let jobspec = Jobspec::from_json(&ferroflux_sign::unwrap(envelope.as_bytes()).unwrap().1).unwrap();
            serde_json::to_string(&jobspec.attributes.system.environment).unwrap()
        })
    });
    let mut batch = Batch::new(&variable("COMMON", "10"));
    batch.add(exit_with_sum(), SubmitOptions::default());
    batch.repeat(&variable("OWN", "1"));
    let sent = flux.send_batch(&mut batch).unwrap();
    assert_eq!(flux.wait_batch(sent).unwrap(), [Ok(JobId(7)), Ok(JobId(8))]);
    assert_eq!(
        server.join().unwrap(),
        [r#"{"COMMON":"10"}"#, r#"{"COMMON":"10","OWN":"1"}"#]
    );
}
