// SPDX-License-Identifier: MPL-2.0
//! The code that follows from the table in `fields.rs`: [`JobInfo`], its JSON (RFC 43) and its binary record.

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::JobInfo;
use crate::Error;

/// Raise this when a field is removed, moves or changes its type. Adding one changes the record's version by itself.
const RECORD_LAYOUT: u32 = 2;

/// The attributes of RFC 43 that are computed from the fields.
const COMPUTED: [(&str, Computation); 2] = [
    ("success", JobInfo::success),
    ("exception_occurred", JobInfo::exception_occurred),
];

type Computation = fn(&JobInfo) -> Option<bool>;

/// Who may see a field, beside the job's user and the instance owner.
#[derive(PartialEq)]
pub(super) enum Visibility {
    /// Every user, unless the instance is in private mode.
    Public,
    /// Nobody else.
    Private,
}

macro_rules! job_fields {
    ($($(#[$doc:meta])* $field:ident: $type:ty, $visibility:ident, $heading:expr => $value:expr;)*) => {
        /// One job of a listing. A field that does not apply to it, or not yet, is `None`.
        #[derive(Clone, Debug, PartialEq, serde::Deserialize)]
        #[serde(default)]
        pub struct JobInfo {
            /// The job's id.
            pub id: JobId,
            $($(#[$doc])* pub $field: $type,)*
        }

        impl JobInfo {
            /// The name of every field but `id`, and its heading if `flux jobs` shows it.
            pub const FIELDS: &[(&str, Option<&str>)] = &[$((stringify!($field), $heading)),*];

            /// Describes the job `id`.
            pub fn of(id: JobId, job: &JobRecord) -> Self {
                JobInfo {
                    id,
                    $($field: {
                        let value: fn(&JobRecord) -> $type = $value;
                        value(job)
                    },)*
                }
            }

            /// The value of the field `name`.
            pub fn field(&self, name: &str) -> Option<super::FieldValue<'_>> {
                match name {
                    $(stringify!($field) => Some(super::value::FieldType::value(&self.$field)),)*
                    _ => None,
                }
            }

            /// The value of every field, in the order of [`JobInfo::FIELDS`].
            pub fn values(&self) -> impl Iterator<Item = super::FieldValue<'_>> {
                [$(super::value::FieldType::value(&self.$field)),*].into_iter()
            }

            /// The job without its private fields.
            pub fn into_public(self) -> Self {
                use super::table::Visibility;
                let mut public = JobInfo { id: self.id, ..JobInfo::default() };
                $(if Visibility::$visibility == Visibility::Public {
                    public.$field = self.$field;
                })*
                public
            }

            /// Appends the job's record to `records`: its fields in order, encoded by postcard. The job index stores
            /// records, and `job-list.fetch` sends them. They are internal to Ferroflux.
            pub fn write_record(&self, records: &mut Vec<u8>) {
                #[derive(serde::Serialize)]
                struct Record<'a> {
                    id: JobId,
                    $($field: &'a $type,)*
                }
                let record = Record { id: self.id, $($field: &self.$field,)* };
                *records = postcard::to_extend(&record, std::mem::take(records)).expect("every field can be encoded");
            }

            /// Takes a record off the front of `records`. It is `None` if the record is damaged.
            pub fn read_record(records: &mut &[u8]) -> Option<Self> {
                let mut input = postcard::Deserializer::from_bytes(records);
                let job = JobInfo {
                    id: serde::Deserialize::deserialize(&mut input).ok()?,
                    $($field: serde::Deserialize::deserialize(&mut input).ok()?,)*
                };
                *records = input.finalize().ok()?;
                Some(job)
            }

            /// Writes the fields that have a value and are chosen. `is_chosen` is asked once for each, in order.
            pub(super) fn write_fields<M: serde::ser::SerializeMap>(
                &self,
                mut is_chosen: impl FnMut() -> bool,
                map: &mut M,
            ) -> Result<(), M::Error> {
                $(if is_chosen() && super::value::FieldType::value(&self.$field).is_set() {
                    map.serialize_entry(stringify!($field), &self.$field)?;
                })*
                Ok(())
            }
        }
    };
}

pub(super) use job_fields;

impl Default for JobInfo {
    fn default() -> Self {
        // flux-core does not count attempts, and a job in its listing must not seem to have had none.
        let mut info = JobInfo::of(Default::default(), &Default::default());
        info.attempts = None;
        info
    }
}

impl JobInfo {
    /// The version of the record's encoding.
    pub const RECORD_VERSION: u32 = RECORD_LAYOUT << 8 | Self::FIELDS.len() as u32;

    /// The job as JSON with its id, and those of `attributes` that it has.
    pub fn only(&self, attributes: AttributeSet) -> impl Serialize {
        Chosen(self, attributes)
    }
}

/// A choice of attributes, with one bit for each of [`AttributeSet::names`]. The default is all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttributeSet(u64);

const _: () = assert!(JobInfo::FIELDS.len() + COMPUTED.len() <= u64::BITS as usize);

impl Default for AttributeSet {
    fn default() -> Self {
        AttributeSet(u64::MAX)
    }
}

impl AttributeSet {
    /// The name of every attribute but `id`, which is always sent.
    pub fn names() -> impl Iterator<Item = &'static str> {
        JobInfo::FIELDS
            .iter()
            .map(|&(name, _)| name)
            .chain(COMPUTED.map(|(name, _)| name))
    }

    /// The attributes of these names, among which may be `all`.
    pub fn named(names: &[impl AsRef<str>]) -> Result<Self, Error> {
        let mut chosen = 0;
        for name in names {
            chosen |= match name.as_ref() {
                "all" => u64::MAX,
                "id" => 0,
                name => {
                    Self::bit(name).ok_or_else(|| Error::invalid(format_args!("{name} is not a valid attribute")))?
                }
            };
        }
        Ok(AttributeSet(chosen))
    }

    /// Whether the attribute `name` is chosen.
    pub fn has(self, name: &str) -> bool {
        Self::bit(name).is_some_and(|bit| self.0 & bit != 0)
    }

    fn bit(name: &str) -> Option<u64> {
        Self::names().position(|known| known == name).map(|index| 1 << index)
    }
}

struct Chosen<'a>(&'a JobInfo, AttributeSet);

