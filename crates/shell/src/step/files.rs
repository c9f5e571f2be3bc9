// SPDX-License-Identifier: MPL-2.0
//! The files that a step's output goes to on this node.
//!
//! Output waits in a queue, and a worker writes one batch at a time, so it stays in order.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::mem;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use ferroflux_wire::proto::shell::{Labeller, Output, Sink, StepEvent, Stream};
use rustc_hash::FxHashMap;

use crate::failure::{FaultOf, StepFailure};
use crate::plan::{OutputFile, StepPlan};

/// With so many bytes waiting, the tasks wait too.
const FULL_QUEUE: usize = 1 << 20;
/// A write that has taken this long is not waited for by a step that is being killed.
const STUCK: Duration = Duration::from_secs(1);

/// The open files, and the output that waits to be written to them.
pub struct OutputFiles {
    files: Arc<[(PathBuf, File)]>,
    routes: [Route; 2],
    labeller: Labeller,
    queue: Vec<(usize, Bytes)>,
    queued_bytes: usize,
    writing_since: Option<Instant>,
    has_failed: bool,
    /// Whether other nodes send their output here.
    pub is_shared: bool,
    /// The events that name these files in the job's output.
    pub redirects: Vec<StepEvent>,
}

/// Which file a stream of each task goes to.
#[derive(Default)]
struct Route {
    common: Option<usize>,
    by_task: FxHashMap<u32, usize>,
    is_labelled: bool,
}

/// Some writes, for a worker.
pub struct WriteBatch {
    files: Arc<[(PathBuf, File)]>,
    writes: Vec<(usize, Bytes)>,
}

impl OutputFiles {
    /// Opens the files that this node writes, if there are any.
    pub fn open(plan: &StepPlan) -> Result<Option<OutputFiles>, StepFailure> {
        let mut opener = Opener {
            plan,
            files: Vec::new(),
            by_path: FxHashMap::default(),
        };
        let mut routes = <[Route; 2]>::default();
        let mut redirects = Vec::new();
        let mut is_shared = false;
        for (stream, route) in Stream::BOTH.into_iter().zip(&mut routes) {
            let Some((_, is_labelled)) = plan.file_of(stream) else {
                continue;
            };
            let files = plan.output_files(stream);
            route.is_labelled = is_labelled;
            is_shared |= !files.is_empty() && plan.sink_of(stream) == Sink::SharedFile;
            let has_one_file = files.len() == 1;
            for OutputFile { path, tasks } in files {
                let file = opener.open(plan.resolve(&path), plan.truncates(stream))?;
                if has_one_file {
                    route.common = Some(file);
                } else {
                    route.by_task.extend(tasks.iter().map(|rank| (rank, file)));
                }
                redirects.push(StepEvent::Redirect {
                    stream,
                    tasks,
                    path: String::from_utf8_lossy(&path).into_owned(),
                });
            }
        }
        Ok((!opener.files.is_empty()).then(|| OutputFiles {
            files: opener.files.into(),
            routes,
            labeller: Labeller::default(),
            queue: Vec::new(),
            queued_bytes: 0,
            writing_since: None,
            has_failed: false,
            is_shared,
            redirects,
        }))
    }

    /// Queues output for its file, or returns it if that is not on this node.
    pub fn accept(&mut self, output: Output) -> Option<Output> {
        let route = &self.routes[output.stream as usize];
        let Some(file) = route.common.or_else(|| route.by_task.get(&output.task).copied()) else {
            return Some(output);
        };
        let data = if route.is_labelled {
            self.labeller.label(&output)
        } else {
            output.data
        };
        self.enqueue(file, data);
        None
    }

    /// Adds a line to the first file that standard error goes to.
    pub fn remark(&mut self, line: &str) {
        let route = &self.routes[Stream::Stderr as usize];
        if let Some(file) = route.common.or_else(|| route.by_task.values().copied().min()) {
            self.enqueue(
                file,
                format!("flux-shell: {}\n", ferroflux_format::text::escape(line)).into(),
            );
        }
    }

    fn enqueue(&mut self, file: usize, data: Bytes) {
        if !self.has_failed {
            self.queued_bytes += data.len() + size_of::<(usize, Bytes)>();
            self.queue.push((file, data));
        }
    }

    pub fn is_full(&self) -> bool {
        self.queued_bytes >= FULL_QUEUE
    }

