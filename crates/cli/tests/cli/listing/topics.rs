// SPDX-License-Identifier: MPL-2.0
//! The topics of RFC 41 and 43 that other programs call and our commands don't.

use ferroflux_client::job::{JobFilter, JobId, MAIN_LOG, OUTPUT_LOG, State};
use ferroflux_client::{Client, Errno, Pending};
use ferroflux_format::eventlog::Entry;
use ferroflux_wire::proto::job_info::{EventlogWatch, EventlogWatchCancel, Lookup, UpdateWatch};
use ferroflux_wire::proto::job_list::{GetJobStats, ListAttributes, ListId, ListJobs};

use crate::harness::Instance;

fn submit(instance: &Instance, arguments: &str) -> JobId {
    instance.run(&format!("flux submit {arguments}")).parse().unwrap()
}

/// The name of the next event of a watch; `-` for the sentinel.
fn next_name(flux: &mut Client, watch: &Pending<EventlogWatch>) -> Option<String> {
    let line = flux.next(watch).unwrap()?.event;
    Some(line.map_or("-".into(), |line| Entry::parse(line.as_bytes()).unwrap().name))
}

#[test]
fn an_eventlog_watch_marks_the_present_and_ends_with_the_job_or_on_request() {
    let instance = Instance::start("");
    let (mut flux, id) = (
        instance.client(),
        submit(&instance, "--urgency=hold --wait-event=priority true"),
    );
    let request = |path: &str, flags| EventlogWatch {
        id,
        path: path.into(),
        flags,
    };
    let watch = flux.send(&request(MAIN_LOG, EventlogWatch::SENTINEL)).unwrap();
    let past: Vec<_> = (0..5).filter_map(|_| next_name(&mut flux, &watch)).collect();
    assert_eq!(past, ["submit", "validate", "depend", "priority", "-"]);

    let [canceled, never_run] = [(); 2].map(|()| flux.send(&request(OUTPUT_LOG, 0)).unwrap());
    flux.send(&EventlogWatchCancel {
        matchtag: canceled.tag(),
    })
    .unwrap();
    assert_eq!(next_name(&mut flux, &canceled), None);

    instance.run(&format!("flux cancel {id}"));
    assert_eq!(
        Vec::from_iter(std::iter::from_fn(|| next_name(&mut flux, &watch))),
        ["exception", "clean"]
    );
    assert_eq!(next_name(&mut flux, &never_run), None);
    for (path, flags, errno) in [
        ("nothing", 0, Errno::ENOENT),
        ("J", 0, Errno::EINVAL),
        (MAIN_LOG, 64, Errno::EPROTO),
    ] {
        let watch = flux.send(&request(path, flags)).unwrap();
        assert_eq!(flux.next(&watch).unwrap_err().errno, errno, "{path}");
    }
}

#[test]
fn a_watch_of_large_output_has_every_line_and_a_reader_that_goes_leaves_nothing() {
    let instance = Instance::start("");
    let (mut flux, id) = (instance.client(), submit(&instance, "seq 500000"));
    let watch = flux
        .send(&EventlogWatch {
            id,
            path: OUTPUT_LOG.into(),
            flags: 0,
        })
        .unwrap();
    let watched: String = std::iter::from_fn(|| flux.next(&watch).unwrap()?.event).collect();
    assert!(watched.len() > 3 << 20 && watched.as_bytes() == flux.job_key(id, OUTPUT_LOG).unwrap());

    let id = submit(&instance, "--urgency=hold true");
    flux.send(&EventlogWatch {
        id,
        path: OUTPUT_LOG.into(),
        flags: 0,
    })
    .unwrap();
    instance.run("eventually 'flux module stats job-info | grep -E \"watchers.: ?1\"'");
    drop(flux);
    instance.run("eventually 'flux module stats job-info | grep -E \"watchers.: ?0\"'");
}

#[test]
fn an_update_watch_follows_the_expiration_of_r() {
    let instance = Instance::start("");
    let (mut flux, id) = (instance.client(), submit(&instance, "--urgency=hold -t 10m sleep 600"));
    let watch = flux
        .send(&UpdateWatch {
            id,
            key: "R".into(),
            flags: 0,
        })
        .unwrap();
    let mut after = |command: &str| {
        instance.run(&command.replace("ID", &id.to_string()));
        flux.next(&watch)
            .unwrap()
            .map(|update| update["R"]["execution"]["expiration"].as_f64().unwrap())
    };
    let first = after("flux job urgency ID default; event ID start").unwrap();
    assert_eq!((after("flux update ID duration=+5m").unwrap() - first).round(), 300.0);
    assert_eq!(after("flux cancel ID"), None);
    assert_eq!(
        flux.call(&Lookup::one(id, "nothing", 0)).unwrap_err().errno,
        Errno::ENOENT
    );
}

#[test]
fn jobs_are_listed_with_chosen_attributes_in_one_response_or_several() {
    let instance = Instance::start("");
    instance.run("flux submit --quiet --urgency=hold --cc=1-1500 true");
    let printed = instance.run("flux jobs -c0 -o {id} >all; flux jobs -c 1500 -o {id} | cmp - all; wc -l <all");
    assert_eq!(printed, "1501");
    let mut flux = instance.client();
    let request = ListJobs {
        filter: JobFilter::default(),
        attrs: vec!["name".into()],
    };
    let whole = flux.call(&request).unwrap().jobs;
    assert_eq!(
        (whole.len(), whole[0].name.as_deref(), whole[0].ntasks),
        (1500, Some("true"), None)
    );

    let stream = flux.send_streaming(&request).unwrap();
    let parts: Vec<_> = std::iter::from_fn(|| flux.next(&stream).unwrap()).collect();
    assert!(parts.len() > 1 && parts[0].version == 1);
    assert_eq!(parts.into_iter().flat_map(|part| part.jobs).collect::<Vec<_>>(), whole);

    assert!(flux.call(&ListAttributes).unwrap().attrs.contains(&"t_run".into()));
    assert_eq!(
        flux.call(&ListJobs {
            attrs: vec!["colour".into()],
            ..request
        })
        .unwrap_err()
        .errno,
        Errno::EINVAL
    );
}

#[test]
fn a_job_s_state_and_the_counts_can_be_waited_for() {
    let instance = Instance::start("");
    let (mut flux, id) = (instance.client(), submit(&instance, "--urgency=hold true"));
    let ended = flux
        .send(&ListId {
            id,
            attrs: vec!["all".into()],
            state: Some(State::Inactive),
        })
        .unwrap();
    let counts = flux.send_streaming(&GetJobStats).unwrap();
    assert_eq!(flux.next(&counts).unwrap().unwrap().all.pending(), 1);

    instance.run(&format!("flux job urgency {id} default"));
    assert_eq!(flux.wait(&ended).unwrap().job.success(), Some(true));
    while flux.next(&counts).unwrap().unwrap().all.successful == 0 {}
}
