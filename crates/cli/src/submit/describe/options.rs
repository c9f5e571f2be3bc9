// SPDX-License-Identifier: MPL-2.0
//! The options that every submission command has.

use super::environment::EnvironmentRules;
use super::{Fill, Template};

/// The options of a job, apart from its size and its command.
#[derive(clap::Args)]
#[command(next_help_heading = "Job")]
pub struct JobOptions {
    /// End the job after this long: minutes, or a duration such as 90s or 1.5h
    #[arg(short, long, value_name = "TIME", allow_hyphen_values = true)]
    pub(super) time_limit: Option<Template>,
    /// Submit to this queue
    #[arg(short, long, value_name = "NAME")]
    pub(super) queue: Option<Template>,
    /// Charge this bank
    #[arg(short = 'B', long, value_name = "NAME")]
    pub(super) bank: Option<Template>,
    /// Name the job [default: its command]
    #[arg(long, value_name = "NAME")]
    pub(super) job_name: Option<Template>,
    /// 0 to 31, hold, default or expedite
    #[arg(long, value_name = "N")]
    pub(super) urgency: Option<Template>,
    /// Use only nodes that match, as in 'ssd and not host:n[0-3]'
    #[arg(long, value_name = "CONSTRAINT", allow_hyphen_values = true)]
    pub(super) requires: Vec<Template>,
    /// Wait for a condition, such as afterok:JOBID
    #[arg(long, value_name = "SCHEME:VALUE")]
    pub(super) dependency: Vec<Template>,
    /// Do not start before this time, such as +2h or 'tomorrow 8am'
    #[arg(long, value_name = "TIME")]
    pub(super) begin_time: Option<Template>,
    /// Send a signal some time before the limit; the parts default to USR1@60s
    #[arg(long, value_name = "SIG@TIME")]
    pub(super) signal: Option<Template>,
    /// Run the job up to N more times if it fails; this implies --requeue
    #[arg(long, value_name = "N", allow_hyphen_values = true)]
    pub(super) retry: Option<Template>,
    /// Wait this long before each retry: seconds, or a duration such as 5m
    #[arg(long, value_name = "FSD", allow_hyphen_values = true)]
    pub(super) retry_delay: Option<Template>,
    /// Retry only these failures: exit codes and ranges, timeout or oom, as in 3,64-78,timeout
    #[arg(long, value_name = "CODES", allow_hyphen_values = true)]
    pub(super) retry_on: Option<Template>,
    /// Multiply the limit that ended an attempt for the next, as in time=2,mem=1.5
    #[arg(long, value_name = "LIMIT=FACTOR")]
    pub(super) retry_grow: Option<Template>,
    /// Run the job again if a lost node, a shutdown or the end of the allocation cuts it short
    #[arg(long, overrides_with = "no_requeue")]
    pub(super) requeue: bool,
    /// Do not, even if that is the queue's default
    #[arg(long)]
    pub(super) no_requeue: bool,
    /// Any of waitable, novalidate and debug, with commas
    #[arg(long, value_name = "FLAGS")]
    pub(super) flags: Vec<Template>,
    /// Log debugging events in the job's eventlog
    #[arg(long)]
    pub(super) debug: bool,
    /// Set an option of the job shell; VALUE is JSON or text, and defaults to 1
    #[arg(short = 'o', long, value_name = "KEY[=VALUE]")]
    pub(super) setopt: Vec<Template>,
    /// Set an attribute, under system unless KEY begins with user; ^KEY=FILE reads JSON from a file
    #[arg(short = 'S', long, value_name = "KEY[=VALUE]")]
    pub(super) setattr: Vec<Template>,
    /// Print the jobspec instead of submitting it
    #[arg(long)]
    pub dry_run: bool,
    /// Do not print job ids, or where output went
    #[arg(long)]
    pub quiet: bool,
    /// Show the job's id, or its events when waiting; repeat it for more
    #[arg(short, long, action = clap::ArgAction::Count)]
    pub verbose: u8,

    /// Run in this directory [default: the current one]
    #[arg(long, value_name = "DIRECTORY", help_heading = "Environment")]
    pub(super) cwd: Option<Template>,
    #[command(flatten)]
    pub(super) environment: EnvironmentRules,
    /// Choose the resource limits to pass on: NAME=VALUE, PATTERN or -PATTERN, with commas
    #[arg(long, value_name = "RULES", allow_hyphen_values = true, help_heading = "Environment")]
    pub(super) rlimit: Vec<Template>,
    /// Copy a small file, or text with a newline, into the job's FLUX_JOB_TMPDIR
    #[arg(long, value_name = "[NAME[:PERMS]=]FILE", help_heading = "Environment")]
    pub(super) add_file: Vec<Template>,

    /// Read standard input from this file; for `flux run`, a set of task ranks sends them its own
    #[arg(long, value_name = "FILE", help_heading = "Input and output")]
    pub input: Option<Template>,
    /// Write output to this file, which may have tags such as {{id}}; kvs keeps it with the job
    #[arg(long, value_name = "FILE", help_heading = "Input and output")]
    pub(super) output: Option<Template>,
    /// Write standard error to a file of its own
    #[arg(long, value_name = "FILE", help_heading = "Input and output")]
    pub(super) error: Option<Template>,
    /// Begin each line of output with the rank of its task
    #[arg(short, long, help_heading = "Input and output")]
    pub label_io: bool,
    /// Pass output on at once, without waiting for the end of a line
    #[arg(short, long, help_heading = "Input and output")]
    pub(super) unbuffered: bool,
}

impl JobOptions {
    /// The values of `--output` and `--error`, as they were typed.
    fn output_paths(&self) -> impl Iterator<Item = String> {
        let paths = [&self.output, &self.error].into_iter().flatten();
        paths.filter_map(|path| Fill::default().read("--output", path, |text| Ok(text.to_owned())).ok())
    }

    /// Whether the name of an output file depends on the position of a job's inputs.
    pub fn numbers_output_by_position(&self) -> bool {
        self.output_paths().any(|path| path.contains("{seq"))
    }

    /// Whether jobs of several arrays, or of none, could have the same output file.
    pub fn names_shared_output(&self) -> bool {
        self.output_paths()
            .any(|path| !path.contains("{{id") && !path.contains("{{jobid"))
    }
}
