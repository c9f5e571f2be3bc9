// SPDX-License-Identifier: MPL-2.0
//! job-info alone, on made-up eventlogs.

use ferroflux_format::{JobId, UserId};
use ferroflux_service::testkit::Rig;
use ferroflux_wire::proto::job_info::{Chunk, EventlogLine, EventlogWatch, Lookup, Pull};
use ferroflux_wire::proto::kvs::Read;
use ferroflux_wire::{Cred, Errno, Roles, Rpc};

use super::*;

const ID: JobId = JobId(1);

const QUEUED: &str = r#"{"timestamp":1,"name":"submit","context":{"userid":5,"urgency":16,"flags":0}}
{"timestamp":1,"name":"jobspec-update","context":{"attributes.system.duration":60}}
not an event
{"timestamp":1,"name":"validate"}
{"timestamp":1,"name":"depend"}
"#;
const RUNNING: &str = r#"{"timestamp":2,"name":"priority","context":{"priority":16}}
{"timestamp":2,"name":"alloc"}
{"timestamp":2,"name":"start"}
"#;
const EXTENDED: &str = r#"{"timestamp":3,"name":"resource-update","context":{"expiration":7.5}}
"#;
const REQUEUED: &str = r#"{"timestamp":4,"name":"requeue","context":{"attempt":0,"cause":"failure","status":256}}
{"timestamp":4,"name":"release","context":{"ranks":"all","final":true}}
{"timestamp":4,"name":"free"}
"#;
const FINISHED: &str = r#"{"timestamp":5,"name":"finish","context":{"status":0}}
{"timestamp":5,"name":"release","context":{"ranks":"all","final":true}}
"#;
const FIRST: &str = "{\"timestamp\":2,\"name\":\"first\"}\n";
const SECOND: &str = "{\"timestamp\":5,\"name\":\"second\"}\n";

fn store(rig: &mut Rig<JobInfoService>, events: &[&str], keys: &[(&str, &str)]) {
    rig.kvs.values.clear();
    for (key, value) in [("eventlog", events.concat().as_str())].iter().chain(keys) {
        rig.kvs.values.insert(ID.kvs_key(key), value.as_bytes().into());
    }
}

/// A service that is asked by the job's user.
fn rig(events: &[&str], keys: &[(&str, &str)]) -> Rig<JobInfoService> {
    let mut rig = Rig::started(JobInfoService::default());
    rig.cred = Cred {
        userid: UserId(5),
        roles: Roles::USER,
    };
    store(&mut rig, events, keys);
    rig
}

fn after_two_attempts() -> Rig<JobInfoService> {
    let keys = [("attempt.0.guest.output", FIRST), ("guest.output", SECOND), ("R", "{}")];
    rig(&[QUEUED, RUNNING, EXTENDED, REQUEUED, RUNNING, FINISHED], &keys)
}

fn current(rig: &mut Rig<JobInfoService>, key: &str) -> Result<String, Errno> {
    let value = rig
        .call(Lookup::one(ID, key, Lookup::CURRENT))
        .and_then(|mut found| found.take(key));
    value
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        .map_err(|error| error.errno)
}

fn pull(path: &str, offset: usize) -> Pull {
    Pull {
        id: ID,
        path: path.into(),
        offset: offset as u64,
        wait: true,
    }
}

#[test]
fn each_update_goes_to_its_own_key_and_attempt() {
    let mut rig = rig(
        &[QUEUED, RUNNING, EXTENDED],
        &[("R", "{}"), ("jobspec", "{}"), ("J", "{}")],
    );
    assert_eq!(current(&mut rig, "R").unwrap(), r#"{"execution":{"expiration":7.5}}"#);
    assert_eq!(
        current(&mut rig, "jobspec").unwrap(),
        r#"{"attributes":{"system":{"duration":60}}}"#
    );
    assert_eq!(current(&mut rig, "J").unwrap(), "{}");
    assert_eq!(current(&mut after_two_attempts(), "R").unwrap(), "{}");
}

#[test]
fn the_keys_of_every_attempt_are_for_the_jobs_user_only() {
    let mut rig = after_two_attempts();
    let keys = [
        "attempt.0.guest.output",
        "attempt.1.guest.output",
        "guest.output",
        "attempt.2.guest.output",
    ];
    let expected = [
        Ok(FIRST.into()),
        Ok(SECOND.into()),
        Ok(SECOND.into()),
        Err(Errno::ENOENT),
    ];
    assert_eq!(keys.map(|key| current(&mut rig, key)), expected);
    rig.cred.userid = UserId(6);
    for key in keys {
        assert_eq!(current(&mut rig, key), Err(Errno::EPERM));
        assert_eq!(rig.call(pull(key, 0)).unwrap_err().errno, Errno::EPERM);
    }
}

#[test]
fn a_pull_ends_an_earlier_attempt_with_a_notice_and_the_last_at_its_release() {
    let mut rig = after_two_attempts();
    let chunk = |data: &'static str, end| Chunk {
        data: data.into(),
        end,
        is_requeue: false,
    };
    assert_eq!(
        rig.call(pull("attempt.0.guest.output", 0)).unwrap(),
        chunk(FIRST, false)
    );
    let notice = rig.call(pull("attempt.0.guest.output", FIRST.len())).unwrap();
    assert!(notice.is_requeue && String::from_utf8_lossy(&notice.data).contains(r#""id":1,"attempt":0"#));
    assert_eq!(
        rig.call(pull("attempt.1.guest.output", 0)).unwrap(),
        chunk(SECOND, true)
    );
}

#[test]
fn a_requeue_between_the_two_reads_of_a_watch_loses_and_repeats_nothing() {
    let mut rig = rig(&[QUEUED, RUNNING], &[("guest.output", FIRST)]);
    rig.intercept(Read::TOPIC);
    let tag = rig.send(EventlogWatch {
        id: ID,
        path: "guest.output".into(),
        flags: 0,
    });
    rig.serve_from_kvs::<Read>();
    let keys = [("attempt.0.guest.output", FIRST), ("guest.output", SECOND)];
    store(&mut rig, &[QUEUED, RUNNING, REQUEUED, RUNNING, FINISHED], &keys);
    rig.stop_intercepting(Read::TOPIC);
    rig.serve_from_kvs::<Read>();
    let responses = rig.responses::<EventlogLine>(tag).into_iter();
    let lines: Vec<_> = responses
        .map(|line| line.map(|line| line.event.unwrap()).map_err(|error| error.errno))
        .collect();
    assert_eq!(lines, [Ok(FIRST.into()), Ok(SECOND.into()), Err(Errno::ENODATA)]);
}
