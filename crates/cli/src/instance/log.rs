// SPDX-License-Identifier: MPL-2.0
//! `flux dmesg` and `flux logger`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use ferroflux_client::Client;
use ferroflux_format::Timestamp;
use ferroflux_wire::proto::log::{self, Clear, Level, LogRecord};

use crate::command::Run;
use crate::output::{Color, ColorOption, when};

/// Print the broker's recent log
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux dmesg --human --follow", mut_arg("color", |color| color.short('L')))]
pub struct LogDmesgArgs {
    /// Clear the log, and print nothing
    #[arg(short = 'C', long, conflicts_with_all = ["follow", "new", "read_clear"])]
    clear: bool,
    /// Clear the log after printing it
    #[arg(short = 'c', long, conflicts_with_all = ["follow", "new"])]
    read_clear: bool,
    /// Go on printing new records
    #[arg(short, long)]
    follow: bool,
    /// Print only new records, as they come
    #[arg(short, long)]
    new: bool,
    /// Show local time once a minute, and seconds since then in between
    #[arg(short = 'H', long)]
    human: bool,
    /// Show the seconds since the previous record instead
    #[arg(short, long, requires = "human")]
    delta: bool,
    #[command(flatten)]
    color: ColorOption,
}

impl Run for LogDmesgArgs {
    fn run(self) -> Result<ExitCode> {
        let (mut flux, mut out, mut origin) = (Client::connect()?, io::stdout().lock(), None);
        if !self.clear {
            let stream = flux.send(&log::Dmesg {
                follow: self.follow || self.new,
                nobacklog: self.new,
            })?;
            while let Some(mut record) = flux.next(&stream)? {
                if let Some(time) = self.local_time(&record.time, &mut origin) {
                    record.time = time;
                }
                match color_of(record.level) {
                    Some(color) => writeln!(out, "{}", color.paint(record, self.color.enabled()))?,
                    None => writeln!(out, "{record}")?,
                }
            }
        }
        if self.clear || self.read_clear {
            flux.call(&Clear)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl LogDmesgArgs {
    fn local_time(&self, text: &str, origin: &mut Option<f64>) -> Option<String> {
        let time = text.parse::<jiff::Timestamp>().ok()?.as_duration().as_secs_f64();
        if self.human {
            return when::relative(time, origin, self.delta);
        }
        when::format(time, "%Y-%m-%dT%H:%M:%S%.6f%:z").map(|time| time.replace("+00:00", "Z"))
    }
}

fn color_of(level: Level) -> Option<Color> {
    match level {
        Level::Emergency | Level::Alert | Level::Critical | Level::Error => Some(Color::Red),
        Level::Warning => Some(Color::Yellow),
        Level::Notice | Level::Info => None,
        Level::Debug => Some(Color::Gray),
    }
}

/// Add a record to the broker's log
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  flux logger --severity=warning the scratch disk is nearly full")]
pub struct Logger {
    /// emerg, alert, crit, err, warning, notice, info or debug
    #[arg(short, long, default_value = "info")]
    severity: Level,
    /// The name that the record goes under
    #[arg(short = 'n', long, value_name = "NAME", default_value = "logger", value_parser = one_word)]
    appname: String,
    /// The text; without any, each line of standard input is a record
    #[arg(trailing_var_arg = true)]
    message: Vec<String>,
}

fn one_word(name: &str) -> Result<String, &'static str> {
    (!name.is_empty() && !name.contains(char::is_whitespace))
        .then(|| name.into())
        .ok_or("expected one word")
}

impl Run for Logger {
    fn run(self) -> Result<ExitCode> {
        let mut flux = Client::connect()?;
        let (rank, mut text) = (flux.attr("rank")?.parse()?, self.message.join(" ").into_bytes());
        if self.message.is_empty() {
            text = ferroflux_sys::input::read_from(io::stdin())?;
        }
        for line in String::from_utf8_lossy(&text).lines().filter(|line| !line.is_empty()) {
            flux.call(&LogRecord::new(
                self.severity,
                Timestamp::now(),
                rank,
                self.appname.clone(),
                line.into(),
            ))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
