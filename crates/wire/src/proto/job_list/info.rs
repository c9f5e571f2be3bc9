// SPDX-License-Identifier: MPL-2.0
//! The attributes of a job (RFC 43), and the JSON of any choice of them.

use ferroflux_format::{JobId, Timestamp, UserId};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::Error;
use ferroflux_job::{JobResult, Object, Priority, Severity, State, Urgency, WaitStatus};

/// What is known of a job. What does not apply to it, or not yet, is `None`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default)]
pub struct JobInfo {
    /// The job's id.
    pub id: JobId,
    /// Who submitted it.
    pub userid: UserId,
    /// Its urgency.
    pub urgency: Urgency,
    /// Its priority, once its dependencies are met.
    pub priority: Option<Priority>,
    /// Its state.
    pub state: State,
    /// When it was submitted.
    pub t_submit: Timestamp,
    /// When it entered DEPEND.
    pub t_depend: Option<Timestamp>,
    /// When it first entered PRIORITY.
    pub t_priority: Option<Timestamp>,
    /// When it first entered SCHED.
    pub t_sched: Option<Timestamp>,
    /// When it entered RUN.
    pub t_run: Option<Timestamp>,
    /// When it entered CLEANUP.
    pub t_cleanup: Option<Timestamp>,
    /// When it became inactive.
    pub t_inactive: Option<Timestamp>,
    /// The name that it was given, or that of its command.
    pub name: Option<String>,
    /// Its working directory.
    pub cwd: Option<String>,
    /// Its queue.
    pub queue: Option<String>,
    /// Its accounting project.
    pub project: Option<String>,
    /// Its accounting bank.
    pub bank: Option<String>,
    /// How many tasks it has.
    pub ntasks: Option<u64>,
    /// How many cores it was given or, before that, asks for.
    pub ncores: Option<u64>,
    /// How many nodes it was given or, before that, asks for.
    pub nnodes: Option<u64>,
    /// Its time limit in seconds; 0 is none.
    pub duration: Option<f64>,
    /// The ranks that it was given, as an RFC 22 idset.
    pub ranks: Option<String>,
    /// The hosts that it was given, as an RFC 29 hostlist.
    pub nodelist: Option<String>,
    /// When its resources expire; zero is never.
    pub expiration: Option<Timestamp>,
    /// How it ended, once it is inactive.
    pub result: Option<JobResult>,
    /// The largest wait status of its shells.
    pub waitstatus: Option<WaitStatus>,
    /// The type of the first of its most severe exceptions.
    pub exception_type: Option<String>,
    /// That exception's severity.
    pub exception_severity: Option<Severity>,
    /// That exception's note.
    pub exception_note: Option<String>,
    /// Its annotations (RFC 27) as the text of a JSON object, with memos under `user`.
    /// See [`JobInfo::parse_annotations`].
    #[serde(deserialize_with = "json_text")]
    pub annotations: Option<String>,
    /// What it still waits for in DEPEND.
    pub dependencies: Vec<String>,
}

impl Default for JobInfo {
    fn default() -> Self {
        JobInfo {
            id: JobId(0),
            userid: UserId::UNKNOWN,
            urgency: Urgency::DEFAULT,
            priority: None,
            state: State::New,
            t_submit: Timestamp::ZERO,
            t_depend: None,
            t_priority: None,
            t_sched: None,
            t_run: None,
            t_cleanup: None,
            t_inactive: None,
            name: None,
            cwd: None,
            queue: None,
            project: None,
            bank: None,
            ntasks: None,
            ncores: None,
            nnodes: None,
            duration: None,
            ranks: None,
            nodelist: None,
            expiration: None,
            result: None,
            waitstatus: None,
            exception_type: None,
            exception_severity: None,
            exception_note: None,
            annotations: None,
            dependencies: Vec::new(),
        }
    }
}

fn json_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<Box<RawValue>>::deserialize(deserializer)?.map(|json| json.get().to_owned()))
}

impl JobInfo {
    /// Whether the job completed, once it is inactive.
    pub fn success(&self) -> Option<bool> {
        self.result.map(|result| result == JobResult::Completed)
    }