impl Serialize for Chosen<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Chosen(job, AttributeSet(chosen)) = *self;
        let mut bits = (0..u64::BITS).map(|index| chosen >> index & 1 == 1);
        let mut is_chosen = || bits.next() == Some(true);
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("id", &job.id)?;
        job.write_fields(&mut is_chosen, &mut map)?;
        for (name, compute) in COMPUTED {
            if is_chosen()
                && let Some(value) = compute(job)
            {
                map.serialize_entry(name, &value)?;
            }
        }
        map.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job_with_everything() -> JobInfo {
        serde_json::from_str(
            r#"{"id":18446744073709551614,"userid":1000,"urgency":31,"priority":4294967295,"state":64,
            "t_submit":1800000000.000001,"t_depend":2,"t_priority":3,"t_sched":4,"t_run":5,"t_cleanup":6,"t_inactive":7,
            "name":"é","cwd":"/","queue":"q","project":"p","bank":"","ntasks":1,"ncores":200,"nnodes":3,"duration":0.3,
            "ranks":"0-2","nodelist":"n[0-2]","expiration":0,"result":8,"waitstatus":-1,"exception_type":"timeout",
            "exception_severity":0,"exception_note":"late","annotations":{"a":[1]},"dependencies":["x","y"],
            "attempts":2,"cpu_time":1.5,"max_rss":4096,
            "past_attempts":[{"t_run":4.1,"t_cleanup":4.2,"ranks":"1","nodelist":"n1","nnodes":1,"ncores":2}]}"#,
        )
        .unwrap()
    }

    #[test]
    fn a_job_survives_both_encodings() {
        for job in [job_with_everything(), JobInfo::default()] {
            let mut record = Vec::new();
            job.write_record(&mut record);
            assert_eq!(JobInfo::read_record(&mut &record[..]).as_ref(), Some(&job));
            let json = serde_json::to_string(&job.only(AttributeSet::default())).unwrap();
            assert_eq!(serde_json::from_str::<JobInfo>(&json).unwrap(), job);
        }
    }

    #[test]
    fn a_record_that_is_cut_short_is_refused() {
        let mut record = Vec::new();
        job_with_everything().write_record(&mut record);
        for length in 0..record.len() {
            assert_eq!(JobInfo::read_record(&mut &record[..length]), None, "{length} bytes");
        }
        assert_eq!(JobInfo::read_record(&mut &[0xff; 64][..]), None);
    }

    #[test]
    fn only_attributes_that_are_chosen_and_set_are_sent() {
        let job: JobInfo = serde_json::from_str(r#"{"id":9,"name":"a","cwd":"/","annotations":{"k":1}}"#).unwrap();
        let chosen = AttributeSet::named(&["annotations", "t_run", "name", "success", "dependencies"]).unwrap();
        assert_eq!(
            serde_json::to_string(&job.only(chosen)).unwrap(),
            r#"{"id":9,"name":"a","annotations":{"k":1}}"#
        );
        assert!(AttributeSet::named(&["colour"]).unwrap_err().text.contains("colour"));
    }

    #[test]
    fn measured_use_is_private_and_attempts_are_not() {
        let job = job_with_everything().into_public();
        assert_eq!((job.cpu_time, job.max_rss, job.cwd), (None, None, None));
        assert_eq!((job.attempts, job.past_attempts.len()), (Some(2), 1));
    }
}
