// SPDX-License-Identifier: MPL-2.0
//! `flux-imp kill`: signals all the processes of a job that this caller started from the cgroup that it is in.

use ferroflux_format::{JobId, UserId};
use rustix::process::Signal;

use crate::audit::Audit;
use crate::exec::owned_home;
use crate::label::{self, CgroupName};
use crate::{Result, config};

/// `SIGKILL` also removes the job's cgroup and directory, so it cleans up after an IMP that was itself killed.
pub fn kill(config: &config::ExecConfig, owner: UserId, signal: i32, job: JobId, audit: &mut Audit) -> Result<u8> {
    audit.note("job", job.0);
    audit.note("signal", signal);
    let is_the_job = |name: &str| CgroupName::parse(name).is_some_and(|label| label.owner == owner && label.job == job);
    let cgroups = owned_home(config, owner)?.children(is_the_job);
    let signal = Signal::from_named_raw(signal).ok_or(format!("{signal} is not a signal"))?;
    if cgroups.is_empty() {
        return Err(format!("user {owner} has started no job {job} here").into());
    }
    audit.grant()?;
    for cgroup in &cgroups {
        if signal == Signal::KILL {
            label::revoke(cgroup);
        } else {
            cgroup.signal(signal);
        }
    }
    Ok(0)
}
