// SPDX-License-Identifier: MPL-2.0
//! A job as `flux jobs --json` prints it. What does not apply to the job is left out.

use ferroflux_format::Timestamp;
use ferroflux_job::JobResult;
use ferroflux_wire::Json;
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
        entries! {
            "id": Some(job.id),
            "jobid": Some(job.id.to_string()),
            "name": &job.name,
            "userid": Some(job.userid),
            "username": Some(self.username()),
            "state": Some(job.state.name()),
            "status": Some(self.status()),
            "urgency": Some(job.urgency),
            "priority": job.priority,
            "queue": &job.queue,
            "project": &job.project,
            "bank": &job.bank,
            "cwd": &job.cwd,
            "ntasks": job.ntasks,
            "ncores": job.ncores,
            "nnodes": job.nnodes,
            "ranks": &job.ranks,
            "nodelist": &job.nodelist,
            "duration": job.duration,
            "t_submit": Some(job.t_submit),
            "t_depend": job.t_depend,
            "t_priority": job.t_priority,
            "t_sched": job.t_sched,
            "t_run": job.t_run,
            "t_cleanup": job.t_cleanup,
            "t_inactive": job.t_inactive,
            "expiration": job.expiration.filter(|&time| time != Timestamp::ZERO),
            "t_remaining": self.remaining(),
            "runtime": self.runtime(),
            "success": job.success(),
            "result": job.result.map(JobResult::name),
            "waitstatus": job.waitstatus,
            "returncode": self.returncode(),
            "exception": Some(exception),
            "dependencies": Some(&job.dependencies),
            "annotations": Some(annotations),
            "uri": self.uri().map(|uri| uri.nearest().to_string()),
            "jobs": self.instance.as_ref().and_then(|instance| instance.jobs.as_ref()),
        }
        map.end()
    }
}
