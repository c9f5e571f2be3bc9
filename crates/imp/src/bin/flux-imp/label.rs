// SPDX-License-Identifier: MPL-2.0
//! The names of a job's cgroup and of its shell's directory, from which both can be removed by any later IMP.

use std::fmt;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use ferroflux_format::{JobId, UserId};
use ferroflux_imp::cgroup::Cgroup;
use ferroflux_imp::directory;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::system;

/// The group `nogroup`, which is given no rights.
const NO_GROUP: u32 = 65534;

/// The parts of the name of a job's cgroup. Only the IMP makes cgroups that belong to root and are named so.
pub struct CgroupName {
    pub owner: UserId,
    pub user: UserId,
    pub job: JobId,
    /// Tells apart the brokers that share a node, and keeps others from taking the directory's name first.
    random: u64,
}

impl CgroupName {
    pub fn new(owner: UserId, user: UserId, job: JobId) -> io::Result<CgroupName> {
        let mut random = [0; 8];
        getrandom(&mut random[..], GetRandomFlags::empty())?;
        Ok(CgroupName {
            owner,
            user,
            job,
            random: u64::from_ne_bytes(random),
        })
    }

    pub fn parse(name: &str) -> Option<CgroupName> {
        let ["flux-imp", owner, user, job, random] = name.split('.').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (job, random) = (JobId(job.parse().ok()?), u64::from_str_radix(random, 16).ok()?);
        Some(CgroupName {
            owner: owner.parse().ok()?,
            user: user.parse().ok()?,
            job,
            random,
        })
    }

    pub fn directory(&self) -> PathBuf {
        format!("/tmp/flux-guest-{:016x}", self.random).into()
    }

    /// It is done with the user's rights, since they decide what is in it. Once it has gone, anyone may take its name.
    pub fn remove_directory(&self) {
        let path = self.directory();
        if let Ok(status) = fs::symlink_metadata(&path)
            && status.is_dir()
            && status.uid() == self.user.0
        {
            // The owner's rights are enough, so this works while the user database is away.
            let _ = system::acting_as(self.user, NO_GROUP, || directory::remove(&path));
        }
    }
}

impl fmt::Display for CgroupName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "flux-imp.{}.{}.{}.{:016x}",
            self.owner, self.user, self.job.0, self.random
        )
    }
}

/// Ends a job and the jobs of its own guests, whose IMPs die with it, and removes their cgroups and directories.
pub fn revoke(cgroup: &Cgroup) {
    for label in cgroup
        .destroy_and_list()
        .iter()
        .filter_map(|name| CgroupName::parse(name))
    {
        label.remove_directory();
    }
}
