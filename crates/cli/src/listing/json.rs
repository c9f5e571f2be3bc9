// SPDX-License-Identifier: MPL-2.0
//! A job as `flux jobs --json` prints it. A field that does not apply to the job is left out.

use ferroflux_format::Timestamp;
use ferroflux_wire::Json;
use ferroflux_wire::proto::job_list::{FieldValue, JobInfo};
use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::json;

use super::row::JobRow;

impl Serialize for JobRow {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (job, mut map) = (&self.job, serializer.serialize_map(None)?);
        macro_rules! entries {
            ($($key:literal: $value:expr,)*) => {$(
                if let Some(value) = $value {
                    map.serialize_entry($key, &value)?;
                }
            )*};
        }
        let exception = match &job.exception_type {
            Some(kind) => {
                json!({"occurred": true, "type": kind, "severity": job.exception_severity, "note": job.exception_note})
            }
            None => json!({"occurred": false}),
        };
        let mut annotations = job.parse_annotations();
        if let Some(Json::Object(memos)) = annotations.get_mut("user")
            && memos.len() == 1
            && self.uri().is_some()
        {
            annotations.remove("user");
        }
        map.serialize_entry("id", &job.id)?;
        for ((name, heading), value) in JobInfo::FIELDS.iter().zip(job.values()) {
            // An expiration of zero is none.
            let applies = !matches!(
                value,
                FieldValue::Missing | FieldValue::Time(None | Some(Timestamp::ZERO))
            );
            if heading.is_some() && applies {
                map.serialize_entry(name, &value)?;
            }
        }
        entries! {
            "jobid": Some(job.id.to_string()),
            "username": Some(self.username()),
            "status": Some(job.status()),
            "t_remaining": job.time_remaining(self.now),
            "runtime": job.runtime(self.now),
            "success": job.success(),
            "returncode": job.returncode(),
            "exception": Some(exception),
            "annotations": Some(annotations),
            "uri": self.uri().map(|uri| uri.nearest().to_string()),
            "jobs": self.instance.as_ref().and_then(|instance| instance.jobs.as_ref()),
        }
        map.end()
    }
}
