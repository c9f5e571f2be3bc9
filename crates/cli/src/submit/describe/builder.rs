// SPDX-License-Identifier: MPL-2.0
//! Completes a request from the [`JobOptions`], and from the submitter's environment, directory and limits.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ferroflux_client::{Client, RerunJob, SubmitOptions};
use ferroflux_format::{JobId, Timestamp, duration, text};
use ferroflux_job::Flags;
use ferroflux_jobspec::shell_options::{Seconds, WarningSignal};
use ferroflux_jobspec::{ByteString, Dependency, Destination, Environment, JobRequest, Jobspec, ShellRequest};
use ferroflux_sys::signal;
use rustix::fs::Mode;

use super::environment::{self, Editor};
use super::files::{FileReader, path_of};
use super::limits::ProcessLimits;
use super::{Fill, JobOptions, setting, slurm};
use crate::output::warning;
use crate::output::when::{self, Looking};

/// A job that is ready to be submitted.
#[derive(Clone)]
pub struct PreparedJob {
    /// Its jobspec, without the environment.
    pub jobspec: Jobspec,
    /// Jobs whose rules are the same share one environment.
    pub environment: Arc<Environment>,
    pub options: SubmitOptions,
}

impl PreparedJob {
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
        self.jobspec.attributes.system.environment = Some(Arc::unwrap_or_clone(self.environment));
        Ok(flux.submit(self.jobspec, self.options)?)
    }
}

/// The environment that results from a list of `--env` rules.
struct Derived {
    rules: Vec<String>,
    variables: Arc<Environment>,
    /// The variables whose values the shell expands.
    templates: Environment,
    /// The variables that the rules name.
    explicit: Environment,
}

