// SPDX-License-Identifier: MPL-2.0
//! Completes a jobspec from the [`JobOptions`], and from the submitter's environment, directory and limits.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use ferroflux_client::{Client, SubmitOptions};
use ferroflux_format::{JobId, Timestamp, duration, json, text};
use ferroflux_job::Flags;
use ferroflux_jobspec::{ByteString, Dependency, Environment, Jobspec, Object, System};
use ferroflux_sys::signal;
use rustix::fs::Mode;
use serde_json::{Value, json};

use super::environment::{self, Editor};
use super::files::{FileReader, path_of};
use super::limits::Limits;
use super::setting::{self, set};
use super::{Fill, JobOptions, slurm};
use crate::output::warning;
use crate::output::when::{self, Looking};

/// A job that is ready to be submitted.
#[derive(Clone)]
pub struct Job {
    /// Its jobspec, without the environment.
    pub jobspec: Jobspec,
    /// Jobs whose rules are the same share one environment.
    pub environment: Rc<Environment>,
    pub options: SubmitOptions,
}

impl Job {
    /// The jobspec with its environment.
    pub fn whole(&self) -> Jobspec {
        let mut jobspec = self.jobspec.clone();
        jobspec.attributes.system.environment = Some(Environment::clone(&self.environment));
        jobspec
    }

    /// Prints the jobspec, for `--dry-run`.
    pub fn print(&self) -> Result<()> {
        Ok(io::stdout().write_all(&[self.whole().to_json(), b"\n".into()].concat())?)
    }

    /// Submits it alone.
    pub fn submit(mut self, flux: &mut Client) -> Result<JobId> {
        self.jobspec.attributes.system.environment = Some(Rc::unwrap_or_clone(self.environment));
        Ok(flux.submit(self.jobspec, self.options)?)
    }
}

/// The environment that some rules gave.
struct Derived {
    rules: Vec<String>,
    variables: Rc<Environment>,
    /// The variables whose values the shell expands.
    templates: Environment,
}

/// Builds any number of jobs from the same options.
pub struct Builder<'a> {
    options: &'a JobOptions,
    now: Timestamp,
    limits: Limits,
    umask: u32,
    files: FileReader,
    inherited: Rc<Environment>,
    derived: Derived,
    warned: BTreeSet<String>,
    /// Whether the jobs add to their output files, and do not empty them.
    pub appends_output: bool,
}

