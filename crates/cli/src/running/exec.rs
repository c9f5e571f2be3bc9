// SPDX-License-Identifier: MPL-2.0
//! `flux job exec`.

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ferroflux_client::Client;
use ferroflux_format::{Idset, JobId, UserId, text};
use ferroflux_jobspec::{ByteString, Jobspec, Resource, Task, TaskCount};
use ferroflux_sign::{GuestTerms, SignSettings};
use ferroflux_wire::proto::exec::{RunTasks, TasksProgress};
use ferroflux_wire::proto::shell::{Labeller, Output, Stream};
use serde_json::json;

use super::input::InputForwarder;
use super::wait_for_start;
use crate::command::Run;
use crate::output::warning;

/// Run a command inside the resources of a job, on each of its nodes
///
/// The tasks are bound to the job's cores, see its GPUs and share its FLUX_JOB_TMPDIR. They get this environment and
/// directory, and each gets a copy of standard input. They end with this command or with the job. The exit code is the
/// greatest of theirs.
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux job exec -l $(flux job last) nvidia-smi")]
pub struct RunningExecArgs {
    /// Only on the nodes with these broker ranks
    #[arg(short, long = "rank", value_name = "IDSET")]
    ranks: Option<Idset>,
    /// The number of tasks on each node
    #[arg(long, value_name = "N", default_value = "1")]
    tasks_per_node: NonZeroU32,
    /// Begin each line of output with the rank of its task
    #[arg(short, long)]
    label_io: bool,
    /// Give the tasks no input, and leave standard input unread
    #[arg(short, long)]
    noinput: bool,
    /// The working directory
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// The job, which is waited for if it is pending
    #[arg(value_name = "JOBID")]
    id: JobId,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run for RunningExecArgs {
    fn run(self) -> Result<ExitCode> {
        let jobspec = self.jobspec()?.to_json();
        let mut flux = Client::connect()?;
        wait_for_start(&mut flux, self.id, None)?;
        let signed = self.sign(&jobspec, flux.attr("security.owner")?.parse()?)?;
        let progress = flux.send(&RunTasks {
            id: self.id,
            ranks: self.ranks,
            signed,
            input: !self.noinput,
        })?;
        let mut labeller = self.label_io.then(Labeller::default);
        let mut input = InputForwarder::new(self.id);
        loop {
            match progress.decode(input.feed_until(&mut flux, progress.tag())?)? {
                Some(TasksProgress::Listening(step)) => input.begin(step),
                Some(TasksProgress::Output(output)) => print(output, labeller.as_mut())?,
                Some(TasksProgress::Note(note)) => warning!("flux-job: {}", text::escape(&note)),
                Some(TasksProgress::Finish(status)) => return Ok(status.exit_code().into()),
                None => bail!("the tasks ended with no status"),
            }
        }
    }
}

impl RunningExecArgs {
    /// A guest's J is good only for this job, and only briefly, since it is used at once.
    fn sign(&self, jobspec: &[u8], owner: UserId) -> Result<String> {
        const TTL: Duration = Duration::from_secs(300);
        if owner == UserId(rustix::process::geteuid().as_raw()) {
            return Ok(ferroflux_sign::wrap(jobspec, owner));
        }
        let settings = SignSettings::load()?;
        let terms = settings.terms(owner)?;
        Ok(settings.sign(
            jobspec,
            &GuestTerms {
                job: Some(self.id),
                ttl: terms.ttl.min(TTL),
                ..terms
            },
        )?)
    }

    fn jobspec(&self) -> Result<Jobspec> {
        let slot = Resource::slot("task", 1, vec![Resource::new(Resource::CORE, 1, Vec::new())]);
        let command = self.command.iter().map(ByteString::from_os_str).collect();
        let mut jobspec = Jobspec::new(vec![slot], vec![Task::new(command, "task", TaskCount::PerSlot(1))]);
        let directory =
            std::path::absolute(self.cwd.as_deref().unwrap_or(".".as_ref())).context("the working directory")?;
        let variables =
            env::vars_os().map(|(name, value)| (ByteString::from_os_str(name), ByteString::from_os_str(value)));
        let system = &mut jobspec.attributes.system;
        system.cwd = Some(ByteString::from_os_str(directory));
        system.environment = Some(variables.collect());
        system.shell.options.insert(
            "per-resource".into(),
            json!({"type": "node", "count": self.tasks_per_node}),
        );
        Ok(jobspec)
    }
}

fn print(output: Output, labeller: Option<&mut Labeller>) -> io::Result<()> {
    let data = labeller.map(|labeller| labeller.label(&output)).unwrap_or(output.data);
    match output.stream {
        Stream::Stdout => io::stdout().write_all(&data).and_then(|()| io::stdout().flush()),
        Stream::Stderr => io::stderr().write_all(&data),
    }
}
