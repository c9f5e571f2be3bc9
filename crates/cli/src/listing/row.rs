// SPDX-License-Identifier: MPL-2.0
//! A job as a line of a listing, and the wording of its INFO column.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use ferroflux_client::Uri;
use ferroflux_format::{Timestamp, UserId};
use ferroflux_job::{JobResult, Priority, State, WaitStatus};
use ferroflux_sys::user;
use ferroflux_wire::Json;
use ferroflux_wire::proto::job_list::JobInfo;

use super::nested::Instance;
use crate::output::short_duration;

/// One moment for the whole listing, so that its times agree with each other and with its order.
static NOW: LazyLock<Timestamp> = LazyLock::new(Timestamp::now);

pub struct JobRow {
    pub job: JobInfo,
    /// The moment that it is shown for.
    pub now: Timestamp,
    /// The details of the instance that the job runs, if they were fetched.
    pub instance: Option<Box<Instance>>,
    annotations: OnceCell<Json>,
}

impl From<JobInfo> for JobRow {
    fn from(job: JobInfo) -> Self {
        JobRow {
            job,
            now: *NOW,
            instance: None,
            annotations: OnceCell::new(),
        }
    }
}

impl JobRow {
    /// The annotation at a dotted path; all of them for an empty one.
    pub fn annotation(&self, path: &str) -> Option<&Json> {
        self.job.annotations.as_ref()?;
        let all = self
            .annotations
            .get_or_init(|| Json::Object(self.job.parse_annotations()));
        path.split_terminator('.').try_fold(all, |value, key| value.get(key))
    }

    /// The address of the instance that the job runs or ran.
    pub fn uri(&self) -> Option<Uri> {
        self.annotation("user.uri")?.as_str()?.parse().ok()
    }

    pub fn username(&self) -> &'static str {
        username(self.job.userid)
    }

    /// Its time limit while it waits, and then its run time.
    pub fn contextual_time(&self) -> f64 {
        if self.job.state.is_pending() {
            self.job.duration
        } else {
            self.job.runtime(self.now)
        }
        .unwrap_or(0.0)
    }

    /// Why it waits; or where it runs, and why it failed.
    pub fn contextual_info(&self) -> String {
        if self.job.state.is_pending() {
            let parts: Vec<_> = self
                .estimated_start()
                .into_iter()
                .chain(self.job.wait_reason())
                .collect();
            return parts.join(" ");
        }
        match (&self.job.nodelist, self.failure()) {
            (Some(hosts), Some(failure)) => format!("{hosts} ({failure})"),
            (hosts, failure) => hosts.clone().or(failure).unwrap_or_default(),
        }
    }

    /// The scheduler's estimate, for a job that it may start.
    fn estimated_start(&self) -> Option<String> {
        if self.job.state != State::Sched || self.job.priority == Some(Priority::HELD) {
            return None;
        }
        let time = self
            .annotation("sched.t_estimate")?
            .as_f64()
            .filter(|&time| time > 0.0)?;
        Some(match Timestamp::from_secs_f64(time).since(self.now).as_secs_f64() {
            ..1.0 => "eta:now".to_owned(),
            wait => format!("eta:{}", short_duration(wait)),
        })
    }

    /// The cause of a bad end, unless the status column says it all.
    fn failure(&self) -> Option<String> {
        match (self.job.result?, self.job.fatal_exception()) {
            (JobResult::Completed | JobResult::Timeout, _) | (JobResult::Canceled, Some((_, ""))) => None,
            (_, Some((kind, ""))) => Some(kind.to_owned()),
            (_, Some((kind, note))) => Some(format!("{kind}: {note}")),
            (_, None) => self.job.waitstatus.map(describe_status),
        }
    }

    /// Why it is inactive.
    pub fn inactive_reason(&self) -> Option<String> {
        let exit_code = self.job.waitstatus.map(WaitStatus::exit_code);
        Some(match (self.job.result?, self.job.fatal_exception()) {
            (JobResult::Timeout, _) => "Timeout".into(),
            (JobResult::Canceled, None | Some((_, ""))) => "Canceled".into(),
            (JobResult::Canceled, Some((_, note))) => format!("Canceled: {note}"),
            (_, Some(("exec", _))) if exit_code == Some(126) => "command cannot be executed".into(),
            (_, Some(("exec", _))) if exit_code == Some(127) => "command not found".into(),
            (_, Some((kind, ""))) => format!("Exception: type={kind}"),
            (_, Some((kind, note))) => format!("Exception: type={kind} note={note}"),
            (_, None) => describe_status(self.job.waitstatus?),
        })
    }
}

/// The name of a user. Each is looked up once.
pub fn username(userid: UserId) -> &'static str {
    static NAMES: Mutex<BTreeMap<UserId, &str>> = Mutex::new(BTreeMap::new());
    let look_up = || {
        &*user::name_of(userid)
            .ok()
            .flatten()
            .unwrap_or_else(|| userid.to_string())
            .leak()
    };
    NAMES
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .entry(userid)
        .or_insert_with(look_up)
}

fn describe_status(status: WaitStatus) -> String {
    crate::output::ending::signal_of(status).unwrap_or_else(|| format!("Exit {}", status.exit_code()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The INFO column, the reason for the end, and the return code.
    fn explained(attributes: &str) -> (String, String, Option<i32>) {
        let row = JobRow::from(serde_json::from_str::<JobInfo>(&format!("{{{attributes}}}")).unwrap());
        (
            row.contextual_info(),
            row.inactive_reason().unwrap_or_default(),
            row.job.returncode(),
        )
    }

    #[test]
    fn each_kind_of_end_is_explained() {
        for (attributes, info, reason, code) in [
            (r#""result":1,"waitstatus":0,"nodelist":"n1""#, "n1", "Exit 0", 0),
            (
                r#""result":2,"waitstatus":768,"nodelist":"n1""#,
                "n1 (Exit 3)",
                "Exit 3",
                3,
            ),
            (
                r#""result":2,"waitstatus":9,"nodelist":"n1""#,
                "n1 (Killed)",
                "Killed",
                -9,
            ),
            (
                r#""result":2,"waitstatus":65280,"exception_type":"x","exception_severity":3"#,
                "Exit 255",
                "Exit 255",
                255,
            ),
            (
                r#""result":2,"exception_type":"alloc","exception_severity":0"#,
                "alloc",
                "Exception: type=alloc",
                1,
            ),
            (
                r#""result":4,"exception_type":"cancel","exception_severity":0"#,
                "",
                "Canceled",
                -128,
            ),
        ] {
            assert_eq!(
                explained(&format!(r#""state":64,{attributes}"#)),
                (info.into(), reason.into(), Some(code))
            );
        }
    }

    #[test]
    fn each_kind_of_wait_is_explained() {
        for (attributes, info) in [
            (r#""state":2,"dependencies":["a","b"]"#, "depends:a,b"),
            (r#""state":8,"urgency":0,"priority":0"#, "held"),
            (r#""state":8,"priority":0"#, "priority-hold"),
            (
                r#""state":8,"annotations":{"sched":{"t_estimate":5,"reason_pending":"busy"}}"#,
                "eta:now busy",
            ),
        ] {
            assert_eq!(explained(attributes), (info.into(), String::new(), None));
        }
    }
}
