// SPDX-License-Identifier: MPL-2.0
//! `flux simulate`.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use ferroflux_format::{UserId, text};
use ferroflux_sched::{QueuePolicy, ReplayOptions, ReplayReport, Trace};
use flate2::read::MultiGzDecoder;

use super::plot;
use crate::command::Run;
use crate::output::progress::Meter;
use crate::output::short_duration;

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
/// Some five million jobs.
const MAX_TRACE_BYTES: u64 = 512 << 20;

/// Replay a workload log through the scheduler, to compare queue policies
///
/// It needs no instance. A job takes its requested processors, or else its allocated ones, and runs for its run time
/// or its requested time, whichever is less. It is skipped if it is larger than the machine, or if any of the three
/// is not positive. Its bounded slowdown is max(1, (wait + run) / max(run, 10 s)).
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux simulate --policy=fcfs --policy=easy --plot=waits.svg history.swf")]
pub struct Simulate {
    /// A queue policy to try: fcfs, easy, easy-shortest or conservative; may be repeated
    #[arg(short, long, value_name = "POLICY", value_delimiter = ',', default_value = "easy")]
    policy: Vec<QueuePolicy>,
    /// The size of the machine, in place of the header's MaxProcs
    #[arg(long, value_name = "N")]
    cores: Option<u64>,
    /// Put the jobs of this user of the log, by number, before all others; may be repeated
    #[arg(long, value_name = "USER", value_delimiter = ',')]
    favor: Vec<u32>,
    /// Tell the scheduler each job's true run time as its estimate, by which easy-shortest orders backfill
    #[arg(long)]
    exact_estimates: bool,
    /// Print a line of JSON for each policy
    #[arg(long)]
    json: bool,
    /// Draw the distribution of waiting times
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// A log in the Standard Workload Format, perhaps gzipped, or - for standard input
    trace: PathBuf,
}

impl Run for Simulate {
    fn run(self) -> Result<ExitCode> {
        let trace = read_trace(&self.trace, self.cores).with_context(|| self.trace.display().to_string())?;
        let favored_users: Vec<UserId> = self.favor.iter().copied().map(UserId).collect();
        for user in &favored_users {
            ensure!(
                trace.jobs().iter().any(|job| job.user == *user),
                "--favor: the log has no job of user {user}"
            );
        }
        let options = ReplayOptions {
            favored_users,
            exact_estimates: self.exact_estimates,
            ..ReplayOptions::default()
        };
        let replay = |&policy: &QueuePolicy| {
            let meter = Meter::counting(&policy.to_string(), "jobs", Some(trace.jobs().len() as u64));
            let options = ReplayOptions {
                policy,
                ..options.clone()
            };
            trace.replay(&options, || meter.step())
        };
        let reports: Vec<ReplayReport> = self.policy.iter().map(replay).collect();
        let mut out = io::stdout().lock();
        if self.json {
            for report in &reports {
                writeln!(out, "{}", serde_json::to_string(report)?)?;
            }
        } else {
            write_table(&mut out, &trace, &reports)?;
        }
        if let Some(path) = &self.plot {
            fs::write(path, plot::Waits(&reports).to_string()).with_context(|| path.display().to_string())?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn read_trace(path: &Path, cores: Option<u64>) -> Result<Trace> {
    let read_all = |source: &mut dyn Read| ferroflux_sys::input::read_within(source, MAX_TRACE_BYTES);
    let mut bytes = if path == "-" {
        read_all(&mut io::stdin())
    } else {
        read_all(&mut fs::File::open(path)?)
    }?;
    if bytes.starts_with(GZIP_MAGIC) {
        bytes = read_all(&mut MultiGzDecoder::new(&bytes[..]))?;
    }
    // The headers of old logs name people and places in other encodings.
    Ok(Trace::parse(
        &String::from_utf8_lossy(&text::normalize(&bytes)?),
        cores,
    )?)
}

fn write_table(out: &mut impl Write, trace: &Trace, reports: &[ReplayReport]) -> io::Result<()> {
    writeln!(
        out,
        "{} jobs on {} cores, {} skipped\n",
        trace.jobs().len(),
        trace.cores(),
        trace.skipped()
    )?;
    let mut row = |policy: &str, figures: [String; 7]| {
        writeln!(
            out,
            "{policy:<13}{}",
            figures.map(|figure| format!("{figure:>10}")).concat()
        )
    };
    row(
        "POLICY",
        ["SLOWDOWN", "MEAN WAIT", "P50", "P90", "P99", "MAX", "UTIL"].map(String::from),
    )?;
    for ReplayReport {
        policy,
        mean_bounded_slowdown,
        wait,
        utilisation,
        ..
    } in reports
    {
        let [mean, p50, p90, p99, max] = [wait.mean, wait.p50, wait.p90, wait.p99, wait.max].map(short_duration);
        let (slowdown, utilisation) = (
            format!("{mean_bounded_slowdown:.1}"),
            format!("{:.1}%", utilisation * 100.0),
        );
        row(&policy.to_string(), [slowdown, mean, p50, p90, p99, max, utilisation])?;
    }
    Ok(())
}
