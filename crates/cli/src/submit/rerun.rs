// SPDX-License-Identifier: MPL-2.0
//! `flux job rerun`: submits again the jobs that did not complete.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::job::MemberStatus;
use ferroflux_client::{Client, Errno, Rerun, RerunAnswer, RerunJob};
use ferroflux_format::{JobId, JobSelector};

use super::console::{Console, ConsoleSink, Sinks};
use super::describe::{Builder, Fill, JobOptions, ResizeOptions, slurm};
use super::sweep::BoundOptions;
use super::watcher::{Goal, Watcher};
use crate::command::Run;
use crate::control::selection::IndexOption;
use crate::output::warning;

const PROGRAM: &str = "flux-job rerun";

/// Submit again the jobs that did not complete, and print the new ids
///
/// Jobs that failed only because they depended on those are submitted again too. The options of `flux submit` change the
/// jobs that are named, and not their dependents; what no option changes stays as it was.
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  flux job rerun --wait @ƒ2x8Tq
  flux job rerun -t 2h --mem=8G --index=7,12-15 @ƒ2x8Tq")]
pub struct RerunJobs {
    /// The jobs, or @JOBID for those of an array
    #[arg(required = true, value_name = "JOBID")]
    ids: Vec<JobSelector>,
    #[command(flatten)]
    index: IndexOption,
    /// Wait until the new jobs are over, report the failures, and exit with the largest exit code
    #[arg(long)]
    wait: bool,
    /// Wait, and show their output
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    bounds: BoundOptions,
    #[command(flatten)]
    size: ResizeOptions,
    #[command(flatten)]
    job: JobOptions,
}

impl Run for RerunJobs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn advice(option: &str) -> Option<&'static str> {
        slurm::advice_for_tasks(option)
    }

    fn run(self) -> Result<ExitCode> {
        let selection = self.index.select(&self.ids)?;
        let mut flux = crate::reconnecting::connect()?;
        let members = selection.members(&mut flux, &MemberStatus::UNSUCCESSFUL)?;
        let ids: Vec<_> = selection
            .plain_ids()
            .chain(members.iter().map(|member| member.id))
            .collect();
        let mut rerun = Rerun::plan(&mut flux, &ids)?;

        let mut builder = Builder::new(&self.job);
        builder.appends_output = rerun.named_count() > 1 && self.job.names_shared_output();
        let change = |job: &mut RerunJob| {
            let fill = Fill::new(None, job.cc);
            let request = self.size.resize(&mut job.jobspec, &fill)?;
            builder.amend(job, request, &fill)
        };
        let (mut console, is_idle) = (Console::new(), rerun.named_count() == 0);
        let submitted = if self.job.dry_run {
            rerun.preview(&mut flux, change, |job| {
                console.write(&ConsoleSink::Stdout, &[&job.jobspec.to_json()[..], b"\n"].concat())
            })
        } else {
            rerun.submit(&mut flux, self.bounds.bounds(), change)
        };

        let mut watcher = Watcher::new(Goal {
            event: None,
            output: self.watch,
            label: self.job.label_io,
            events: self.job.verbose > 0,
        });
        watcher.counts.array = rerun.array();
        let answers = rerun.into_answers();
        if is_idle && answers.is_empty() {
            warning!("{PROGRAM}: nothing to run again: each job is active or has completed");
        }
        // The jobs that were submitted before an error still have their ids printed.
        let accepted = self.report(answers, &mut watcher, &mut console)?;
        submitted?;
        self.finish(accepted, watcher, &mut flux, &mut console)
    }
}

impl RerunJobs {
    /// Prints the new ids and the refusals, and returns the former.
    fn report(&self, answers: Vec<RerunAnswer>, watcher: &mut Watcher, console: &mut Console) -> Result<Vec<JobId>> {
        let mut accepted = Vec::new();
        for RerunAnswer { old, new } in answers {
            match new {
                Ok(id) => {
                    if !self.job.quiet {
                        console.say(&ConsoleSink::Stdout, id)?;
                    }
                    accepted.push(id);
                }
                Err(error) => {
                    watcher.counts.has_unrecorded |= error.errno == Errno::ENOENT;
                    let advice = match error.errno {
                        Errno::ENOENT => "; if it is purged, repeat the command that submitted it, with --resume",
                        _ => "",
                    };
                    let why = format_args!("{PROGRAM}: {old}: {error}{advice}");
                    watcher.counts.fail_with(1, why, &ConsoleSink::Stderr, console)?;
                }
            }
        }
        console.flush()?;
        Ok(accepted)
    }

    /// Waits for the new jobs if that was asked, and gives the exit code.
    fn finish(
        &self,
        ids: Vec<JobId>,
        mut watcher: Watcher,
        flux: &mut Client,
        console: &mut Console,
    ) -> Result<ExitCode> {
        if self.wait || self.watch {
            let sinks = Sinks {
                out: ConsoleSink::Stdout,
                err: ConsoleSink::Stderr,
            };
            watcher.add(flux, BTreeMap::from_iter(ids.into_iter().map(|id| (id, sinks.clone()))))?;
        } else {
            for _ in ids {
                watcher.counts.succeed(console);
            }
        }
        watcher.finish(flux, console).map(ExitCode::from)
    }
}
