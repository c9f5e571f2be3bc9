// SPDX-License-Identifier: MPL-2.0
//! `flux exec`: runs a command on some ranks, outside any job (RFC 42).

mod lines;
mod session;

use std::collections::BTreeMap;
use std::env;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use ferroflux_client::Client;
use ferroflux_client::job::{JobId, State};
use ferroflux_format::Idset;
use ferroflux_wire::proto::broker::ConfigGet;
use ferroflux_wire::proto::rexec::{self, RexecCommand, RexecProgress};
use session::{ExecSession, SessionOptions, SessionStart};

use crate::command::Run;
use crate::control::targets::myself;
use crate::output::warning;

/// Run a command on brokers' nodes, outside any job
#[derive(clap::Parser)]
#[command(after_help = "\
The exit code is the greatest of the commands': 128 + N for signal N, and 68 for a rank that can't be reached.

Example:
  flux exec --label-io --rank=0-3 uptime")]
pub struct Exec {
    /// The ranks; with --jobid, positions among the job's nodes
    #[arg(short, long, alias = "ranks", default_value = "all", value_name = "IDSET")]
    rank: String,
    /// Leave out these ranks
    #[arg(short = 'x', long, value_name = "IDSET")]
    exclude: Option<Idset>,
    /// Run on the nodes of one of your running jobs
    #[arg(short, long)]
    jobid: Option<JobId>,
    /// The working directory, or `none` for the broker's [default: this one]
    #[arg(short, long)]
    dir: Option<String>,
    /// Put the rank before each line
    #[arg(short, long, alias = "labelio")]
    label_io: bool,
    /// Give the commands no input
    #[arg(short, long, alias = "no-input")]
    noinput: bool,
    /// Say what is started and how it ends
    #[arg(short, long)]
    verbose: bool,
    /// Don't list the ranks whose command failed
    #[arg(short, long)]
    quiet: bool,
    /// Leave the commands running, and print their process ids; their output goes to `flux dmesg`
    #[arg(long)]
    bg: bool,
    /// Keep the exit status for `flux sproc wait`
    #[arg(long, requires = "bg")]
    waitable: bool,
    /// Name the process, for --attach and `flux sproc`
    #[arg(long)]
    label: Option<String>,
    /// Follow a background process, given by PID or LABEL in place of the command
    #[arg(long, conflicts_with_all = ["bg", "label", "dir"])]
    attach: bool,
    /// Run `flux-imp run COMMAND`, with the IMP that exec.imp names
    #[arg(long, conflicts_with_all = ["attach", "jobid"])]
    with_imp: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Run for Exec {
    fn run(mut self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        if self.with_imp {
            let config = flux.call(&ConfigGet)?;
            let imp = config["exec"]["imp"]
                .as_str()
                .context("--with-imp: the instance has no exec.imp")?;
            self.command.splice(..0, [imp.to_owned(), "run".to_owned()]);
        }
        let ranks = self.ranks(&mut flux)?;
        if self.verbose {
            warning!("flux-exec: running {} on {ranks}", self.command[0]);
        }
        let start = if self.attach {
            ensure!(self.command.len() == 1, "--attach takes one process id or label");
            SessionStart::Attach(self.command[0].as_str().into())
        } else if self.bg {
            return self.start_in_background(&mut flux, &ranks);
        } else {
            SessionStart::Exec(
                self.request(rexec::RexecStart::STDOUT | rexec::RexecStart::STDERR | rexec::RexecStart::CREDIT)?,
            )
        };
        let options = SessionOptions {
            label: self.label_io,
            input: !self.noinput && !self.attach,
        };
        let endings = ExecSession::open(flux, &ranks, &start, options)?.run()?;
        for (status, ranks) in endings
            .statuses
            .iter()
            .filter(|(status, _)| self.verbose || !self.quiet && status.0 != 0)
        {
            let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
            warning!("flux-exec: {noun} {ranks}: {} {status}", self.command[0]);
        }
        Ok(endings.exit_code.into())
    }
}

impl Exec {
    fn ranks(&self, flux: &mut Client) -> Result<Idset> {
        let (all, owner) = match self.jobid {
            Some(id) => (job_ranks(flux, id)?, "job has nodes"),
            None => (Idset::below(flux.attr("size")?.parse()?), "instance has ranks"),
        };
        let positions = Idset::below(all.len().try_into()?);
        let mut chosen = if self.rank == "all" {
            positions.clone()
        } else {
            self.rank.parse().context("--rank")?
        };
        let unknown = chosen.difference(&positions);
        ensure!(
            unknown.is_empty(),
            "--rank: there is no {unknown}; the {owner} {positions}"
        );
        chosen.remove_all(&self.exclude.clone().unwrap_or_default());
        ensure!(!chosen.is_empty(), "no rank is left to run on");
        Ok((0..)
            .zip(all.iter())
            .filter(|(position, _)| chosen.contains(*position))
            .map(|(_, rank)| rank)
            .collect())
    }

