// SPDX-License-Identifier: MPL-2.0
//! Job events as lines of an eventlog (RFC 18). Every job writes ten of them, so they are written without building a
//! JSON value.

use std::sync::Arc;

use ferroflux_format::eventlog::{self, RawEntry};
use ferroflux_format::json::JsonError;
use ferroflux_format::{ArrayId, JobId, Timestamp, UserId};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::RawValue;

use crate::{Element, Event, Flags, JobEvent, Membership, Priority, Released, Urgency, WaitStatus};

/// The version of RFC 21 that the `submit` event names.
const EVENTLOG_VERSION: u32 = 1;

/// The error for a line that is not a job event.
#[derive(Debug, thiserror::Error)]
pub enum BadEvent {
    /// The line is not an RFC 18 entry.
    #[error("malformed eventlog entry: {0}")]
    Entry(JsonError),
    /// The context lacks a key that RFC 21 requires.
    #[error("malformed {name} event: {cause}")]
    Context {
        /// The event's name.
        name: String,
        /// The fault in its context.
        cause: serde_json::Error,
    },
}

/// The events of a job's eventlog, in order.
pub fn parse_eventlog(eventlog: &[u8]) -> impl Iterator<Item = Result<JobEvent, BadEvent>> {
    eventlog::lines(eventlog).map(JobEvent::parse)
}

#[derive(Serialize, Deserialize)]
struct SubmitContext {
    userid: UserId,
    urgency: Urgency,
    flags: Flags,
    #[serde(default)]
    version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    array: Option<ArrayId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cc: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    replaces: Option<JobId>,
}

