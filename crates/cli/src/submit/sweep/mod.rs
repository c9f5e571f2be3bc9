// SPDX-License-Identifier: MPL-2.0
//! `flux submit`, and the code that `flux bulksubmit` shares with it: many jobs from one command line.
//!
//! Every job of a sweep is built once before any is submitted, so a bad input or option submits nothing.

mod output_files;
mod sender;

use std::ops::ControlFlow;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use ferroflux_client::Client;
use ferroflux_format::Idset;
use ferroflux_jobspec::ByteString;

use self::output_files::{FilesToEmpty, SharedFileDetector};
use self::sender::{SweepSender, SweepSettings};
use super::console::{Console, ConsoleSink, Sinks};
use super::describe::{
    Builder, DirectiveCheck, Fill, InputRow, JobOptions, PreparedJob, TaskOptions, Template, path_of, slurm,
};
use super::watcher::Goal;
use crate::command::Run;

/// More jobs than this from one command are taken for a mistake.
pub const MAX_JOBS: u64 = 10_000_000;

/// Submit a job, or many copies of one, and print its id
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  flux submit -n4 -t 10m --output=run-{{id}}.out ./simulate
  flux submit --cc=1-100 --watch ./simulate --seed={cc}")]
pub struct SubmitCommand {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<Template>,
    #[command(flatten)]
    sweep: Sweep,
}

impl Run for SubmitCommand {
    const USAGE_EXIT_CODE: u8 = 2;

    fn advice(option: &str) -> Option<&'static str> {
        slurm::advice_for_tasks(option)
    }

    fn run(self) -> Result<ExitCode> {
        self.sweep.run("flux-submit", &self.command, std::iter::once(None))
    }
}

/// The options of `flux submit`.
#[derive(clap::Args)]
pub struct Sweep {
    #[command(flatten)]
    size: TaskOptions,
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    many: ManyOptions,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Copies and waiting")]
struct ManyOptions {
    /// Submit a copy for each of these numbers, which it gets as {cc} and in FLUX_JOB_CC
    #[arg(long, value_name = "IDSET")]
    cc: Option<Template>,
    /// The same, without FLUX_JOB_CC
    #[arg(long, value_name = "IDSET", conflicts_with = "cc")]
    bcc: Option<Template>,
    /// Wait until the jobs are over, and exit with the largest of their exit codes
    #[arg(long)]
    wait: bool,
    /// Wait until each job has this event, such as start or exec.shell.init
    #[arg(long, value_name = "NAME")]
    wait_event: Option<Template>,
    /// Wait, and show the jobs' output
    #[arg(long)]
    watch: bool,
    /// Show a bar of the jobs that have been submitted, or waited for
    #[arg(long)]
    progress: bool,
    /// Add jobs per second to the bar
    #[arg(long, requires = "progress")]
    jps: bool,
    /// Write ids, messages and watched output to this file
    #[arg(long, value_name = "FILE")]
    log: Option<Template>,
    /// Write messages and watched standard error to this file
    #[arg(long, value_name = "FILE")]
    log_stderr: Option<Template>,
}

/// One job of a sweep.
struct SweepJob<'a> {
    /// The job, unless it is the same as the one before.
    job: Option<PreparedJob>,
    row: Option<&'a InputRow<'a>>,
    copy: Option<u32>,
    /// The options whose fields were filled in.
    filled_options: Vec<String>,
}

