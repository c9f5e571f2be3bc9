// SPDX-License-Identifier: MPL-2.0
//! `flux hostlist`: combines, filters and prints lists of hosts (RFC 29).

use std::collections::{BTreeMap, HashSet};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use ferroflux_client::{Client, Errno, Error};
use ferroflux_format::{Hostlist, Idset, JobId, JobSelector, text};
use ferroflux_wire::proto::resource::SchedStatusGet;

use super::describe::read_file;
use crate::command::Run;
use crate::control::selection::{ANY_STATUS, IndexOption, list_in_pages};

/// Combine, filter and print lists of hosts
#[derive(clap::Parser)]
#[command(after_help = "Examples:
  flux hostlist -e 'node[1-4]'
  flux hostlist --minus instance avail
  flux hostlist -led '\\n' >hostfile")]
pub struct Hosts {
    /// A hostlist, a job id, @JOBID for the hosts of an array, instance, avail, local (this job, or else the instance), or - [default: -]
    sources: Vec<String>,
    #[command(flatten)]
    index: IndexOption,
    /// Print every name
    #[arg(short, long)]
    expand: bool,
    /// What to print between the names of --expand
    #[arg(short, long, value_name = "TEXT", default_value = " ")]
    delimiter: String,
    /// Print the number of hosts
    #[arg(short, long)]
    count: bool,
    /// Keep the hosts at these positions, from 0; after a minus, they count from the end
    #[arg(short, long, value_name = "IDSET", allow_hyphen_values = true)]
    nth: Option<String>,
    /// Print the positions of these hosts
    #[arg(short = 'F', long, value_name = "HOSTS")]
    find: Option<Hostlist>,
    /// Keep the first N hosts, or the last if N is negative
    #[arg(short = 'L', long, value_name = "N", allow_negative_numbers = true)]
    limit: Option<isize>,
    /// Sort the hosts
    #[arg(short = 'S', long)]
    sort: bool,
    /// Sort, and keep each host once
    #[arg(short, long, visible_alias = "unique")]
    union: bool,
    /// Leave out these hosts, or those at these positions
    #[arg(short = 'x', long, value_name = "HOSTS|IDSET")]
    exclude: Option<String>,
    /// Keep the hosts that every source has
    #[arg(short, long, group = "operation")]
    intersect: bool,
    /// Keep the hosts of the first source that no other has
    #[arg(short, long, group = "operation")]
    minus: bool,
    /// Keep the hosts that an odd number of sources have
    #[arg(short = 'X', long, group = "operation")]
    xor: bool,
    /// Take a name such as foo1 for a host, if no job has that id
    #[arg(short, long)]
    fallback: bool,
    /// Make local the default source
    #[arg(short, long)]
    local: bool,
    /// Print nothing, and fail if no host is left
    #[arg(short, long)]
    quiet: bool,
}

impl Run for Hosts {
    const USAGE_EXIT_CODE: u8 = 2;

    fn run(self) -> Result<ExitCode> {
        let default = [if self.local { "local" } else { "-" }.to_owned()];
        ensure!(
            self.local || !self.sources.is_empty() || !io::stdin().is_terminal(),
            "name some hosts, or pipe them in"
        );
        if !self.sources.iter().any(|source| source.starts_with('@')) {
            // This refuses `--index`, which would have no effect.
            self.index.select(&[])?;
        }
        let mut sources = Sources {
            flux: None,
            fallback: self.fallback,
            index: self.index.clone(),
        };
        let mut lists = Vec::new();
        for name in if self.sources.is_empty() {
            &default[..]
        } else {
            &self.sources
        } {
            sources.read(name, &mut lists)?;
        }
        let hosts = self.select(self.combine(&lists))?;
        if self.quiet {
            return Ok(if hosts.is_empty() {
                ExitCode::FAILURE
            } else {
                ExitCode::SUCCESS
            });
        }
        self.print(&hosts).map(|()| ExitCode::SUCCESS)
    }
}

impl Hosts {
    fn combine(&self, lists: &[Hostlist]) -> Hostlist {
        if let Some((first, others)) = lists.split_first().filter(|_| self.minus) {
            return subtract(first, others);
        }
        if !self.intersect && !self.xor {
            let mut all = Hostlist::new();
            for list in lists {
                all.append(list);
            }
            return all;
        }
        let mut sources_with = BTreeMap::<String, usize>::new();
        for host in lists.iter().flat_map(|list| list.iter().collect::<HashSet<_>>()) {
            *sources_with.entry(host).or_default() += 1;
        }
        sources_with.retain(|_, count| {
            if self.xor {
                *count % 2 == 1
            } else {
                *count == lists.len()
            }
        });
        sources_with.into_keys().collect::<Hostlist>().sorted()
    }

