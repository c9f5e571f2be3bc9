// SPDX-License-Identifier: MPL-2.0
//! Finds an instance from what a user knows of it: its job, one of its processes, or its Slurm job.

use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::{env, fs, io};

use ferroflux_format::JobId;
use ferroflux_job::{Event, JobEvent, parse_eventlog};
use ferroflux_wire::{Errno, Error};

use crate::{Client, Uri};

/// Set by `flux proxy` to the `[USER@]HOST[:PORT]` on which the `local://` addresses that its instance gives are valid.
pub const PROXY_REMOTE: &str = "FLUX_PROXY_REMOTE";

/// A description of an instance, as `flux uri` and `flux proxy` take it.
///
/// | Text | Instance |
/// |---|---|
/// | `local://…`, `ssh://…` | the one at that address |
/// | `[jobid:]ID[/ID]…` | a job of this instance, or a job of that job; `..` is the parent, and a leading `/` the root |
/// | `pid:PID` | that of a broker on this host, or the one that another process runs in |
/// | `slurm:ID` | the outermost one in a Slurm job |
///
/// A `?` may follow, with `local`, `remote` or `wait`, joined by `&`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Locator {
    place: LocatorTarget,
    /// The form that the address is forced into.
    pub form: Option<Form>,
    /// Whether to wait for a job that has not yet said where its instance is.
    pub wait: bool,
}