impl<'a> Builder<'a> {
    pub fn new(options: &'a JobOptions) -> Builder<'a> {
        // The mask can be read only by replacing it.
        let umask = rustix::process::umask(Mode::all());
        rustix::process::umask(umask);
        let inherited = Rc::new(environment::inherited());
        Builder {
            options,
            now: Timestamp::now(),
            limits: Limits::inherited(),
            umask: umask.bits(),
            files: FileReader::default(),
            derived: Derived { rules: Vec::new(), variables: Rc::clone(&inherited), templates: Environment::default() },
            inherited,
            warned: BTreeSet::new(),
            appends_output: false,
        }
    }

    /// Completes and validates a jobspec that has its resources and tasks. The options override what else it has.
    pub fn build(&mut self, mut jobspec: Jobspec, fill: &Fill) -> Result<Job> {
        self.derive_environment(fill)?;
        let system = &mut jobspec.attributes.system;
        self.set_scheduling(system, fill)?;
        self.set_surroundings(system, fill)?;
        self.set_streams(&mut system.shell.options, fill)?;
        for option in &self.options.setopt {
            let (key, value) = fill.read("-o", option, |text| setting::parse(text, &self.files))?;
            if key == "output.stdout.type" && value == "kvs" && self.options.output.is_none() {
                // This overrides the file that a batch job has by default.
                if let Some(Value::Object(stdout)) =
                    system.shell.options.get_mut("output").and_then(|output| output.get_mut("stdout"))
                {
                    stdout.remove("path");
                }
            }
            set(&mut system.shell.options, &key, value);
        }
        self.set_attributes(&mut jobspec, fill)?;
        if self.appends_output {
            set(&mut jobspec.attributes.system.shell.options, "output.mode", "append");
        }
        jobspec.validate()?;
        for warning in jobspec.warnings().into_iter().filter(|warning| self.warned.insert(warning.clone())) {
            warning!("flux: warning: {}", text::escape(&warning));
        }
        let mut environment = Rc::clone(&self.derived.variables);
        if let Some(mut set_by_attribute) = jobspec.attributes.system.environment.take() {
            Rc::make_mut(&mut environment).append(&mut set_by_attribute);
        }
        Ok(Job { jobspec, environment, options: self.submit_options(fill)? })
    }

    fn derive_environment(&mut self, fill: &Fill) -> Result<()> {
        let rules = self.options.environment.filled(fill)?;
        if rules != self.derived.rules {
            let (variables, templates) = Editor::new(&self.inherited, &self.files).finish(&rules)?;
            self.derived = Derived { rules, variables: Rc::new(variables), templates };
        }
        Ok(())
    }

    fn submit_options(&self, fill: &Fill) -> Result<SubmitOptions> {
        let mut flags = if self.options.debug { Flags::DEBUG } else { Flags::NONE };
        for list in &self.options.flags {
            flags |= fill.read("--flags", list, |text| Ok(text.parse()?))?;
        }
        Ok(SubmitOptions { urgency: fill.parse("--urgency", &self.options.urgency)?.unwrap_or_default(), flags })
    }

    /// What decides when and where the job runs.
    fn set_scheduling(&self, system: &mut System, fill: &Fill) -> Result<()> {
        let options = self.options;
        let limit =
            fill.optional("-t", &options.time_limit, |text| Ok(duration::parse_with_default_unit(text, 60.0)?))?;
        system.duration = Some(limit.filter(|seconds| seconds.is_finite()).unwrap_or(0.0));
        system.queue = fill.parse("-q", &options.queue)?;
        system.bank = fill.parse("-B", &options.bank)?;
        system.job.name = fill.parse("--job-name", &options.job_name)?.or(system.job.name.take());
        for query in &options.requires {
            let constraint = fill.read("--requires", query, |text| Ok(text.parse()?))?;
            system.constraints = std::mem::take(&mut system.constraints).and(constraint);
        }
        for dependency in &options.dependency {
            system.dependencies.push(fill.read("--dependency", dependency, |text| Ok(text.parse()?))?);
        }
        let begin =
            fill.optional("--begin-time", &options.begin_time, |text| when::parse(text, self.now, Looking::Ahead))?;
        system.dependencies.extend(begin.map(|time| Dependency::new("begin-time", time.as_secs_f64().to_string())));
        system.retry = fill.optional("--retry", &options.retry, |text| {
            text.parse().ok().with_context(|| format!("expected a number from 0 to {}, not {text:?}", u16::MAX))
        })?;
        system.retry_delay = fill.optional("--retry-delay", &options.retry_delay, |text| Ok(duration::parse(text)?))?;
        if options.requeue || options.no_requeue {
            system.requeue = Some(options.requeue);
        }
        Ok(())
    }

    /// What the tasks find around them.
    fn set_surroundings(&self, system: &mut System, fill: &Fill) -> Result<()> {
        let cwd = match fill.optional("--cwd", &self.options.cwd, |text| Ok(std::path::absolute(path_of(text))?))? {
            Some(directory) => directory,
            None => std::env::current_dir().context("the current directory is unknown, so give --cwd")?,
        };
        system.cwd = Some(ByteString::from_os_str(cwd));
        for argument in &self.options.add_file {
            fill.read("--add-file", argument, |text| {
                let (name, file) = self.files.archive_entry(text)?;
                ensure!(!system.files.contains_key(&name), "two files are named {name}: write OTHERNAME=FILE");
                Ok(system.files.insert(name, file))
            })?;
        }
        let mut limits = self.limits.clone();
        for rules in &self.options.rlimit {
            fill.read("--rlimit", rules, |text| limits.apply(text))?;
        }
        let templates = Some(&self.derived.templates).filter(|templates| !templates.is_empty());
        let shell_options = [
            ("rlimit", limits.to_option()),
            ("umask", Some(self.umask.into())),
            ("env-expand", templates.map(|templates| json!(templates))),
            ("signal", fill.optional("--signal", &self.options.signal, warning_signal)?),
        ];
        system
            .shell
            .options
            .extend(shell_options.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
        Ok(())
    }

    fn set_streams(&self, shell: &mut Object, fill: &Fill) -> Result<()> {
        let options = self.options;
        let file = |path: &str| {
            ensure!(!path.is_empty(), "expected the name of a file");
            Ok(json!({"type": "file", "path": ByteString::from_os_str(path_of(path))}))
        };
        if let Some(source) = fill.optional("--input", &options.input, file)? {
            set(shell, "input.stdin", source);
        }
        let sink = |path: &str| match path {
            "none" | "kvs" => Ok(json!({"type": "kvs"})),
            path => slurm::check_file_name(path).and_then(|()| file(path)),
        };
        for (stream, option, path) in [("stdout", "--output", &options.output), ("stderr", "--error", &options.error)] {
            if let Some(sink) = fill.optional(option, path, sink)? {
                set(shell, &format!("output.{stream}"), sink);
            }
            if options.label_io && shell.get("output").is_some_and(|output| output[stream]["type"] == "file") {
                set(shell, &format!("output.{stream}.label"), true);
            }
            if options.unbuffered {
                set(shell, &format!("output.{stream}.buffer.type"), "none");
            }
        }
        if options.unbuffered {
            set(shell, "output.batch-timeout", 0.05);
        }
        Ok(())
    }

    fn set_attributes(&self, jobspec: &mut Jobspec, fill: &Fill) -> Result<()> {
        if self.options.setattr.is_empty() {
            return Ok(());
        }
        let mut attributes = if let Value::Object(all) = json!(jobspec.attributes) { all } else { Object::new() };
        for attribute in &self.options.setattr {
            let (key, value) = fill.read("-S", attribute, |text| setting::parse(text, &self.files))?;
            set(&mut attributes, &setting::attribute_path(&key), value);
        }
        jobspec.attributes = json::from_value(&attributes.into()).context("-S")?;
        Ok(())
    }
}

/// Reads `[SIGNAL][@TIME]`.
fn warning_signal(text: &str) -> Result<Value> {
    let (name, time) = text.split_once('@').unwrap_or((text, ""));
    let signum = if name.is_empty() { libc::SIGUSR1 } else { signal::parse(name)? };
    let timeleft = if time.is_empty() { 60.0 } else { duration::parse(time)? };
    ensure!(timeleft.is_finite(), "the time before the limit cannot be infinite");
    Ok(json!({"signum": signum, "timeleft": timeleft}))
}
