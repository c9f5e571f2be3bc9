// SPDX-License-Identifier: MPL-2.0
//! `flux sproc`: the processes that `flux exec` has started on a rank.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::{Client, Target};
use ferroflux_format::Rank;
use ferroflux_wire::Rpc;
use ferroflux_wire::proto::rexec::{self, Listed, Waited, Which};

use crate::command::Run;
use crate::output::{CellValue, Column, Format, Row, Style, warning};

#[derive(clap::Args)]
struct SprocServerArgs {
    /// The broker [default: the one connected to]
    #[arg(short, long)]
    rank: Option<u32>,
    /// The service that has the processes
    #[arg(short, long, default_value = "rexec", value_name = "NAME")]
    service: String,
}

impl SprocServerArgs {
    fn call<R: Rpc>(&self, flux: &mut Client, request: &R) -> Result<R::Reply> {
        let pending = flux.send_to_service(
            self.rank.map_or(Target::Any, |rank| Rank(rank).into()),
            &self.service,
            request,
        )?;
        Ok(flux.wait(&pending)?)
    }
}

/// List the processes that `flux exec` has started
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux sproc ps --rank=1")]
pub struct Ps {
    #[command(flatten)]
    server: SprocServerArgs,
    /// The format of a line, with the fields pid, state, label, rank and cmd
    #[arg(short = 'o', long, default_value = "{pid:>9} {state:<2} {label:<12} {cmd}")]
    format: String,
    /// Leave out the headings
    #[arg(short, long)]
    no_header: bool,
}

struct ProcessLine(Rank, Listed);

impl Row for ProcessLine {
    const COLUMNS: &[Column<ProcessLine>] = &[
        Column::new("pid", "PID", |line| CellValue::Int(line.1.pid.into())),
        Column::new("state", "ST", |line| CellValue::display(&line.1.state)),
        Column::new("label", "LABEL", |line| {
            CellValue::display(if line.1.label.is_empty() { "-" } else { &line.1.label })
        }),
        Column::new("rank", "RANK", |line| CellValue::Int(line.0.0.into())),
        Column::new("cmd", "COMMAND", |line| CellValue::display(&line.1.cmd)),
    ];
}

impl Run for Ps {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let format = Format::<ProcessLine>::parse(&self.format)?;
        let listing = self.server.call(&mut Client::connect()?, &rexec::List)?;
        let mut lines: Vec<_> = listing
            .procs
            .into_iter()
            .map(|process| ProcessLine(listing.rank, process))
            .collect();
        let style = Style {
            header: !self.no_header,
            ..Style::default()
        };
        format.print(&mut lines, style)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Signal a process that `flux exec` has started
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux sproc kill --rank=1 15 monitor")]
pub struct SprocKillArgs {
    #[command(flatten)]
    server: SprocServerArgs,
    /// Then wait for the process, and exit as it did
    #[arg(short, long)]
    wait: bool,
    /// The signal's number
    signum: i32,
    /// The process
    #[arg(value_name = "PID|LABEL")]
    process: String,
}

impl Run for SprocKillArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let (mut flux, which) = (Client::connect()?, Which::from(self.process.as_str()));
        let request = rexec::RexecKill {
            which: which.clone(),
            signum: self.signum,
        };
        let killed = self.server.call(&mut flux, &request);
        if !self.wait {
            return killed.map(|_| ExitCode::SUCCESS);
        }
        // A process that had already ended can still be collected.
        if let Err(error) = killed {
            warning!("flux-sproc: {error}");
        }
        Ok(self
            .server
            .call(&mut flux, &rexec::RexecWait(which))?
            .status
            .exit_code()
            .into())
    }
}

/// Wait for a process of `flux exec --bg --waitable`, and exit as it did
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux sproc wait --rank=1 --output monitor")]
pub struct SprocWaitArgs {
    #[command(flatten)]
    server: SprocServerArgs,
    /// Print the last of its output
    #[arg(short, long)]
    output: bool,
    /// The process
    #[arg(value_name = "PID|LABEL")]
    process: String,
}

impl Run for SprocWaitArgs {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let request = rexec::RexecWait(self.process.as_str().into());
        let Waited { status, output } = self.server.call(&mut Client::connect()?, &request)?;
        for mut piece in output.into_iter().filter(|_| self.output) {
            let bytes = piece.take_bytes()?;
            if piece.stream == "stderr" {
                io::stderr().write_all(&bytes)
            } else {
                io::stdout().write_all(&bytes)
            }?;
        }
        io::stdout().flush()?;
        Ok(status.exit_code().into())
    }
}
