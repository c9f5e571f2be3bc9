// SPDX-License-Identifier: MPL-2.0
//! A job's temporary directory on this node, `FLUX_JOB_TMPDIR`, and the files that its jobspec brings (RFC 37).

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use ferroflux_format::jobid::Encoding;
use ferroflux_imp::cgroup::Cgroup;
use ferroflux_job::AttemptId;
use ferroflux_jobspec::Files;
use ferroflux_jobspec::files::{self, Content};
use ferroflux_sys::mounts;
use ferroflux_wire::proto::shell::HostSettings;
use rustix::fs::{Mode, OFlags};

use crate::address::JobAddress;
use crate::containment::JobCgroup;
use crate::failure::{FaultOf, StepFailure};

/// If files of up to this size do not fit in the run directory, it is full, and the job is not too large.
const SMALL_ARCHIVE: usize = 1 << 20;
/// The space that a file takes besides its content.
const FILE_OVERHEAD: usize = 4 << 10;

/// An attempt's directory, its address, and its cgroup if it has one. Its steps share them, and the last one removes them.
#[derive(Debug)]
pub struct JobDirectory {
    path: PathBuf,
    cgroup: OnceLock<Option<JobCgroup>>,
    /// The microseconds of processor time that the steps which have finished have reported.
    pub reported_cpu_time: AtomicU64,
    pub address: JobAddress,
}

impl JobDirectory {
    pub fn of(attempt: AttemptId, host: &HostSettings) -> JobDirectory {
        let mut name = format!("jobtmp-{}-{}", host.rank, attempt.job.encode(Encoding::F58Plain));
        if !attempt.number.is_first() {
            name += &format!(".{}", attempt.number);
        }
        JobDirectory {
            path: host.rundir.join(name),
            cgroup: OnceLock::new(),
            reported_cpu_time: AtomicU64::new(0),
            address: JobAddress::default(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The cgroup, which the first step to ask makes with `create`.
    pub fn cgroup_or_create(&self, create: impl FnOnce() -> Option<JobCgroup>) -> Option<&JobCgroup> {
        self.cgroup.get_or_init(create).as_ref()
    }

    /// The cgroup, if one has been made.
    pub fn cgroup(&self) -> Option<&Cgroup> {
        Some(&self.cgroup.get()?.as_ref()?.cgroup)
    }

    /// Makes the directory, unless another step has, and puts `archive` in it.
    pub fn create(&self, archive: &Files) -> Result<(), StepFailure> {
        if let Err(error) = DirBuilder::new().mode(0o700).create(&self.path)
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(StepFailure::on_path(
                FaultOf::Node,
                "create the directory",
                &self.path,
                &error,
            ));
        }
        let failure = |name: &str, error: io::Error| {
            StepFailure::on_path(
                whose_fault(&error, archive),
                "create the job's file",
                Path::new(name),
                &error,
            )
        };
        for name in archive.keys() {
            self.extract(archive, name).map_err(|error| failure(name, error))?;
        }
        // Permissions are set last and from the inside out, since a directory may be one that can't be written.
        for (name, file) in archive.iter().rev() {
            self.set_metadata(name, file).map_err(|error| failure(name, error))?;
        }
        Ok(())
    }

    /// The name of a program or library in `archive`, if the directory is mounted so that none can be used there.
    pub fn unusable_binary<'a>(&self, archive: &'a Files) -> Option<&'a str> {
        if archive.is_empty() || !mounts::is_noexec(&self.path) {
            return None;
        }
        for (name, file) in archive {
            if let Ok(Content::Regular(bytes)) = file.content()
                && bytes.starts_with(b"\x7fELF")
            {
                return Some(name);
            }
        }
        None
    }

    fn extract(&self, archive: &Files, name: &str) -> io::Result<()> {
        files::check(archive, name).map_err(io::Error::other)?;
        let path = self.path.join(name);
        if let Some(parent) = path.parent().filter(|parent| *parent != self.path) {
            fs::create_dir_all(parent)?;
        }
        match archive[name].content().map_err(io::Error::other)? {
            Content::Directory => fs::create_dir_all(path),
            Content::Symlink(target) => symlink(target, path),
            Content::Zeros(size) => File::create_new(path)?.set_len(size),
            Content::Regular(bytes) => File::create_new(path)?.write_all(&bytes),
        }
    }

    fn set_metadata(&self, name: &str, file: &files::File) -> io::Result<()> {
        let path = self.path.join(name);
        if path.is_symlink() {
            return Ok(());
        }
        let since_epoch = file
            .mtime
            .and_then(|seconds| seconds.try_into().ok())
            .map(Duration::from_secs);
        if let Some(time) = since_epoch.and_then(|since| SystemTime::UNIX_EPOCH.checked_add(since)) {
            File::open(&path)?.set_modified(time)?;
        }
        fs::set_permissions(path, Permissions::from_mode(file.permissions()))
    }

    /// Removes the directory if it is empty, and returns whether it is gone. Freeing it waits until `removed` is
    /// cleared.
    pub fn remove_if_empty(&self, removed: &mut Vec<OwnedFd>) -> bool {
        if self.cgroup().is_some() {
            return false;
        }
        removed.extend(rustix::fs::open(
            &self.path,
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        ));
        fs::remove_dir(&self.path).map_or_else(|error| error.kind() == io::ErrorKind::NotFound, |()| true)
    }

    /// Kills the processes that are left in the cgroup, and removes it and the directory, as far as that is possible.
    pub fn remove(&self) {
        if let Some(cgroup) = self.cgroup() {
            cgroup.destroy();
        }
        let _ = ferroflux_imp::directory::remove(&self.path);
    }
}

/// Whose fault it is that a file of `archive` could not be made.
fn whose_fault(error: &io::Error, archive: &Files) -> FaultOf {
    if !matches!(
        error.raw_os_error(),
        Some(libc::ENOSPC | libc::EDQUOT | libc::EROFS | libc::EIO)
    ) {
        return FaultOf::Job;
    }
    let size = |file: &files::File| match file.content() {
        Ok(Content::Regular(bytes)) => bytes.len() + FILE_OVERHEAD,
        Ok(Content::Zeros(size)) => size.min(SMALL_ARCHIVE as u64) as usize + FILE_OVERHEAD,
        _ => FILE_OVERHEAD,
    };
    if archive.values().map(size).sum::<usize>() <= SMALL_ARCHIVE {
        FaultOf::Node
    } else {
        FaultOf::Either
    }
}
