// SPDX-License-Identifier: MPL-2.0
//! Many jobs from one command line, for `flux submit`, `flux bulksubmit` and `flux batch`.
//!
//! Every job of a sweep is checked before any is submitted, so a bad input or option submits nothing. The jobs are an
//! array, unless there is just one, with neither copies nor inputs.

mod layout;
mod options;
mod output_files;
mod resume;
mod sender;
mod stencil;

use std::ops::ControlFlow;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use ferroflux_client::{Client, ResumeStep};
use ferroflux_format::Idset;
use ferroflux_jobspec::{ByteString, JobRequest};

use self::layout::ArrayLayout;
pub use self::options::{BoundOptions, SweepOptions};
use self::output_files::FilesToEmpty;
pub use self::output_files::SharedFileDetector;
pub use self::sender::copy_variable;
use self::sender::{NextJob, SweepSender, SweepSettings};
use self::stencil::Stencil;
use super::console::{Console, ConsoleSink};
use super::describe::{Builder, DirectiveCheck, Fill, InputRow, Inputs, JobOptions, PreparedJob, path_of};

/// The jobs of one command: the copies of each row of inputs.
pub struct Sweep<'a> {
    /// The name that begins a message.
    pub program: &'static str,
    pub job: &'a JobOptions,
    pub options: &'a SweepOptions,
    /// Whether the command line gives the jobs a size.
    pub has_size: bool,
    /// Whether the jobs' fields are filled in. If not, `{cc}` stays as it is.
    pub has_fields: bool,
    /// Begins the request of one job, with its command and its size.
    pub request: &'a dyn Fn(&Fill) -> Result<JobRequest>,
    /// Without inputs, there is one row that has none.
    pub inputs: Option<&'a Inputs>,
}

/// With fewer copies than this, a [`Stencil`] saves nothing.
const COPIES_FOR_STENCIL: u64 = 16;

/// One job of a sweep.
struct SweepJob<'a> {
    /// The job, unless it is the same as the one before, or comes from a stencil.
    job: Option<PreparedJob>,
    row: Option<&'a InputRow<'a>>,
    copy: Option<u32>,
    /// The position of the copy among those of its row.
    position: u32,
    /// The options whose fields were filled in.
    filled_options: Vec<String>,
}

impl SweepJob<'_> {
    /// Records the row's inputs in the jobspec, for `{input}` in listings.
    fn note_input(&mut self) {
        if let (Some(job), Some(row)) = (&mut self.job, self.row) {
            let labels = &mut job.jobspec.attributes.system.job.other;
            labels.insert("input".into(), row.text().into());
        }
    }
}