/// One of the two forms of a [`Uri`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// `local://`, even for a socket on another host.
    Local,
    /// `ssh://`.
    Remote,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum LocatorTarget {
    Address(Uri),
    Jobs(Vec<PathStep>),
    Process(u32),
    Slurm(String),
    /// `slurm-node:ID`, which `slurm:ID` resolves on a node of the job.
    SlurmNode(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PathStep {
    Root,
    Parent,
    Job(JobId),
}

impl FromStr for Locator {
    type Err = Error;

    fn from_str(text: &str) -> Result<Locator, Error> {
        let (target, query) = text.rsplit_once('?').unwrap_or((text, ""));
        let mut locator = Locator {
            place: target.parse()?,
            form: None,
            wait: false,
        };
        for word in query.split('&').filter(|word| !word.is_empty()) {
            match word {
                "local" | "remote" if locator.form.is_some() => {
                    return Err(Error::invalid("only one of local and remote may follow the ?"));
                }
                "local" => locator.form = Some(Form::Local),
                "remote" => locator.form = Some(Form::Remote),
                "wait" => locator.wait = true,
                _ => {
                    return Err(Error::invalid(format_args!(
                        "expected local, remote or wait after ?, found {word:?}"
                    )));
                }
            }
        }
        Ok(locator)
    }
}

impl FromStr for LocatorTarget {
    type Err = Error;

    fn from_str(text: &str) -> Result<LocatorTarget, Error> {
        let bad = |what| Error::invalid(format_args!("{text:?} does not end in {what}"));
        let slurm_id = |id: &str| {
            let plain = id.starts_with(|c: char| c.is_ascii_digit()) && id.chars().all(|c| "0123456789_+.".contains(c));
            plain.then(|| id.to_owned()).ok_or_else(|| bad("a Slurm job id"))
        };
        match text.split_once(':').unwrap_or(("jobid", text)) {
            ("local" | "ssh", _) => text.parse().map(LocatorTarget::Address),
            ("jobid", "") => Err(bad("a job id")),
            ("jobid", path) => moves(path).map(LocatorTarget::Jobs),
            ("pid", pid) => pid.parse().map(LocatorTarget::Process).map_err(|_| bad("a process id")),
            ("slurm", id) => slurm_id(id).map(LocatorTarget::Slurm),
            ("slurm-node", id) => slurm_id(id).map(LocatorTarget::SlurmNode),
            (scheme, _) => Err(Error::invalid(format_args!(
                "unknown scheme {scheme:?}: expected jobid, pid, slurm, local or ssh"
            ))),
        }
    }
}

fn moves(path: &str) -> Result<Vec<PathStep>, Error> {
    let steps = path
        .split('/')
        .filter(|step| !["", "."].contains(step))
        .map(|step| match step {
            ".." => Ok(PathStep::Parent),
            id => id.parse().map(PathStep::Job).map_err(Error::invalid),
        });
    path.starts_with('/')
        .then_some(Ok(PathStep::Root))
        .into_iter()
        .chain(steps)
        .collect()
}

impl Locator {
    /// Finds the address. An instance on this host is given by its socket, unless a form was asked for.
    pub fn resolve(&self) -> Result<Uri, Error> {
        let uri = match &self.place {
            LocatorTarget::Address(uri) => uri.clone(),
            LocatorTarget::Jobs(moves) => {
                let start = Uri::from_env()?.unwrap_or_else(Uri::system);
                moves
                    .iter()
                    .enumerate()
                    .try_fold(start, |uri, (index, step)| self.step(&uri, *step, index == 0))?
            }
            LocatorTarget::Process(pid) => {
                process_uri(*pid).map_err(|error| error.context(format_args!("process {pid}")))?
            }
            LocatorTarget::Slurm(id) => slurm_uri(id)?.nearest(),
            LocatorTarget::SlurmNode(id) => slurm_node_uri(id)?,
        };
        Ok(match self.form {
            Some(Form::Remote) => uri.to_remote(),
            Some(Form::Local) => uri.to_local(),
            None if env::var_os("FLUX_URI_RESOLVE_LOCAL").is_some() => uri.to_local(),
            None => uri,
        })
    }

    fn step(&self, from: &Uri, step: PathStep, is_first: bool) -> Result<Uri, Error> {
        let mut flux = if is_first {
            Client::connect()?
        } else {
            Client::connect_to(from)?
        };
        let to = match step {
            PathStep::Job(id) => flux.job_uri(id, self.wait)?,
            PathStep::Parent | PathStep::Root => match flux.optional_attr("parent-uri")? {
                Some(parent) => seen_from(from, is_first, parent.parse()?)?,
                None => return Ok(from.clone()),
            },
        };
        let to = if self.form == Some(Form::Local) {
            to.to_local()
        } else {
            to.nearest()
        };
        if step == PathStep::Root {
            self.step(&to, step, false)
        } else {
            Ok(to)
        }
    }
}

/// A `local://` address that a broker gives is on that broker's host.
fn seen_from(broker: &Uri, maybe_proxy: bool, uri: Uri) -> Result<Uri, Error> {
    match (broker, uri, env::var(PROXY_REMOTE)) {
        (Uri::Ssh { host, port, .. }, Uri::Local(path), _) => Ok(Uri::Ssh {
            host: host.clone(),
            port: *port,
            path,
        }),
        (_, Uri::Local(path), Ok(remote)) if maybe_proxy => format!("ssh://{remote}{}", path.display()).parse(),
        (_, uri, _) => Ok(uri),
    }
}

impl Client {
    /// The address of the instance that a running job is, by its socket if it is on this host.
    ///
    /// With `wait`, a job that has not yet posted the address is given time to, for as long as it may still run.
    pub fn job_uri(&mut self, id: JobId, wait: bool) -> Result<Uri, Error> {
        let mut search = AddressSearch::default();
        for event in self.job_events(id)? {
            search.apply(&event);
        }
        if wait && search.is_open() {
            let mut log = self.follow_log(id, crate::job::MAIN_LOG)?;
            while search.is_open()
                && let Some(lines) = log.next(self)?
            {
                for event in parse_eventlog(&lines) {
                    search.apply(&event.map_err(Error::protocol)?);
                }
            }
            log.close(self)?;
        }
        let absent = |why| Error::not_found(format_args!("job {id} {why}"));
        match search {
            AddressSearch { ended: true, .. } => Err(absent("is not running any more")),
            AddressSearch { uri: Some(text), .. } => Ok(text.parse::<Uri>()?.nearest()),
            AddressSearch { started: true, .. } => {
                Err(absent("has no address: it is not an instance, or is still starting"))
            }
            _ => Err(absent("is not running yet")),
        }
    }
}

/// The address of the instance that a job's present attempt runs, as far as the job's events tell it.
#[derive(Default)]
struct AddressSearch {
    uri: Option<String>,
    started: bool,
    ended: bool,
}

impl AddressSearch {
    fn apply(&mut self, event: &JobEvent) {
        match &event.event {
            Event::Memo(memo) if memo.contains_key("uri") => self.uri = memo["uri"].as_str().map(str::to_owned),
            Event::Alloc { .. } => self.started = true,
            // The next attempt starts a new instance, at another address.
            Event::Requeue(_) => *self = AddressSearch::default(),
            Event::Finish(_) | Event::Clean => self.ended = true,
            _ => {}
        }
    }

    fn is_open(&self) -> bool {
        self.uri.is_none() && !self.ended
    }
}

/// A broker's own `FLUX_URI` is that of the enclosing instance, so for a broker it is taken from a child.
fn process_uri(pid: u32) -> Result<Uri, Error> {
    if is_broker(pid) {
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))?;
        let mut children = children.split_whitespace().filter_map(|child| child.parse().ok());
        let uri = children.find_map(|child| process_uri(child).ok());
        return uri
            .ok_or_else(|| Error::not_found("the broker has started no program from which to learn its address"));
    }
    let environment = fs::read(format!("/proc/{pid}/environ")).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Errno::ESRCH.into(),
        _ => Error::from(error),
    })?;
    let uri = environment
        .split(|byte| *byte == 0)
        .find_map(|entry| entry.strip_prefix(b"FLUX_URI="));
    String::from_utf8_lossy(uri.ok_or_else(|| Error::not_found("it has no FLUX_URI"))?).parse()
}