impl Sweep {
    /// Submits the copies of each row. `flux submit` has one row, with no inputs.
    pub fn run<'a>(
        &self,
        program: &'static str,
        command: &[Template],
        rows: impl Iterator<Item = Option<InputRow<'a>>> + Clone,
    ) -> Result<ExitCode> {
        Fill::default().optional("--input", &self.job.input, |text| {
            let names_ranks = text.parse::<Idset>().is_ok_and(|ranks| !ranks.is_empty()) && !path_of(text).exists();
            ensure!(
                !names_ranks,
                "only `flux run` sends input to chosen tasks; for a file, write ./{text}"
            );
            Ok(())
        })?;
        let (mut builder, mut console) = (Builder::new(&self.job), Console::new());
        let mut detector = SharedFileDetector::default();
        let total = self.check(&mut builder, command, rows.clone(), &mut detector)?;
        let mut shared_files = FilesToEmpty::default();
        if detector.has_shared_file() {
            // Such files are emptied once by this command, and the jobs append to them.
            for row in rows.clone() {
                self.each_copy(&mut builder, command, row.as_ref(), |member| match member.job {
                    Some(job) => shared_files.add(&job.jobspec).map(ControlFlow::Continue),
                    None => Ok(ControlFlow::Break(())),
                })?;
            }
            builder.appends_output = true;
        }
        if self.job.dry_run {
            let mut last = None;
            for row in rows {
                self.each_copy(&mut builder, command, row.as_ref(), |member| {
                    self.describe(member, &mut last, &mut console)
                })?;
            }
            return console.finish().map(|()| ExitCode::SUCCESS);
        }
        if self.many.progress {
            console.show_progress(total, self.many.jps);
        }
        let settings = SweepSettings {
            program,
            quiet: self.job.quiet,
            numbered: self.many.cc.is_some(),
        };
        let goal = self.goal();
        let flux = if goal.is_some() {
            crate::reconnecting::connect()?
        } else {
            Client::connect()?
        };
        // Old output is erased only once a job has been accepted. Until then, jobs are submitted one at a time.
        let mut has_old_output = shared_files.has_old_output();
        // The last of those, as it was before it was put on hold. The next copy is made from it.
        let mut unheld = None;
        let mut sender = SweepSender::new(flux, console, settings, goal);
        let sent = rows.into_iter().try_for_each(|row| {
            self.each_copy(
                &mut builder,
                command,
                row.as_ref(),
                |SweepJob { job, row, copy, .. }| {
                    let fill = Fill::new(row, copy);
                    let sinks = self.sinks(&fill, sender.console())?;
                    sender.wait_for(fill.parse("--wait-event", &self.many.wait_event)?)?;
                    match job.or(unheld.take()) {
                        Some(job) if has_old_output => {
                            unheld = Some(job.clone());
                            has_old_output = !sender.submit_held(job, copy, sinks, || shared_files.empty())?;
                        }
                        job => sender.push(job, copy, sinks)?,
                    }
                    Ok(ControlFlow::Continue(()))
                },
            )
        });
        // The jobs that were added before an error are still submitted, and their ids printed.
        sent.and(sender.flush())?;
        sender.finish().map(ExitCode::from)
    }

    fn goal(&self) -> Option<Goal> {
        let ManyOptions {
            wait,
            ref wait_event,
            watch,
            ..
        } = self.many;
        let goal = Goal {
            event: None,
            output: watch,
            label: self.job.label_io,
            events: self.job.verbose > 0,
        };
        (wait || watch || wait_event.is_some()).then_some(goal)
    }

    /// Builds every distinct job, shows each to `detector`, and counts them all.
    fn check<'a>(
        &self,
        builder: &mut Builder,
        command: &[Template],
        rows: impl Iterator<Item = Option<InputRow<'a>>>,
        detector: &mut SharedFileDetector,
    ) -> Result<u64> {
        let mut total = 0;
        let mut directives = DirectiveCheck::new(self.size.has_size());
        let mut last_row = None;
        for row in rows {
            total += self.copies(row.as_ref())?.map_or(1, |copies| copies.len() as u64);
            ensure!(
                total <= MAX_JOBS,
                "that is more than {MAX_JOBS} jobs, the most for one command"
            );
            self.each_copy(builder, command, row.as_ref(), |member| {
                let ManyOptions {
                    wait_event,
                    log,
                    log_stderr,
                    ..
                } = &self.many;
                let fill = Fill::new(member.row, member.copy);
                for (option, value) in [
                    ("--wait-event", wait_event),
                    ("--log", log),
                    ("--log-stderr", log_stderr),
                ] {
                    fill.parse::<String>(option, value)?;
                }
                let Some(job) = member.job else {
                    detector.repeat_last();
                    return Ok(ControlFlow::Break(()));
                };
                directives.check(&job.jobspec)?;
                detector.add(&job.jobspec);
                Ok(ControlFlow::Continue(()))
            })?;
            last_row = row;
        }
        if let Some(list) = last_row.and_then(|row| row.unused_list()) {
            bail!(
                "the inputs of list {} are not used: write {{{list}}} where they belong, or repeat jobs with --cc",
                list + 1
            );
        }
        Ok(total)
    }

    fn copies(&self, row: Option<&InputRow>) -> Result<Option<Idset>> {
        let fill = Fill::new(row, None);
        let copies: Option<Idset> = fill
            .parse("--cc", &self.many.cc)?
            .or(fill.parse("--bcc", &self.many.bcc)?);
        ensure!(
            !copies.as_ref().is_some_and(Idset::is_empty),
            "the set of copies is empty: write one such as 1-10"
        );
        Ok(copies)
    }

    /// Gives `visit` each copy of a row. A job is built anew only if `{cc}` makes it differ.
    fn each_copy(
        &self,
        builder: &mut Builder,
        command: &[Template],
        row: Option<&InputRow>,
        mut visit: impl FnMut(SweepJob) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let copies = self.copies(row)?;
        let mut differs = true;
        for copy in copies
            .iter()
            .flat_map(Idset::iter)
            .map(Some)
            .chain(copies.is_none().then_some(None))
        {
            let fill = Fill::new(row, copy);
            let job = differs
                .then(|| builder.build(self.size.request(command, &fill)?, &fill))
                .transpose();
            let job = match row {
                Some(row) => job.with_context(|| format!("for the input {}", row.inputs.join(" ")))?,
                None => job?,
            };
            differs = fill.used_copy();
            if visit(SweepJob {
                job,
                row,
                copy,
                filled_options: fill.into_filled_options(),
            })?
            .is_break()
            {
                break;
            }
        }
        Ok(())
    }

    fn sinks(&self, fill: &Fill, console: &mut Console) -> Result<Sinks> {
        let log = fill.optional("--log", &self.many.log, |path| console.create(&path_of(path)))?;
        let log_stderr = fill.optional("--log-stderr", &self.many.log_stderr, |path| {
            console.create(&path_of(path))
        })?;
        Ok(Sinks {
            err: log_stderr.or(log.clone()).unwrap_or(ConsoleSink::Stderr),
            out: log.unwrap_or(ConsoleSink::Stdout),
        })
    }

    /// Prints a job for `--dry-run`: its jobspec, or for `flux bulksubmit` the words that its inputs made.
    fn describe(
        &self,
        member: SweepJob,
        last: &mut Option<(PreparedJob, Vec<String>)>,
        console: &mut Console,
    ) -> Result<ControlFlow<()>> {
        *last = member.job.map(|job| (job, member.filled_options)).or(last.take());
        let (job, options) = last.as_ref().context("the first copy of a job is always built")?;
        let line = if member.row.is_some() {
            let words = options
                .iter()
                .map(String::as_str)
                .chain(job.jobspec.tasks[0].command.iter().map(ByteString::as_str));
            ByteString::decode(&format!("bulksubmit: submit {}", words.collect::<Vec<_>>().join(" "))).into_owned()
        } else {
            let mut jobspec = job.whole();
            let environment = jobspec.attributes.system.environment.get_or_insert_default();
            environment.append(&mut sender::copy_variable(
                member.copy.filter(|_| self.many.cc.is_some()),
            ));
            jobspec.to_json()
        };
        console
            .write(&ConsoleSink::Stdout, &[&line[..], b"\n"].concat())
            .map(ControlFlow::Continue)
    }
}
