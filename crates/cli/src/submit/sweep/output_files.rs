// SPDX-License-Identifier: MPL-2.0
//! Output files that several jobs of a sweep name.
//!
//! A job empties its files when it starts, so each such job would erase the output of those before it. Instead the
//! command empties the files once, before any job can start, and all jobs of the sweep append.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ferroflux_jobspec::{ByteString, Jobspec};

/// The beginnings of the tags that give each job a new file.
const UNIQUE_TAGS: [&str; 5] = ["{{id}}", "{{id.", "{{jobid}}", "{{jobid.", "{{tmpdir}}"];
/// Names that stand for no stored file. Those of descriptors would here be this command's own.
const DEVICES: [&str; 5] = ["/dev/null", "/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"];

/// A file that a job would empty, and that another job might name too.
#[derive(PartialEq)]
struct TruncatedFile {
    path: PathBuf,
    /// Whether the path still has tags, such as `{{task.id}}`, that are filled in only when the job runs.
    has_tags: bool,
}

fn files_of(jobspec: &Jobspec) -> Vec<TruncatedFile> {
    let (system, mut files) = (&jobspec.attributes.system, Vec::new());
    let Some(output) = system
        .shell
        .options
        .get("output")
        .filter(|output| output["mode"] != "append")
    else {
        return files;
    };
    let directory = system.cwd.as_ref().map(ByteString::to_os_string).unwrap_or_default();
    for stream in ["stdout", "stderr"] {
        let Some(template) = output[stream]["path"].as_str() else {
            continue;
        };
        if UNIQUE_TAGS.iter().any(|tag| template.contains(tag)) {
            continue;
        }
        let has_tags = template
            .replace("{{name}}", "")
            .replace("{{lbrace}}", "")
            .contains("{{");
        let parts: Vec<_> = template
            .split("{{name}}")
            .map(|part| part.replace("{{lbrace}}", "{"))
            .collect();
        let name = ByteString::from_encoded(parts.join(jobspec.name()));
        let file = TruncatedFile {
            path: Path::new(&directory).join(name.to_os_string()),
            has_tags,
        };
        if !files.contains(&file) && !DEVICES.iter().any(|device| file.path.starts_with(device)) {
            files.push(file);
        }
    }
    files
}

/// Whether each file that the job would empty has `text` in its path.
pub fn all_files_contain(jobspec: &Jobspec, text: &str) -> bool {
    files_of(jobspec)
        .iter()
        .all(|file| file.path.to_string_lossy().contains(text))
}

/// Finds out whether two jobs name one file. It keeps only hashes, since a sweep may have millions of files.
#[derive(Default)]
pub struct SharedFileDetector {
    hasher: RandomState,
    seen: HashSet<u64>,
    last_job_has_file: bool,
    has_shared_file: bool,
}

impl SharedFileDetector {
    pub fn add(&mut self, jobspec: &Jobspec) {
        let files = files_of(jobspec);
        self.last_job_has_file = !files.is_empty();
        for file in files {
            self.has_shared_file |= !self.seen.insert(self.hasher.hash_one(file.path));
        }
    }

    /// Counts a job that is the same as the one before.
    pub fn repeat_last(&mut self) {
        self.has_shared_file |= self.last_job_has_file;
    }

    pub fn has_shared_file(&self) -> bool {
        self.has_shared_file
    }
}

/// The files that the command empties in the place of its jobs.
#[derive(Default)]
pub struct FilesToEmpty(BTreeSet<PathBuf>);

impl FilesToEmpty {
    pub fn add(&mut self, jobspec: &Jobspec) -> Result<()> {
        for TruncatedFile { path, has_tags } in files_of(jobspec) {
            ensure!(
                !has_tags,
                "the jobs would write over each other's output, and {} cannot be emptied beforehand: put {{{{id}}}} \
                 in the names, or add to the files with -o output.mode=append",
                path.display()
            );
            self.0.insert(path);
        }
        Ok(())
    }

    /// Those that have something in them. A missing one is made by the first job that starts.
    fn with_old_output(&self) -> impl Iterator<Item = &PathBuf> {
        self.0
            .iter()
            .filter(|path| path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0))
    }

    pub fn has_old_output(&self) -> bool {
        self.with_old_output().next().is_some()
    }

    pub fn empty(&self) -> Result<()> {
        for path in self.with_old_output() {
            File::create(path).with_context(|| format!("cannot empty the output file {}", path.display()))?;
        }
        Ok(())
    }
}