    fn select(&self, mut hosts: Hostlist) -> Result<Hostlist> {
        if let Some(excluded) = &self.exclude {
            hosts = match excluded.parse::<Idset>() {
                Ok(positions) => at(&hosts, |position| !positions.contains(position)),
                Err(_) => without(&hosts, &excluded.parse().context("--exclude")?),
            };
        }
        if self.sort || self.union {
            hosts = hosts.sorted();
        }
        if self.union {
            let mut last = None;
            hosts = hosts
                .iter()
                .filter(|host| last.replace(host.clone()).as_ref() != Some(host))
                .collect();
        }
        if let Some(nth) = &self.nth {
            let (from_end, count) = (nth.starts_with('-'), hosts.len() as u32);
            let wanted: Idset = nth.strip_prefix('-').unwrap_or(nth).parse().context("--nth")?;
            let valid = if from_end {
                Idset::from(1..=count)
            } else {
                Idset::below(count)
            };
            ensure!(wanted.is_subset(&valid), "--nth={nth}: there are only {count} hosts");
            hosts = at(&hosts, |position| {
                wanted.contains(if from_end { count - position } else { position })
            });
        }
        if let Some(limit) = self.limit {
            let skipped = if limit < 0 {
                hosts.len().saturating_sub(limit.unsigned_abs())
            } else {
                0
            };
            hosts = hosts.iter().skip(skipped).take(limit.unsigned_abs()).collect();
        }
        Ok(hosts)
    }

    fn print(&self, hosts: &Hostlist) -> Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        if let Some(sought) = &self.find {
            let position = |host: String| {
                Ok(hosts
                    .position(&host)
                    .context(format!("{host} is not in the list"))?
                    .to_string())
            };
            writeln!(
                out,
                "{}",
                sought.iter().map(position).collect::<Result<Vec<_>>>()?.join(" ")
            )?;
        } else if self.count {
            writeln!(out, "{}", hosts.len())?;
        } else if self.expand {
            let delimiter = self.delimiter.replace("\\n", "\n").replace("\\t", "\t");
            for (number, host) in (1..).zip(hosts.iter()) {
                write!(out, "{host}{}", if number == hosts.len() { "\n" } else { &delimiter })?;
            }
        } else if !hosts.is_empty() {
            writeln!(out, "{hosts}")?;
        }
        Ok(out.flush()?)
    }
}

fn at(hosts: &Hostlist, wanted: impl Fn(u32) -> bool) -> Hostlist {
    (0..)
        .zip(hosts.iter())
        .filter(|&(position, _)| wanted(position))
        .map(|(_, host)| host)
        .collect()
}

/// Each mention of a host in `others` takes away one in `hosts`.
fn subtract(hosts: &Hostlist, others: &[Hostlist]) -> Hostlist {
    let mut to_remove = BTreeMap::<String, usize>::new();
    for host in others.iter().flat_map(Hostlist::iter) {
        *to_remove.entry(host).or_default() += 1;
    }
    let mut kept = Vec::new();
    for host in hosts.iter() {
        match to_remove.get_mut(&host) {
            Some(count) if *count > 0 => *count -= 1,
            _ => kept.push(host),
        }
    }
    kept.into_iter().collect()
}

fn without(hosts: &Hostlist, others: &Hostlist) -> Hostlist {
    let unwanted: HashSet<_> = others.iter().collect();
    hosts.iter().filter(|host| !unwanted.contains(host)).collect()
}

/// Reads sources, and connects to the instance only if one needs it.
struct Sources {
    flux: Option<Client>,
    fallback: bool,
    index: IndexOption,
}

impl Sources {
    fn flux(&mut self) -> Result<&mut Client, Error> {
        let flux = self.flux.take().map_or_else(Client::connect, Ok)?;
        Ok(self.flux.insert(flux))
    }

    /// Adds the lists of a source. Standard input has one for each word.
    fn read(&mut self, source: &str, lists: &mut Vec<Hostlist>) -> Result<()> {
        let hosts = match source {
            "-" | "stdin" => {
                for word in text::decode(&read_file(Path::new("-"))?)?.split_whitespace() {
                    lists.push(word.parse()?);
                }
                return Ok(());
            }
            "local" => match std::env::var("FLUX_JOB_ID") {
                Ok(id) => self.of_job(id.parse().context("FLUX_JOB_ID")?)?,
                Err(_) => return self.read("instance", lists),
            },
            "instance" => self.flux()?.attr("hostlist")?.parse()?,
            "avail" | "available" => {
                let status = self.flux()?.call(&SchedStatusGet)?;
                status.all.hosts_of(&status.all.ranks().difference(status.down.ranks()))
            }
            _ if source.starts_with('@') => self.of_array(source.parse()?)?,
            _ => match source.parse().map(|id| self.of_job(id)) {
                Ok(Err(error)) if error.errno == Errno::ENOENT && self.fallback => source.parse()?,
                Ok(found) => {
                    found.with_context(|| format!("{source} reads as a job id (for a host, use --fallback)"))?
                }
                Err(_) => source.parse()?,
            },
        };
        lists.push(hosts);
        Ok(())
    }

    /// The hosts of an array's jobs, each once.
    fn of_array(&mut self, array: JobSelector) -> Result<Hostlist> {
        let selection = self.index.select(&[array])?;
        let ids = selection.resolve(self.flux()?, &ANY_STATUS)?;
        let (mut hosts, mut seen) = (Vec::new(), HashSet::new());
        list_in_pages(self.flux()?, &ids, false, |jobs| {
            for nodelist in jobs.into_iter().filter_map(|job| job.nodelist) {
                hosts.extend(
                    nodelist
                        .parse::<Hostlist>()?
                        .iter()
                        .filter(|host| seen.insert(host.clone())),
                );
            }
            Ok(())
        })?;
        Ok(hosts.into_iter().collect())
    }

    /// A job that has no resources has no hosts.
    fn of_job(&mut self, id: JobId) -> Result<Hostlist, Error> {
        self.flux()?
            .job(id)?
            .nodelist
            .unwrap_or_default()
            .parse()
            .map_err(Error::protocol)
    }
}
