// SPDX-License-Identifier: MPL-2.0
//! A job's temporary directory on this node, `FLUX_JOB_TMPDIR`, and the files that its jobspec brings (RFC 37).

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use ferroflux_format::jobid::Encoding;
use ferroflux_job::AttemptId;
use ferroflux_jobspec::Files;
use ferroflux_jobspec::files::{self, Content};
use ferroflux_wire::proto::shell::HostSettings;
use rustix::fs::{Mode, OFlags};

use crate::containment::Contained;
use crate::launch::Failure;

/// The place of the directory, and the job's cgroup if it has one. The steps of a job share them, and the last one
/// removes them.
#[derive(Debug)]
pub struct JobDirectory(PathBuf, OnceLock<Option<Contained>>);

impl JobDirectory {
    pub fn of(attempt: AttemptId, host: &HostSettings) -> JobDirectory {
        let mut name = format!("jobtmp-{}-{}", host.rank, attempt.job.encode(Encoding::F58Plain));
        if !attempt.number.is_first() {
            name += &format!(".{}", attempt.number);
        }
        JobDirectory(host.rundir.join(name), OnceLock::new())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The job's cgroup, which the first step to ask makes with `create`.
    pub fn cgroup(&self, create: impl FnOnce() -> Option<Contained>) -> Option<&Contained> {
        self.1.get_or_init(create).as_ref()
    }

    /// Makes the directory, unless another step has, and puts `archive` in it.
    pub fn create(&self, archive: &Files) -> Result<(), Failure> {
        match DirBuilder::new().mode(0o700).create(&self.0) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(Failure::on_path("create the directory", &self.0, &error));
            }
            _ => {}
        }
        let failure = |name: &str, error: io::Error| Failure::on_path("create the job's file", Path::new(name), &error);
        archive.keys().try_for_each(|name| self.extract(archive, name).map_err(|error| failure(name, error)))?;
        // Last and from the inside out, since a directory may be one that can't be written.
        archive.iter().rev().try_for_each(|(name, file)| self.finish(name, file).map_err(|error| failure(name, error)))
    }

    fn extract(&self, archive: &Files, name: &str) -> io::Result<()> {
        files::check(archive, name).map_err(io::Error::other)?;
        let path = self.0.join(name);
        if let Some(parent) = path.parent().filter(|parent| *parent != self.0) {
            fs::create_dir_all(parent)?;
        }
        match archive[name].content().map_err(io::Error::other)? {
            Content::Directory => fs::create_dir_all(path),
            Content::Symlink(target) => symlink(target, path),
            Content::Zeros(size) => File::create_new(path)?.set_len(size),
            Content::Regular(bytes) => File::create_new(path)?.write_all(&bytes),
        }
    }

    fn finish(&self, name: &str, file: &files::File) -> io::Result<()> {
        let path = self.0.join(name);
        if path.is_symlink() {
            return Ok(());
        }
        let since_epoch = file.mtime.and_then(|seconds| seconds.try_into().ok()).map(Duration::from_secs);
        if let Some(time) = since_epoch.and_then(|since| SystemTime::UNIX_EPOCH.checked_add(since)) {
            File::open(&path)?.set_modified(time)?;
        }
        fs::set_permissions(path, Permissions::from_mode(file.permissions()))
    }

    /// Removes the directory if it is empty, and tells whether it is gone. Freeing it waits until `removed` is cleared.
    pub fn remove_if_empty(&self, removed: &mut Vec<OwnedFd>) -> bool {
        if matches!(self.1.get(), Some(Some(_))) {
            return false;
        }
        removed.extend(rustix::fs::open(&self.0, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()));
        fs::remove_dir(&self.0).map_or_else(|error| error.kind() == io::ErrorKind::NotFound, |()| true)
    }

    /// Removes the directory and all in it, as far as that is possible.
    pub fn remove(&self) {
        self.1.get().into_iter().flatten().for_each(Contained::destroy);
        let _ = ferroflux_imp::directory::remove(&self.0);
    }
}