    pub fn is_writing(&self) -> bool {
        self.writing_since.is_some()
    }

    pub fn is_stuck(&self) -> bool {
        self.writing_since.is_some_and(|since| since.elapsed() >= STUCK)
    }

    /// The next batch, if there is one and the last is [done](Self::written).
    pub fn next_batch(&mut self) -> Option<WriteBatch> {
        if self.queue.is_empty() || self.is_writing() {
            return None;
        }
        self.writing_since = Some(Instant::now());
        self.queued_bytes = 0;
        Some(WriteBatch {
            files: self.files.clone(),
            writes: mem::take(&mut self.queue),
        })
    }

    /// Notes that a batch is done. After a failure nothing more is written.
    pub fn written(&mut self, succeeded: bool) {
        self.writing_since = None;
        if !succeeded {
            self.give_up();
        }
    }

    /// Drops the queued output, and any that comes later.
    pub fn give_up(&mut self) {
        self.has_failed = true;
        self.writing_since = None;
        self.queued_bytes = 0;
        self.queue.clear();
    }

    /// The remaining writes. The files are closed when they are done.
    pub fn last_batch(self) -> WriteBatch {
        WriteBatch {
            files: self.files,
            writes: self.queue,
        }
    }
}

impl WriteBatch {
    pub fn write(self) -> Result<(), StepFailure> {
        for run in self.writes.chunk_by(|one, next| one.0 == next.0) {
            let (path, file) = &self.files[run[0].0];
            let mut file: &File = file;
            let written = match run {
                [(_, only)] => file.write_all(only),
                _ => file.write_all(&run.iter().map(|(_, data)| &data[..]).collect::<Vec<_>>().concat()),
            };
            written.map_err(|error| StepFailure::on_path(FaultOf::Job, "write to", path, &error))?;
        }
        Ok(())
    }
}

struct Opener<'a> {
    plan: &'a StepPlan<'a>,
    files: Vec<(PathBuf, File)>,
    by_path: FxHashMap<PathBuf, usize>,
}

impl Opener<'_> {
    /// Opens a file once, however many streams go to it, and returns its index.
    fn open(&mut self, path: PathBuf, truncates: bool) -> Result<usize, StepFailure> {
        if let Some(&index) = self.by_path.get(&path) {
            return Ok(index);
        }
        let mut opened = self.create(&path, truncates);
        if let Some(directory) = path.parent()
            && opened
                .as_ref()
                .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        {
            self.make_directories(directory).map_err(|error| {
                StepFailure::on_path(FaultOf::Either, "make the output directory", directory, &error)
            })?;
            opened = self.create(&path, truncates);
        }
        let file =
            opened.map_err(|error| StepFailure::on_path(FaultOf::Either, "open the output file", &path, &error))?;
        self.by_path.insert(path.clone(), self.files.len());
        self.files.push((path, file));
        Ok(self.files.len() - 1)
    }

    /// Makes a directory and its missing parents. Other jobs may be making the same ones.
    fn make_directories(&self, directory: &Path) -> io::Result<()> {
        let is_missing = |path: &&Path| !path.as_os_str().is_empty() && !path.exists();
        let missing: Vec<_> = directory.ancestors().take_while(is_missing).collect();
        for path in missing.into_iter().rev() {
            match fs::create_dir(path) {
                Ok(()) => {
                    // As for a file, the job's mask replaces the host's. An inherited set-group-id bit is kept.
                    if let (Some(mask), Ok(made)) = (self.plan.options.umask, path.metadata()) {
                        let mode = (made.mode() & 0o7000) | (0o777 & !mask);
                        let _ = fs::set_permissions(path, Permissions::from_mode(mode));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Every write appends, so jobs that name one file don't write over each other.
    fn create(&self, path: &Path, truncates: bool) -> io::Result<File> {
        let options = &self.plan.options;
        match OpenOptions::new().append(true).create_new(true).open(path) {
            Ok(file) => {
                // The host's own mask has been applied. Some file systems have no permissions to change.
                if let Some(mask) = options.umask {
                    let _ = file.set_permissions(Permissions::from_mode(0o666 & !mask));
                }
                Ok(file)
            }
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let file = OpenOptions::new().append(true).create(true).open(path)?;
                if truncates && file.metadata()?.size() > 0 {
                    file.set_len(0)?;
                }
                Ok(file)
            }
            Err(error) => Err(error),
        }
    }
}