fn is_broker(pid: u32) -> bool {
    let command = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let mut words = command.split(|byte| *byte == 0);
    let program = words.next().and_then(|path| path.rsplit(|byte| *byte == b'/').next());
    matches!(
        (program, words.next()),
        (Some(b"flux"), Some(b"start" | b"broker")) | (Some(b"flux-broker"), _)
    )
}

/// Runs `flux uri` on the first node of the job, where rank 0 is.
fn slurm_uri(id: &str) -> Result<Uri, Error> {
    let flux = crate::uri::find_flux().unwrap_or_else(|| "flux".into());
    let mut srun = Command::new("srun");
    srun.args([
        "--overlap",
        "--nodes=1",
        "--ntasks=1",
        "--relative=0",
        "--mpi=none",
        &format!("--jobid={id}"),
    ]);
    srun.arg(flux).args(["uri", "--remote", &format!("slurm-node:{id}")]);
    output_of(&mut srun)?.trim().parse()
}

/// The outermost instance is that of the broker that no other broker started.
fn slurm_node_uri(id: &str) -> Result<Uri, Error> {
    let listing = output_of(Command::new("scontrol").args(["listpids", id]))?;
    let pids = listing
        .lines()
        .filter_map(|line| line.split_whitespace().next()?.parse().ok());
    let mut brokers: Vec<u32> = pids.filter(|pid| is_broker(*pid)).collect();
    brokers.sort_by_cached_key(|pid| (ferroflux_sys::process::ancestors(*pid).count(), *pid));
    let uri = brokers.into_iter().find_map(|pid| process_uri(pid).ok());
    uri.ok_or_else(|| Error::not_found(format_args!("Slurm job {id} runs no instance on its first node")))
}

fn output_of(command: &mut Command) -> Result<String, Error> {
    let program = String::from_utf8_lossy(command.get_program().as_bytes()).into_owned();
    let output = command
        .stdin(Stdio::null())
        .output()
        .map_err(|error| Error::from(error).context(&program))?;
    if !output.status.success() {
        return Err(Error::not_found(String::from_utf8_lossy(&output.stderr).trim()).context(program));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_queries_are_read() {
        let locator: Locator = "jobid:/12/./../34?local&wait".parse().unwrap();
        let moves = vec![
            PathStep::Root,
            PathStep::Job(JobId(12)),
            PathStep::Parent,
            PathStep::Job(JobId(34)),
        ];
        assert_eq!(
            locator,
            Locator {
                place: LocatorTarget::Jobs(moves),
                form: Some(Form::Local),
                wait: true
            }
        );
        assert_eq!(".".parse::<Locator>().unwrap().place, LocatorTarget::Jobs(vec![]));
    }

    #[test]
    fn other_text_is_refused() {
        for text in [
            "",
            "jobid:",
            "12/x!",
            "12?soon",
            "pid:me",
            "slurm:--help",
            "http://host/",
            "ssh://host",
        ] {
            assert_eq!(text.parse::<Locator>().unwrap_err().errno, Errno::EINVAL, "{text}");
        }
    }

    #[test]
    fn a_remote_brokers_parent_is_on_its_host() {
        let parent = seen_from(
            &"ssh://n1:22/child".parse().unwrap(),
            false,
            "local:///parent".parse().unwrap(),
        );
        assert_eq!(parent.unwrap().to_string(), "ssh://n1:22/parent");
    }
}