/// Builds any number of jobs from the same options.
pub struct Builder<'a> {
    options: &'a JobOptions,
    now: Timestamp,
    limits: ProcessLimits,
    umask: u32,
    files: FileReader,
    inherited: Arc<Environment>,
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
        let inherited = Arc::new(environment::inherited());
        Builder {
            options,
            now: Timestamp::now(),
            limits: ProcessLimits::inherited(),
            umask: umask.bits(),
            files: FileReader::default(),
            derived: Derived {
                rules: Vec::new(),
                variables: Arc::clone(&inherited),
                templates: Environment::default(),
                explicit: Environment::default(),
            },
            inherited,
            warned: BTreeSet::new(),
            appends_output: false,
        }
    }

    /// Completes a request that has its command and size, and builds its jobspec. The request's name and output file
    /// are defaults, which the options override.
    pub fn build(&mut self, mut request: JobRequest, fill: &Fill) -> Result<PreparedJob> {
        self.derive_environment(fill)?;
        self.read_scheduling(&mut request, fill)?;
        self.read_process_settings(&mut request, fill)?;
        self.read_streams(&mut request.shell, fill)?;
        self.read_settings(&mut request, fill)?;
        let mut jobspec = request.build()?;
        self.warn_about(&jobspec);
        let mut environment = Arc::clone(&self.derived.variables);
        let mut explicit = self.derived.explicit.clone();
        if let Some(mut set_by_attribute) = jobspec.attributes.system.environment.take() {
            explicit.append(&mut set_by_attribute.clone());
            Arc::make_mut(&mut environment).append(&mut set_by_attribute);
        }
        jobspec.note_explicit_variables(&explicit);
        Ok(PreparedJob {
            jobspec,
            environment,
            options: self.submit_options(fill)?,
        })
    }

    /// Changes a job that is run again as the options and `request` say, and leaves the rest of it as it is.
    pub fn amend(&mut self, job: &mut RerunJob, mut request: JobRequest, fill: &Fill) -> Result<()> {
        let options = self.options;
        self.read_scheduling(&mut request, fill)?;
        if options.time_limit.is_some() && request.duration == 0.0 {
            request.duration = f64::INFINITY;
        }
        // The directory, limits and mask of this process are not those of the job.
        self.read_process_settings(&mut request, fill)?;
        request.cwd = request.cwd.filter(|_| options.cwd.is_some());
        request.shell.umask = None;
        if options.rlimit.is_empty() {
            request.shell.rlimits.clear();
        }
        self.read_streams(&mut request.shell, fill)?;
        let rules = options.environment.filled(fill)?;
        if !rules.is_empty() {
            let system = &mut job.jobspec.attributes.system;
            let own = system.environment.take().unwrap_or_default();
            // `$NAME` is the job's variable, or else this process's.
            let mut known = Environment::clone(&self.inherited);
            known.append(&mut own.clone());
            let edited = Editor::new(&known, &self.files).starting_with(own).finish(&rules)?;
            let earlier = system.shell.options.remove("env-expand").map(serde_json::from_value);
            request.shell.env_expand = earlier.transpose()?.unwrap_or_default();
            request
                .shell
                .env_expand
                .retain(|name, _| !edited.explicit.contains_key(name));
            request.shell.env_expand.append(&mut edited.templates.clone());
            system.environment = Some(edited.variables);
        }
        self.read_settings(&mut request, fill)?;
        request.amend(&mut job.jobspec)?;
        self.warn_about(&job.jobspec);
        let given = self.submit_options(fill)?;
        job.options.flags |= given.flags;
        if options.urgency.is_some() {
            job.options.urgency = given.urgency;
        }
        Ok(())
    }

    /// Reads `-o` and `-S`.
    fn read_settings(&self, request: &mut JobRequest, fill: &Fill) -> Result<()> {
        for option in &self.options.setopt {
            let (key, value) = fill.read("-o", option, |text| setting::parse(text, &self.files))?;
            if key == "output.stdout.type" && value == "kvs" && self.options.output.is_none() {
                // This overrides the file that a batch job has by default.
                request.shell.output = None;
            }
            request.shell_options.push((key, value));
        }
        for attribute in &self.options.setattr {
            request
                .attributes
                .push(fill.read("-S", attribute, |text| setting::parse(text, &self.files))?);
        }
        if self.appends_output {
            // This comes last, since no `-o` may let one job erase the output of the others.
            request.shell_options.push(("output.mode".to_owned(), "append".into()));
        }
        Ok(())
    }

    fn warn_about(&mut self, jobspec: &Jobspec) {
        for warning in jobspec
            .warnings()
            .into_iter()
            .filter(|warning| self.warned.insert(warning.clone()))
        {
            warning!("flux: warning: {}", text::escape(&warning));
        }
    }

    fn derive_environment(&mut self, fill: &Fill) -> Result<()> {
        let rules = self.options.environment.filled(fill)?;
        if rules != self.derived.rules {
            let edited = Editor::new(&self.inherited, &self.files).finish(&rules)?;
            self.derived = Derived {
                rules,
                variables: Arc::new(edited.variables),
                templates: edited.templates,
                explicit: edited.explicit,
            };
        }
        Ok(())
    }

    fn submit_options(&self, fill: &Fill) -> Result<SubmitOptions> {
        let mut flags = if self.options.debug { Flags::DEBUG } else { Flags::NONE };
        for list in &self.options.flags {
            flags |= fill.read("--flags", list, |text| Ok(text.parse()?))?;
        }
        Ok(SubmitOptions {
            urgency: fill.parse("--urgency", &self.options.urgency)?.unwrap_or_default(),
            flags,
        })
    }

    /// Reads the options that decide when, where and how often the job runs.
    fn read_scheduling(&self, request: &mut JobRequest, fill: &Fill) -> Result<()> {
        let options = self.options;
        let limit = fill.optional("-t", &options.time_limit, |text| {
            Ok(duration::parse_with_default_unit(text, 60.0)?)
        })?;
        request.duration = limit.unwrap_or(0.0);
        request.queue = fill.parse("-q", &options.queue)?;
        request.bank = fill.parse("-B", &options.bank)?;
        request.name = fill.parse("--job-name", &options.job_name)?.or(request.name.take());
        for query in &options.requires {
            let constraint = fill.read("--requires", query, |text| Ok(text.parse()?))?;
            request.constraints = std::mem::take(&mut request.constraints).and(constraint);
        }
        for dependency in &options.dependency {
            request
                .dependencies
                .push(fill.read("--dependency", dependency, |text| Ok(text.parse()?))?);
        }
        let begin = fill.optional("--begin-time", &options.begin_time, |text| {
            when::parse(text, self.now, Looking::Ahead)
        })?;
        request
            .dependencies
            .extend(begin.map(|time| Dependency::new("begin-time", time.as_secs_f64().to_string())));
        request.retry = fill.optional("--retry", &options.retry, |text| {
            text.parse()
                .ok()
                .with_context(|| format!("expected a number from 0 to {}, not {text:?}", u16::MAX))
        })?;
        request.retry_delay =
            fill.optional("--retry-delay", &options.retry_delay, |text| Ok(duration::parse(text)?))?;
        request.retry_on = fill.optional("--retry-on", &options.retry_on, |text| Ok(text.parse()?))?;
        request.retry_grow = fill.optional("--retry-grow", &options.retry_grow, |text| Ok(text.parse()?))?;
        if options.requeue || options.no_requeue {
            request.requeue = Some(options.requeue);
        }
        Ok(())
    }

    /// Reads the tasks' directory, files, limits and warning signal.
    fn read_process_settings(&self, request: &mut JobRequest, fill: &Fill) -> Result<()> {
        let cwd = match fill.optional("--cwd", &self.options.cwd, |text| {
            Ok(std::path::absolute(path_of(text))?)
        })? {
            Some(directory) => directory,
            None => std::env::current_dir().context("the current directory is unknown, so give --cwd")?,
        };
        request.cwd = Some(ByteString::from_os_str(cwd));
        for argument in &self.options.add_file {
            fill.read("--add-file", argument, |text| {
                let (name, file) = self.files.archive_entry(text)?;
                ensure!(
                    !request.files.contains_key(&name),
                    "two files are named {name}: write OTHERNAME=FILE"
                );
                Ok(request.files.insert(name, file))
            })?;
        }
        let mut limits = self.limits.clone();
        for rules in &self.options.rlimit {
            fill.read("--rlimit", rules, |text| limits.apply(text))?;
        }
        request.shell.rlimits = limits.by_name();
        request.shell.umask = Some(self.umask);
        request.shell.env_expand = self.derived.templates.clone();
        request.shell.signal = fill.optional("--signal", &self.options.signal, warning_signal)?;
        Ok(())
    }

    fn read_streams(&self, shell: &mut ShellRequest, fill: &Fill) -> Result<()> {
        let options = self.options;
        let file = |path: &str| {
            ensure!(!path.is_empty(), "expected the name of a file");
            Ok(ByteString::from_os_str(path_of(path)))
        };
        let destination = |path: &str| match path {
            "none" | "kvs" => Ok(Destination::Kvs),
            path => slurm::check_file_name(path)
                .and_then(|()| file(path))
                .map(Destination::File),
        };
        shell.input = fill.optional("--input", &options.input, file)?;
        shell.output = fill
            .optional("--output", &options.output, destination)?
            .or(shell.output.take());
        shell.error = fill.optional("--error", &options.error, destination)?;
        shell.label_io = options.label_io;
        shell.unbuffered = options.unbuffered;
        Ok(())
    }
}

/// Reads `[SIGNAL][@TIME]`.
fn warning_signal(text: &str) -> Result<WarningSignal> {
    let (name, time) = text.split_once('@').unwrap_or((text, ""));
    let mut warning = WarningSignal::default();
    if !name.is_empty() {
        warning.signum = signal::parse(name)?.try_into()?;
    }
    if !time.is_empty() {
        warning.timeleft = Seconds(duration::parse(time)?);
    }
    ensure!(
        warning.timeleft.0.is_finite(),
        "the time before the limit cannot be infinite"
    );
    Ok(warning)
}