impl SubmitContext {
    fn into_event(self) -> Event {
        let (cc, replaces) = (self.cc, self.replaces);
        let element = self
            .array
            .zip(self.index)
            .map(|(array, index)| Element { array, index, cc });
        Event::Submit {
            userid: self.userid,
            urgency: self.urgency,
            flags: self.flags,
            membership: (element.is_some() || replaces.is_some()).then(|| Arc::new(Membership { element, replaces })),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct ExpirationContext {
    expiration: Timestamp,
}

#[derive(Serialize, Deserialize)]
struct FlagsContext<Names> {
    flags: Names,
}

#[derive(Serialize, Deserialize)]
struct DescriptionContext<Text> {
    description: Text,
}

#[derive(Serialize, Deserialize)]
struct ActionContext<Text> {
    description: Text,
    status: WaitStatus,
}

#[derive(Serialize, Deserialize)]
struct PriorityContext {
    priority: Priority,
}

#[derive(Serialize, Deserialize)]
struct UrgencyContext {
    userid: UserId,
    urgency: Urgency,
}

#[derive(Serialize, Deserialize)]
struct AllocContext<Annotations> {
    annotations: Annotations,
}

#[derive(Serialize, Deserialize)]
struct FinishContext {
    status: WaitStatus,
}

#[derive(Serialize, Deserialize)]
struct ReleaseContext<Ranks> {
    ranks: Ranks,
    #[serde(rename = "final")]
    is_final: bool,
}

impl JobEvent {
    /// Reads one line of an eventlog. Keys of a context that RFC 21 does not name are ignored.
    pub fn parse(line: &[u8]) -> Result<Self, BadEvent> {
        let line = RawEntry::parse(line).map_err(BadEvent::Entry)?;
        match parse_event(&line.name, line.context.map(RawValue::get)) {
            Ok(event) => Ok(Self {
                timestamp: line.timestamp,
                event,
            }),
            Err(cause) => Err(BadEvent::Context {
                name: line.name.into_owned(),
                cause,
            }),
        }
    }

    /// Appends the event to `eventlog` as one line, with its newline.
    pub fn write(&self, eventlog: &mut Vec<u8>) {
        match &self.event {
            &Event::Submit {
                userid,
                urgency,
                flags,
                ref membership,
            } => {
                let element = membership.as_ref().and_then(|membership| membership.element);
                let context = SubmitContext {
                    userid,
                    urgency,
                    flags,
                    version: EVENTLOG_VERSION,
                    array: element.map(|element| element.array),
                    index: element.map(|element| element.index),
                    cc: element.and_then(|element| element.cc),
                    replaces: membership.as_ref().and_then(|membership| membership.replaces),
                };
                self.write_with(eventlog, &context);
            }
            Event::JobspecUpdate(object) | Event::Memo(object) => self.write_with(eventlog, object),
            &Event::ResourceUpdate { expiration } => self.write_with(eventlog, &ExpirationContext { expiration }),
            Event::SetFlags(flags) => self.write_with(eventlog, &FlagsContext { flags }),
            Event::DependencyAdd(description)
            | Event::DependencyRemove(description)
            | Event::PrologStart(description)
            | Event::EpilogStart(description) => self.write_with(eventlog, &DescriptionContext { description }),
            Event::PrologFinish(description, status) | Event::EpilogFinish(description, status) => {
                let context = ActionContext {
                    description,
                    status: *status,
                };
                self.write_with(eventlog, &context);
            }
            &Event::Priority(priority) => self.write_with(eventlog, &PriorityContext { priority }),
            &Event::Urgency { urgency, userid } => self.write_with(eventlog, &UrgencyContext { userid, urgency }),
            Event::Alloc {
                annotations: Some(annotations),
            } => self.write_with(eventlog, &AllocContext { annotations }),
            &Event::Finish(status) => self.write_with(eventlog, &FinishContext { status }),
            &Event::Release { ref ranks, is_final } => self.write_with(eventlog, &ReleaseContext { ranks, is_final }),
            Event::Exception(exception) => self.write_with(eventlog, exception),
            Event::Requeue(requeue) => self.write_with(eventlog, requeue),
            Event::Resize(resize) => self.write_with(eventlog, resize),
            Event::Other(other) => self.write_with(eventlog, &other.context),
            Event::Validate
            | Event::Invalidate
            | Event::Depend
            | Event::FluxRestart
            | Event::Alloc { annotations: None }
            | Event::Start
            | Event::Free
            | Event::Clean => self.write_with(eventlog, &()),
        }
    }

    fn write_with(&self, log: &mut Vec<u8>, context: &impl Serialize) {
        eventlog::append(log, self.timestamp, self.event.name(), context);
    }
}

fn parse_event(name: &str, context: Option<&str>) -> serde_json::Result<Event> {
    use serde_json::from_str;
    let text = context.unwrap_or("{}");
    let description = || from_str(text).map(|context: DescriptionContext<Arc<str>>| context.description);
    let action = || from_str::<ActionContext<Arc<str>>>(text);
    Ok(match name {
        "submit" => from_str::<SubmitContext>(text)?.into_event(),
        "jobspec-update" => Event::JobspecUpdate(from_str(text)?),
        "resource-update" => Event::ResourceUpdate {
            expiration: from_str::<ExpirationContext>(text)?.expiration,
        },
        "validate" => Event::Validate,
        "invalidate" => Event::Invalidate,
        "set-flags" => Event::SetFlags(from_str::<FlagsContext<_>>(text)?.flags),
        "dependency-add" => Event::DependencyAdd(description()?),
        "dependency-remove" => Event::DependencyRemove(description()?),
        "depend" => Event::Depend,
        "priority" => Event::Priority(from_str::<PriorityContext>(text)?.priority),
        "flux-restart" => Event::FluxRestart,
        "urgency" => {
            let UrgencyContext { userid, urgency } = from_str(text)?;
            Event::Urgency { urgency, userid }
        }
        "alloc" => Event::Alloc {
            annotations: from_str::<AllocContext<Option<_>>>(text)?.annotations,
        },
        "prolog-start" => Event::PrologStart(description()?),
        "prolog-finish" => action().map(|action| Event::PrologFinish(action.description, action.status))?,
        "start" => Event::Start,
        "finish" => Event::Finish(from_str::<FinishContext>(text)?.status),
        "epilog-start" => Event::EpilogStart(description()?),
        "epilog-finish" => action().map(|action| Event::EpilogFinish(action.description, action.status))?,
        "release" => {
            let ReleaseContext::<Released> { ranks, is_final } = from_str(text)?;
            Event::Release { ranks, is_final }
        }
        "free" => Event::Free,
        "clean" => Event::Clean,
        "exception" => Event::Exception(from_str(text)?),
        "memo" => Event::Memo(from_str(text)?),
        // RFC 21 does not name these two, so in a dump of flux-core they may be a site's own, with another context.
        "requeue" if let Ok(requeue) = from_str(text) => Event::Requeue(requeue),
        "resize" if let Ok(resize) = from_str(text) => Event::Resize(resize),
        _ => Event::other(name, context.map(from_str).transpose()?),
    })
}

impl Serialize for JobEvent {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut line = Vec::new();
        self.write(&mut line);
        serde_json::from_slice::<&RawValue>(&line)
            .map_err(ser::Error::custom)?
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for JobEvent {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let line = Box::<RawValue>::deserialize(deserializer)?;
        Self::parse(line.get().as_bytes()).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVERY_EVENT: &str = r#"{"timestamp":10.000001,"name":"submit","context":{"userid":5,"urgency":16,"flags":4,"version":1}}
{"timestamp":10.000001,"name":"submit","context":{"userid":5,"urgency":16,"flags":0,"version":1,"array":7,"index":3,"cc":1,"replaces":9}}
{"timestamp":10.100000,"name":"jobspec-update","context":{"attributes.system.duration":60}}
{"timestamp":11.000000,"name":"set-flags","context":{"flags":["debug"]}}
{"timestamp":11.000000,"name":"dependency-add","context":{"description":"a \"b\"\n"}}
{"timestamp":11.000000,"name":"validate"}
{"timestamp":11.000000,"name":"invalidate"}
{"timestamp":11.000000,"name":"dependency-remove","context":{"description":"x"}}
{"timestamp":11.000000,"name":"depend"}
{"timestamp":11.000000,"name":"priority","context":{"priority":4294967295}}
{"timestamp":11.000000,"name":"flux-restart"}
{"timestamp":11.000000,"name":"urgency","context":{"userid":5,"urgency":0}}
{"timestamp":11.000000,"name":"alloc"}
{"timestamp":11.000000,"name":"alloc","context":{"annotations":{"sched":{"a":1}}}}
{"timestamp":11.000000,"name":"prolog-start","context":{"description":"p"}}
{"timestamp":11.000000,"name":"prolog-finish","context":{"description":"p","status":0}}
{"timestamp":11.000000,"name":"start"}
{"timestamp":11.000000,"name":"resource-update","context":{"expiration":99.500001}}
{"timestamp":11.000000,"name":"memo","context":{"key":null}}
{"timestamp":11.000000,"name":"exception","context":{"type":"oom","severity":0,"note":"","userid":5}}
{"timestamp":11.000000,"name":"resize","context":{"change":"shrink","nnodes":1,"ranks":"1-2"}}
{"timestamp":11.000000,"name":"requeue","context":{"attempt":0,"cause":"failure","status":256,"nodelist":"a[1-2]","ranks":"1-2","ncores":4,"usage":{"cpu_time":1.25,"max_rss":7}}}
{"timestamp":11.000000,"name":"requeue","context":{"by":"a site"}}
{"timestamp":11.000000,"name":"finish","context":{"status":256}}
{"timestamp":11.000000,"name":"epilog-start","context":{"description":"e"}}
{"timestamp":11.000000,"name":"release","context":{"ranks":"1-3","final":false}}
{"timestamp":11.000000,"name":"release","context":{"ranks":"all","final":true}}
{"timestamp":11.000000,"name":"epilog-finish","context":{"description":"e","status":9}}
{"timestamp":11.000000,"name":"debug.free-request"}
{"timestamp":11.000000,"name":"site-event","context":{"a":[1]}}
{"timestamp":11.000000,"name":"free"}
{"timestamp":1798186532.824323,"name":"clean"}
"#;

    #[test]
    fn every_event_is_written_as_it_was_read() {
        let mut written = Vec::new();
        for event in parse_eventlog(EVERY_EVENT.as_bytes()) {
            let event = event.unwrap();
            event.write(&mut written);
            assert_eq!(
                serde_json::from_str::<JobEvent>(&serde_json::to_string(&event).unwrap()).unwrap(),
                event
            );
        }
        assert_eq!(String::from_utf8(written).unwrap(), EVERY_EVENT);
    }

    #[test]
    fn a_missing_key_is_named() {
        let error = JobEvent::parse(br#"{"timestamp":1,"name":"finish"}"#)
            .unwrap_err()
            .to_string();
        assert!(error.contains("finish") && error.contains("status"), "{error}");
    }
}