impl Sweep<'_> {
    /// Checks the jobs, submits them, and waits for them if that was asked.
    pub fn run(&self) -> Result<ExitCode> {
        Fill::default().optional("--input", &self.job.input, |text| {
            let names_ranks = text.parse::<Idset>().is_ok_and(|ranks| !ranks.is_empty()) && !path_of(text).exists();
            ensure!(
                !names_ranks,
                "only `flux run` sends input to chosen tasks; for a file, write ./{text}"
            );
            Ok(())
        })?;
        let layout = ArrayLayout::of(self)?;
        let mut builder = Builder::new(self.job);
        let needs_each_job = self.job.dry_run || self.options.resume;
        let stencil = if self.inputs.is_none() && layout.total >= COPIES_FOR_STENCIL && !needs_each_job {
            Stencil::new(|fill| self.build(&mut builder, fill, None))
        } else {
            None
        };
        let mut shared_files = FilesToEmpty::default();
        let detector = self.check(&mut builder, stencil.is_some())?;
        // The jobs of a stencil share no file.
        if detector.has_shared_file() && stencil.is_none() {
            // Such files are emptied once by this command, and the jobs append to them.
            self.each_job(&mut builder, false, |member| match member.job {
                Some(job) => shared_files.add(&job.jobspec).map(ControlFlow::Continue),
                None => Ok(ControlFlow::Break(())),
            })?;
            builder.appends_output = true;
        }
        if self.job.dry_run {
            return self.print(&mut builder).map(|()| ExitCode::SUCCESS);
        }
        let mut sender = self.connect(&layout)?;
        if self.options.resume {
            let steps = sender.resume(&self.wanted_jobs(&mut builder, &layout)?)?;
            self.protect_output(steps, &mut builder, &mut shared_files);
        }
        if let Some(bounds) = layout.bounds {
            sender.open_array(bounds)?;
        }
        let sent = self.send(&mut sender, &mut builder, &layout, stencil.as_ref(), &shared_files);
        // The jobs that were added before an error are still submitted, and their ids printed.
        let is_complete = sent.is_ok();
        sent.and(sender.close(is_complete))?;
        sender.finish().map(ExitCode::from)
    }

    /// Builds every distinct job, and notes their output files.
    fn check(&self, builder: &mut Builder, has_stencil: bool) -> Result<SharedFileDetector> {
        let mut detector = SharedFileDetector::default();
        let mut directives = DirectiveCheck::new(self.has_size);
        self.each_job(builder, has_stencil, |member| {
            self.options.check_fields(&Fill::new(member.row, member.copy))?;
            let Some(job) = member.job else {
                detector.repeat_last();
                return Ok(ControlFlow::Break(()));
            };
            directives.check(&job.jobspec)?;
            detector.add(&job.jobspec);
            Ok(ControlFlow::Continue(()))
        })?;
        if let Some(inputs) = self.inputs {
            inputs.require_all_used()?;
        }
        Ok(detector)
    }

    /// Connects to the instance.
    fn connect(&self, layout: &ArrayLayout) -> Result<SweepSender> {
        let mut console = Console::new();
        if self.options.progress {
            console.show_progress(layout.total, self.options.jps);
        }
        let goal = self.options.goal(self.job);
        let settings = SweepSettings {
            program: self.program,
            quiet: self.job.quiet,
            verbose: self.job.verbose > 0,
            numbered: self.options.sets_copy_variable(),
        };
        let flux = if goal.is_some() {
            crate::reconnecting::connect()?
        } else {
            Client::connect()?
        };
        Ok(SweepSender::new(flux, console, settings, goal))
    }

    /// Gives every job to `sender`.
    fn send(
        &self,
        sender: &mut SweepSender,
        builder: &mut Builder,
        layout: &ArrayLayout,
        stencil: Option<&Stencil>,
        shared_files: &FilesToEmpty,
    ) -> Result<()> {
        // Old output is erased only once a job has been accepted. Until then, jobs are submitted one at a time.
        let mut has_old_output = shared_files.has_old_output();
        // The last job that was skipped, or as it was before it was put on hold. The next copy is made from it.
        let mut unheld = None;
        let mut json = String::new();
        self.each_job(builder, stencil.is_some(), |mut member| {
            member.note_input();
            let SweepJob {
                job,
                row,
                copy,
                position,
                ..
            } = member;
            let fill = Fill::new(row, copy);
            let sinks = self.options.sinks(&fill, sender.console())?;
            sender.wait_for(self.options.awaited_event(&fill)?)?;
            let placement = match sender.next_step() {
                None => layout.placement(row, copy, position),
                Some(ResumeStep::Submit(placement)) => Some(placement),
                Some(ResumeStep::Skip(earlier)) => {
                    unheld = job.or(unheld.take());
                    sender.skip(earlier, sinks);
                    return Ok(ControlFlow::Continue(()));
                }
            };
            match (job.or(unheld.take()), stencil.zip(copy)) {
                (Some(job), _) if has_old_output => {
                    unheld = Some(job.clone());
                    has_old_output = !sender.submit_held(job, placement, sinks, || shared_files.empty())?;
                }
                (Some(job), _) => sender.push(NextJob::Built(job), placement, sinks)?,
                (None, Some((stencil, copy))) => {
                    stencil.write(copy, &mut json);
                    sender.push(NextJob::Json(&json), placement, sinks)?;
                }
                (None, None) => sender.push(NextJob::Same, placement, sinks)?,
            }
            Ok(ControlFlow::Continue(()))
        })
    }

    /// Prints each job for `--dry-run`: its jobspec, or for `flux bulksubmit` the words that its inputs made.
    fn print(&self, builder: &mut Builder) -> Result<()> {
        let (mut console, mut last) = (Console::new(), None);
        self.each_job(builder, false, |member| {
            last = member.job.map(|job| (job, member.filled_options)).or(last.take());
            let (job, options) = last.as_ref().context("the first copy of a job is always built")?;
            let line = if member.row.is_some() {
                let command = job.jobspec.tasks[0].command.iter().map(ByteString::as_str);
                let words: Vec<_> = options.iter().map(String::as_str).chain(command).collect();
                ByteString::decode(&format!("bulksubmit: submit {}", words.join(" "))).into_owned()
            } else {
                let mut jobspec = job.whole();
                let environment = jobspec.attributes.system.environment.get_or_insert_default();
                let copy = member.copy.filter(|_| self.options.sets_copy_variable());
                environment.append(&mut sender::copy_variable(copy));
                jobspec.to_json()
            };
            console.write(&ConsoleSink::Stdout, &[&line[..], b"\n"].concat())?;
            Ok(ControlFlow::Continue(()))
        })?;
        console.finish()
    }

    fn rows(&self) -> impl Iterator<Item = Option<InputRow<'_>>> {
        let rows = self.inputs.into_iter().flat_map(Inputs::rows);
        rows.map(Some).chain(self.inputs.is_none().then_some(None))
    }

    /// Gives `visit` each copy of each row. A copy is built anew only if `{cc}` makes it differ and there is no stencil.
    /// If `visit` breaks, the other copies of that row are skipped.
    fn each_job(
        &self,
        builder: &mut Builder,
        has_stencil: bool,
        mut visit: impl FnMut(SweepJob) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        for row in self.rows() {
            let row = row.as_ref();
            let copies = self.options.copies(row)?;
            let numbers = copies.iter().flat_map(|copies| &copies.numbers).copied();
            let mut differs = true;
            for (position, copy) in (0..).zip(numbers.map(Some).chain(copies.is_none().then_some(None))) {
                let fill = if self.has_fields {
                    Fill::new(row, copy)
                } else {
                    Fill::default()
                };
                let job = if differs {
                    Some(self.build(builder, &fill, row)?)
                } else {
                    None
                };
                differs = fill.used_copy() && !has_stencil;
                let member = SweepJob {
                    job,
                    row,
                    copy,
                    position,
                    filled_options: fill.into_filled_options(),
                };
                if visit(member)?.is_break() {
                    break;
                }
            }
        }
        Ok(())
    }

    fn build(&self, builder: &mut Builder, fill: &Fill, row: Option<&InputRow>) -> Result<PreparedJob> {
        let job = (self.request)(fill).and_then(|request| builder.build(request, fill));
        match row {
            Some(row) => job.map_err(|error| row.locate(error)),
            None => job,
        }
    }
}