    fn request(&self, flags: u32) -> Result<rexec::RexecStart> {
        let cwd = match self.dir.as_deref() {
            Some("none") => None,
            dir => {
                let path = std::path::absolute(dir.unwrap_or(".")).context("the working directory")?;
                Some(
                    path.to_str()
                        .context("the working directory is not UTF-8; choose one with --dir")?
                        .to_owned(),
                )
            }
        };
        let (cmdline, label) = (self.command.clone(), self.label.clone());
        // This command assembles the lines itself, so it asks for unbuffered output. A background process needs lines
        // for the log.
        let unbuffered = ["stdout", "stderr"].map(|stream| (format!("{stream}_LINE_BUFFER"), "false".to_owned()));
        let opts = unbuffered.into_iter().filter(|_| !self.bg).collect();
        let cmd = RexecCommand {
            cwd,
            cmdline,
            env: environment()?,
            opts,
            label,
            ..RexecCommand::default()
        };
        Ok(rexec::RexecStart {
            cmd,
            flags,
            local_flags: 0,
            signature: None,
        })
    }

    fn start_in_background(&self, flux: &mut Client, ranks: &Idset) -> Result<ExitCode> {
        let request = self.request(if self.waitable { rexec::RexecStart::WAITABLE } else { 0 })?;
        let requests: Vec<_> = ranks
            .ranks()
            .map(|rank| flux.send_to(rank, &request))
            .collect::<Result<_, _>>()?;
        let mut exit_code = 0;
        for (rank, pending) in ranks.ranks().zip(requests) {
            match flux.wait(&pending) {
                Ok(RexecProgress::Started { pid }) => writeln!(io::stdout(), "{rank}: {pid}")?,
                Ok(_) => bail!("rank {rank} did not say that the command started"),
                Err(error) => exit_code = exit_code.max(session::report_failure(rank, &error)),
            }
        }
        Ok(exit_code.into())
    }
}

fn job_ranks(flux: &mut Client, id: JobId) -> Result<Idset> {
    let job = flux.job(id)?;
    ensure!(job.state == State::Run, "job {id} is not running");
    ensure!(job.userid == myself(), "job {id} belongs to another user");
    Ok(job.ranks.unwrap_or_default().parse()?)
}

/// The protocol carries only text, so other variables are left out, with a warning.
fn environment() -> Result<BTreeMap<String, String>> {
    let mut variables = BTreeMap::new();
    for (name, value) in env::vars_os() {
        match name.to_str().zip(value.to_str()) {
            Some((name, value)) if !name.contains('=') => _ = variables.insert(name.to_owned(), value.to_owned()),
            _ => warning!("flux-exec: the variable {name:?} can't be passed on: it is not plain UTF-8"),
        }
    }
    // It describes the connection of `flux proxy`, and the command gets another.
    variables.remove(ferroflux_client::PROXY_REMOTE);
    Ok(variables)
}

/// Hold the processes of a broker's rexec service
#[derive(clap::Parser)]
#[command(hide = true)]
pub struct ExecHostArgs;

impl Run for ExecHostArgs {
    fn run(self) -> Result<ExitCode> {
        ferroflux_shell::rexec::run()?;
        Ok(ExitCode::SUCCESS)
    }
}
