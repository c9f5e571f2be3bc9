// SPDX-License-Identifier: MPL-2.0
//! `flux multi-prog`: each task of a job becomes the program that a file gives its rank.

use std::env;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};
use ferroflux_format::{Idset, text};

use crate::command::Run;

/// Run a different program in each task of a job
#[derive(clap::Parser)]
#[command(after_help = "\
Each line of the file has task ranks, or * for all others, and then a command, quoted as in a shell.
In the command, %t is the task's rank, and %o its position among the ranks of the line.

Example:
  printf '0 ./server\\n* ./worker --id=%%o\\n' >app.conf; flux run -n8 flux multi-prog app.conf")]
pub struct MultiProg {
    /// Only print what these tasks would run
    #[arg(short = 'n', long, value_name = "IDSET")]
    dry_run: Option<Idset>,
    /// The file
    config: PathBuf,
}

impl Run for MultiProg {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let read = || Programs::parse(&text::decode(&ferroflux_sys::input::read(&self.config)?)?);
        let programs = read().with_context(|| self.config.display().to_string())?;
        if let Some(ranks) = &self.dry_run {
            for rank in ranks.iter() {
                let line = shlex::try_join(programs.of(rank)?.iter().map(String::as_str))?;
                writeln!(io::stdout(), "{rank}: {}", text::escape(&line))?;
            }
            return Ok(ExitCode::SUCCESS);
        }
        let rank = env::var("FLUX_TASK_RANK").ok().and_then(|rank| rank.parse().ok());
        let words = programs.of(rank.context("FLUX_TASK_RANK is not set: run this under `flux run`")?)?;
        Err(Command::new(&words[0]).args(&words[1..]).exec()).with_context(|| format!("cannot run {}", words[0]))
    }
}

#[derive(Default)]
struct Programs {
    lines: Vec<(Idset, Vec<String>)>,
    /// The ranks of all those lines.
    named: Idset,
    for_others: Option<Vec<String>>,
}

impl Programs {
    fn parse(text: &str) -> Result<Programs> {
        let mut programs = Programs::default();
        for (number, line) in (1..).zip(text.lines()) {
            programs.add(line).with_context(|| format!("line {number}"))?;
        }
        Ok(programs)
    }

    fn add(&mut self, line: &str) -> Result<()> {
        match &shlex::split(line).context("a quote is not closed")?[..] {
            [] => {}
            [_] => bail!("expected a command after the ranks"),
            [star, command @ ..] if star == "*" => {
                ensure!(
                    self.for_others.replace(command.to_vec()).is_none(),
                    "only one line may begin with *"
                );
            }
            [ranks, command @ ..] => {
                let ranks: Idset = ranks.parse()?;
                ensure!(
                    ranks.is_disjoint(&self.named),
                    "task {} has a line already",
                    ranks.intersection(&self.named)
                );
                self.named.insert_all(&ranks);
                self.lines.push((ranks, command.to_vec()));
            }
        }
        Ok(())
    }

    fn of(&self, rank: u32) -> Result<Vec<String>> {
        let below = Idset::below(rank);
        let (earlier, command) = match self.lines.iter().find(|(ranks, _)| ranks.contains(rank)) {
            Some((ranks, command)) => (below.intersection(ranks), Some(command)),
            None => (below.difference(&self.named), self.for_others.as_ref()),
        };
        let fill = |word: &String| {
            word.replace("%t", &rank.to_string())
                .replace("%o", &earlier.len().to_string())
        };
        Ok(command
            .with_context(|| format!("no line is for task {rank}"))?
            .iter()
            .map(fill)
            .collect())
    }
}
