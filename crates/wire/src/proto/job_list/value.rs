// SPDX-License-Identifier: MPL-2.0
//! The types that a field of a job can have, and the form in which commands print each.

use ferroflux_format::{ArrayId, JobId, Timestamp, UserId};
use ferroflux_job::{JobResult, Object, PastAttempt, Priority, Severity, State, Urgency, WaitStatus};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};
use serde_json::value::RawValue;

/// The value of a field, for a command that prints any field in the same way.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum FieldValue<'a> {
    /// The field does not apply to the job.
    Missing,
    /// A time, unless it has not come.
    Time(Option<Timestamp>),
    /// A whole number.
    Integer(i128),
    /// A job id.
    Id(JobId),
    /// A real number.
    Real(f64),
    /// Text, or the name of a state or result.
    Text(&'a str),
    /// A list of texts.
    List(&'a [String]),
    /// A value with parts, which has no plain form.
    Structure,
}

impl FieldValue<'_> {
    /// Whether the job has the field. An empty list counts as none.
    pub fn is_set(self) -> bool {
        !matches!(self, Self::Missing | Self::Time(None) | Self::List([]))
    }
}

/// A type that a field can have.
pub(super) trait FieldType {
    /// The value of an `Option` of this type that is `None`.
    const MISSING: FieldValue<'static> = FieldValue::Missing;

    fn value(&self) -> FieldValue<'_>;
}

impl<T: FieldType> FieldType for Option<T> {
    fn value(&self) -> FieldValue<'_> {
        self.as_ref().map_or(T::MISSING, T::value)
    }
}

impl FieldType for Timestamp {
    const MISSING: FieldValue<'static> = FieldValue::Time(None);

    fn value(&self) -> FieldValue<'_> {
        FieldValue::Time(Some(*self))
    }
}

macro_rules! field_types {
    ($($type:ty: |$field:pat_param| $value:expr;)*) => {$(
        impl FieldType for $type {
            fn value(&self) -> FieldValue<'_> {
                let $field = self;
                $value
            }
        }
    )*};
}

field_types! {
    u64: |&number| FieldValue::Integer(number.into());
    u32: |&number| FieldValue::Integer(number.into());
    ArrayId: |array| FieldValue::Id(array.0);
    f64: |&number| FieldValue::Real(number);
    String: |text| FieldValue::Text(text);
    Vec<String>: |list| FieldValue::List(list);
    UserId: |user| FieldValue::Integer(user.0.into());
    Urgency: |urgency| FieldValue::Integer(urgency.get().into());
    Priority: |priority| FieldValue::Integer(priority.0.into());
    Severity: |severity| FieldValue::Integer(severity.get().into());
    WaitStatus: |status| FieldValue::Integer(status.0.into());
    State: |state| FieldValue::Text(state.name());
    JobResult: |result| FieldValue::Text(result.name());
    Annotations: |_| FieldValue::Structure;
    Vec<AttemptSpan>: |spans| if spans.is_empty() { FieldValue::Missing } else { FieldValue::Structure };
}

/// A job's annotations. Most listings never look inside them, so they are kept as the text of a JSON object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Annotations(String);

impl Annotations {
    /// The text of `object`, unless it is empty.
    pub fn of(object: &Object) -> Option<Self> {
        if object.is_empty() {
            None
        } else {
            serde_json::to_string(object).ok().map(Self)
        }
    }

    /// The annotations as an object.
    pub fn parse(&self) -> Object {
        serde_json::from_str(&self.0).unwrap_or_default()
    }
}

impl Serialize for Annotations {
    /// JSON has the object itself, and a binary record has its text.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serde_json::from_str::<&RawValue>(&self.0)
                .map_err(ser::Error::custom)?
                .serialize(serializer)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Annotations {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            Box::<RawValue>::deserialize(deserializer).map(|json| Self(json.get().to_owned()))
        } else {
            String::deserialize(deserializer).map(Self)
        }
    }
}

/// When and where one attempt ran. The fields mean the same as those of a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptSpan {
    /// When it was given resources.
    pub t_run: Timestamp,
    /// When it ended, unless it still runs.
    pub t_cleanup: Option<Timestamp>,
    /// Its ranks, as an RFC 22 idset.
    pub ranks: String,
    /// Its hosts, as an RFC 29 hostlist.
    pub nodelist: String,
    /// How many nodes it had.
    pub nnodes: u64,
    /// How many cores it had.
    pub ncores: u64,
}

impl From<&PastAttempt> for AttemptSpan {
    fn from(past: &PastAttempt) -> Self {
        AttemptSpan {
            t_run: past.t_run,
            t_cleanup: Some(past.t_end),
            ranks: past.requeue.ranks.to_string(),
            nodelist: past.requeue.nodelist.to_string(),
            nnodes: past.requeue.ranks.len() as u64,
            ncores: past.requeue.ncores,
        }
    }
}
