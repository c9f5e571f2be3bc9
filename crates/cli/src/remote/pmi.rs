// SPDX-License-Identifier: MPL-2.0
//! `flux pmi`: tries a launcher's PMI service as a broker or an MPI program would, and installs the C libraries.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{self, ExitCode};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use ferroflux_format::Idset;
use ferroflux_format::duration::Fsd;
use ferroflux_pmi::{Client, LaunchEnvironment, Singleton};

use crate::command::Run;
use crate::output::warning;

/// Test the PMI service of a launcher, or install the PMI libraries
#[derive(clap::Parser)]
#[command(after_help = "Example:\n  srun --mpi=pmi2 -N2 flux pmi barrier")]
pub struct PmiArgs {
    /// Show each line of the protocol
    #[arg(short, long, num_args = 0..=1, require_equals = true, default_missing_value = "1", value_name = "LEVEL")]
    verbose: Option<u8>,
    /// Fail after this time
    #[arg(short, long, value_name = "FSD")]
    timeout: Option<Fsd>,
    /// How to reach the launcher [default: simple if PMI_FD is set]
    #[arg(long)]
    method: Option<PmiMethod>,
    #[command(subcommand)]
    action: PmiActionArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum PmiMethod {
    /// The wire protocol, through PMI_FD
    Simple,
    /// No launcher: be rank 0 of 1
    Single,
}

#[derive(clap::Subcommand)]
enum PmiActionArgs {
    /// Pass a barrier
    #[command(after_help = "Example:\n  flux run -n4 flux pmi barrier")]
    Barrier {
        /// Pass this many
        #[arg(long, alias = "count", default_value_t = 1, value_name = "N")]
        test_count: u32,
        /// Time each, after one that lines the tasks up
        #[arg(long)]
        test_timing: bool,
        /// Have this rank abort instead
        #[arg(long, value_name = "RANK")]
        test_abort: Option<u32>,
    },
    /// Have each task put a key and get everyone's
    #[command(after_help = "Example:\n  flux run -n4 flux pmi exchange")]
    Exchange {
        /// Do it this many times
        #[arg(long, default_value_t = 1, value_name = "N")]
        count: u32,
    },
    /// Print keys that the launcher has set
    #[command(after_help = "Example:\n  flux run -n4 flux pmi get PMI_process_mapping")]
    Get {
        /// The ranks that print, or `all`
        #[arg(long, default_value = "0", value_name = "IDSET")]
        ranks: String,
        /// The keys, such as PMI_process_mapping
        #[arg(required = true, value_name = "KEY")]
        keys: Vec<String>,
    },
    /// Write libpmi.so and libpmi2.so to PREFIX/lib, and their headers to PREFIX/include
    #[command(after_help = "Example:\n  flux pmi install ~/.local")]
    Install {
        /// Where to install
        prefix: PathBuf,
    },
}

impl Run for PmiArgs {
    fn run(self) -> Result<ExitCode> {
        if let PmiActionArgs::Install { prefix } = &self.action {
            return install(prefix).with_context(|| format!("cannot install in {}", prefix.display()));
        }
        if let Some(limit) = self.timeout.and_then(Fsd::limit) {
            thread::spawn(move || {
                thread::sleep(limit);
                warning!("flux-pmi: timed out after {}", Fsd(limit));
                process::exit(1);
            });
        }
        match if self.method == Some(PmiMethod::Single) {
            None
        } else {
            LaunchEnvironment::from_env()?
        } {
            Some(LaunchEnvironment { fd, rank, size, .. }) => {
                let socket = ferroflux_sys::inherited::claim(fd).with_context(|| format!("PMI_FD={fd}"))?;
                self.act(File::from(socket), rank, size)
            }
            None if self.method == Some(PmiMethod::Simple) => bail!("PMI_FD is not set: the launcher offers no PMI-1"),
            None => self.act(Singleton::default(), 0, 1),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

fn install(prefix: &Path) -> io::Result<ExitCode> {
    ferroflux_libpmi::write_libraries(&prefix.join("lib"))?;
    ferroflux_libpmi::write_headers(&prefix.join("include"))?;
    Ok(ExitCode::SUCCESS)
}

impl PmiArgs {
    fn act(&self, stream: impl Read + Write, rank: u32, size: u32) -> Result<()> {
        let stream = Traced {
            stream,
            rank: self.verbose.filter(|level| *level > 0).map(|_| rank),
        };
        let mut task = PmiTask {
            client: Client::init(stream)?,
            rank,
            size,
        };
        match &self.action {
            PmiActionArgs::Barrier {
                test_abort: Some(quitter),
                ..
            } if *quitter >= size => {
                bail!("--test-abort: there is no rank {quitter} among {size} tasks")
            }
            PmiActionArgs::Barrier {
                test_abort: Some(quitter),
                ..
            } if *quitter == rank => {
                task.client.abort(1, "flux pmi was asked to abort")?;
                bail!("rank {rank} aborted")
            }
            PmiActionArgs::Barrier {
                test_count,
                test_timing,
                ..
            } => task.barriers(*test_count, *test_timing)?,
            PmiActionArgs::Exchange { count } => task.exchanges(*count)?,
            PmiActionArgs::Get { ranks, keys } => task.get(ranks, keys)?,
            PmiActionArgs::Install { .. } => {}
        }
        Ok(task.client.finalize()?)
    }
}

struct PmiTask<S> {
    client: Client<S>,
    rank: u32,
    size: u32,
}

impl<S: Read + Write> PmiTask<S> {
    fn barriers(&mut self, count: u32, is_timed: bool) -> Result<()> {
        if is_timed {
            self.client.barrier()?;
        }
        for _ in 0..count {
            let start = Instant::now();
            self.client.barrier()?;
            self.announce("barrier", is_timed.then_some(start))?;
        }
        Ok(())
    }

    fn exchanges(&mut self, count: u32) -> Result<()> {
        self.client.barrier()?;
        for round in 0..count {
            let (start, key, value) = (
                Instant::now(),
                |rank| format!("key.{round}.{rank}"),
                |rank| format!("from.{rank}"),
            );
            self.client.put(&key(self.rank), &value(self.rank))?;
            self.client.barrier()?;
            for rank in 0..self.size {
                let found = self.client.get(&key(rank))?;
                ensure!(
                    found == Some(value(rank)),
                    "rank {} got {found:?} for the key of rank {rank}",
                    self.rank
                );
            }
            self.client.barrier()?;
            self.announce("exchange", Some(start))?;
        }
        Ok(())
    }

    fn get(&mut self, ranks: &str, keys: &[String]) -> Result<()> {
        if ranks == "all" || ranks.parse::<Idset>().context("--ranks")?.contains(self.rank) {
            for key in keys {
                writeln!(
                    io::stdout(),
                    "{}",
                    self.client
                        .get(key)?
                        .with_context(|| format!("the key {key} is not set"))?
                )?;
            }
        }
        Ok(())
    }

    fn announce(&self, what: impl Display, since: Option<Instant>) -> io::Result<()> {
        if self.rank != 0 {
            return Ok(());
        }
        let time = since
            .map(|start| format!(" in {:.3}s.", start.elapsed().as_secs_f64()))
            .unwrap_or_default();
        writeln!(
            io::stdout(),
            "{}: completed pmi {what} on {} tasks{time}",
            self.client.kvs_name(),
            self.size
        )
    }
}

/// A stream that prints the protocol lines that pass through it, if it was given a rank to label them with.
struct Traced<S> {
    stream: S,
    rank: Option<u32>,
}

impl<S> Traced<S> {
    fn show(&self, speaker: char, bytes: &[u8]) {
        if let Some(rank) = self.rank {
            let line = format!(
                "{rank}: {speaker}: {}\n",
                String::from_utf8_lossy(bytes).trim_end().escape_debug()
            );
            let _ = io::stderr().write_all(line.as_bytes());
        }
    }
}

impl<S: Read> Read for Traced<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        self.show('S', &buffer[..count]);
        Ok(count)
    }
}

impl<S: Write> Write for Traced<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.stream.write(bytes)?;
        self.show('C', &bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
