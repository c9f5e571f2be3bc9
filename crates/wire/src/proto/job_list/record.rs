// SPDX-License-Identifier: MPL-2.0
//! The compact encoding of a [`JobInfo`], which the job index stores and `job-list.fetch` sends.
//!
//! A record is the job's fields in order. Numbers are LEB128, text has its length first, and an optional field has a
//! byte that says whether it is there. Any change to that needs a new [`JobInfo::RECORD_VERSION`].

use ferroflux_format::{JobId, Timestamp, UserId};

use super::JobInfo;
use crate::binary::{Pack, Unpacker};
use ferroflux_job::{JobResult, Priority, Severity, State, Urgency, WaitStatus};

trait Field: Sized {
    fn write(&self, record: &mut Vec<u8>);
    fn read(record: &mut Unpacker<'_>) -> Option<Self>;
}

impl Field for u64 {
    fn write(&self, record: &mut Vec<u8>) {
        record.pack_number(*self);
    }

    fn read(record: &mut Unpacker<'_>) -> Option<Self> {
        record.number().ok()
    }
}

impl Field for String {
    fn write(&self, record: &mut Vec<u8>) {
        record.pack_text(self);
    }

    fn read(record: &mut Unpacker<'_>) -> Option<Self> {
        record.text().ok().map(str::to_owned)
    }
}

impl<T: Field> Field for Option<T> {
    fn write(&self, record: &mut Vec<u8>) {
        record.push(self.is_some().into());
        if let Some(value) = self {
            value.write(record);
        }
    }

    fn read(record: &mut Unpacker<'_>) -> Option<Self> {
        if record.byte().ok()? == 0 { Some(None) } else { T::read(record).map(Some) }
    }
}

impl<T: Field> Field for Vec<T> {
    fn write(&self, record: &mut Vec<u8>) {
        (self.len() as u64).write(record);
        self.iter().for_each(|item| item.write(record));
    }

    fn read(record: &mut Unpacker<'_>) -> Option<Self> {
        (0..u64::read(record)?).map(|_| T::read(record)).collect()
    }
}

/// Implements [`Field`] for types that are a number, given the way to it and the checked way back.
macro_rules! numbers {
    ($($field:ty: |$value:ident| $to:expr, |$number:ident| $from:expr;)*) => {$(
        impl Field for $field {
            fn write(&self, record: &mut Vec<u8>) {
                let $value = *self;
                u64::from($to).write(record);
            }

            fn read(record: &mut Unpacker<'_>) -> Option<Self> {
                let $number = u64::read(record)?;
                $from
            }
        }
    )*};
}

numbers! {
    JobId: |id| id.0, |number| Some(JobId(number));
    UserId: |user| user.0, |number| number.try_into().ok().map(UserId);
    Timestamp: |time| time.as_micros(), |number| Some(Timestamp::from_micros(number));
    Urgency: |urgency| urgency.get(), |number| number.cast_signed().try_into().ok();
    Severity: |severity| severity.get(), |number| number.cast_signed().try_into().ok();
    Priority: |priority| priority.0, |number| number.try_into().ok().map(Priority);
    State: |state| u32::from(state), |number| u32::try_from(number).ok()?.try_into().ok();
    JobResult: |result| u32::from(result), |number| u32::try_from(number).ok()?.try_into().ok();
    WaitStatus: |status| status.0.cast_unsigned(), |number| Some(WaitStatus(u32::try_from(number).ok()?.cast_signed()));
    // Round numbers end in zero bytes, which cost nothing at the high end.
    f64: |real| real.to_bits().swap_bytes(), |number| Some(f64::from_bits(number.swap_bytes()));
}

macro_rules! record {
    ($($field:ident)*) => {
        impl JobInfo {
            /// The version of the record encoding.
            pub const RECORD_VERSION: u32 = 1;

            /// Appends the job's record to `records`. The encoding is internal to Ferroflux.
            pub fn write_record(&self, records: &mut Vec<u8>) {
                $(self.$field.write(records);)*
            }

            /// Takes a record off the front of `records`. `None` if it is damaged.
            pub fn read_record(records: &mut &[u8]) -> Option<Self> {
                let mut input = Unpacker::new(records);
                let job = JobInfo { $($field: Field::read(&mut input)?),* };
                *records = input.rest();
                Some(job)
            }
        }
    };
}

record! {
    id userid urgency priority state t_submit t_depend t_priority t_sched t_run t_cleanup t_inactive
    name cwd queue project bank ntasks ncores nnodes duration ranks nodelist expiration result waitstatus
    exception_type exception_severity exception_note annotations dependencies
}

#[cfg(test)]
mod tests {
    use super::super::Attributes;
    use super::*;

    fn job_with_everything() -> JobInfo {
        serde_json::from_str(
            r#"{"id":18446744073709551614,"userid":1000,"urgency":31,"priority":4294967295,"state":64,
            "t_submit":1800000000.5,"t_depend":2,"t_priority":3,"t_sched":4,"t_run":5,"t_cleanup":6,"t_inactive":7,
            "name":"é","cwd":"/","queue":"q","project":"p","bank":"","ntasks":1,"ncores":200,"nnodes":3,"duration":0.3,
            "ranks":"0-2","nodelist":"n[0-2]","expiration":0,"result":8,"waitstatus":-1,"exception_type":"timeout",
            "exception_severity":0,"exception_note":"late","annotations":{"a":[1]},"dependencies":["x","y"]}"#,
        )
        .unwrap()
    }

    #[test]
    fn a_job_survives_both_encodings() {
        for job in [job_with_everything(), JobInfo::default()] {
            let mut record = Vec::new();
            job.write_record(&mut record);
            assert_eq!(JobInfo::read_record(&mut &record[..]).as_ref(), Some(&job));
            let json = serde_json::to_string(&job.only(Attributes::default())).unwrap();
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
}