    /// Whether the job has had an exception. That it has not is known only once it is inactive.
    pub fn exception_occurred(&self) -> Option<bool> {
        (self.exception_type.is_some() || self.state == State::Inactive).then_some(self.exception_type.is_some())
    }

    /// The annotations as an object, which is empty if there are none.
    pub fn parse_annotations(&self) -> Object {
        self.annotations.as_deref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// The job as JSON with its id, and those of `attributes` that it has.
    pub fn only(&self, attributes: Attributes) -> impl Serialize {
        Chosen(self, attributes)
    }
}

/// A choice of attributes. The default is all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attributes(u64);

impl Default for Attributes {
    fn default() -> Self {
        Attributes(u64::MAX)
    }
}

impl Attributes {
    /// The attributes of these names, among which may be `all`.
    pub fn named(names: &[impl AsRef<str>]) -> Result<Self, Error> {
        names.iter().try_fold(Attributes(0), |chosen, name| match name.as_ref() {
            "all" => Ok(Self::default()),
            "id" => Ok(chosen),
            name => match Self::NAMES.iter().position(|known| *known == name) {
                Some(index) => Ok(Attributes(chosen.0 | 1 << index)),
                None => Err(Error::invalid(format_args!("{name} is not a valid attribute"))),
            },
        })
    }

    /// Whether the attribute `name` is chosen.
    pub fn has(self, name: &str) -> bool {
        Self::NAMES.iter().position(|known| *known == name).is_some_and(|index| self.0 >> index & 1 == 1)
    }
}

struct Chosen<'a>(&'a JobInfo, Attributes);

/// Lists each attribute once, with its value as an `Option`.
macro_rules! attributes {
    (|$job:ident| $($name:literal => $value:expr,)*) => {
        impl Attributes {
            /// The name of every attribute but `id`, which is always sent.
            pub const NAMES: &[&str] = &[$($name),*];
        }

        impl Serialize for Chosen<'_> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let Chosen($job, Attributes(chosen)) = *self;
                let mut is_chosen = (0..u64::BITS).map(|index| chosen >> index & 1 == 1);
                let mut map = serializer.serialize_map(None)?;
                map.serialize_entry("id", &$job.id)?;
                $(if is_chosen.next() == Some(true) && let Some(value) = $value {
                    map.serialize_entry($name, &value)?;
                })*
                map.end()
            }
        }
    };
}

attributes! { |job|
    "userid" => Some(job.userid),
    "urgency" => Some(job.urgency),
    "priority" => job.priority,
    "t_submit" => Some(job.t_submit),
    "t_depend" => job.t_depend,
    "t_priority" => job.t_priority,
    "t_sched" => job.t_sched,
    "t_run" => job.t_run,
    "t_cleanup" => job.t_cleanup,
    "t_inactive" => job.t_inactive,
    "state" => Some(job.state),
    "name" => &job.name,
    "cwd" => &job.cwd,
    "queue" => &job.queue,
    "project" => &job.project,
    "bank" => &job.bank,
    "ntasks" => job.ntasks,
    "ncores" => job.ncores,
    "duration" => job.duration,
    "nnodes" => job.nnodes,
    "ranks" => &job.ranks,
    "nodelist" => &job.nodelist,
    "success" => job.success(),
    "exception_occurred" => job.exception_occurred(),
    "exception_type" => &job.exception_type,
    "exception_severity" => job.exception_severity,
    "exception_note" => &job.exception_note,
    "result" => job.result,
    "expiration" => job.expiration,
    "annotations" => job.annotations.as_deref().and_then(|text| serde_json::from_str::<&RawValue>(text).ok()),
    "waitstatus" => job.waitstatus,
    "dependencies" => Some(&job.dependencies).filter(|dependencies| !dependencies.is_empty()),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_attributes_that_are_chosen_and_set_are_sent() {
        let job = JobInfo {
            id: JobId(9),
            name: Some("a".into()),
            annotations: Some("{\"k\":1}".into()),
            ..Default::default()
        };
        let chosen = Attributes::named(&["annotations", "t_run", "name", "success"]).unwrap();
        assert_eq!(serde_json::to_string(&job.only(chosen)).unwrap(), r#"{"id":9,"name":"a","annotations":{"k":1}}"#);
        assert!(Attributes::named(&["colour"]).unwrap_err().text.contains("colour"));
    }
}
