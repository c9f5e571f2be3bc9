// SPDX-License-Identifier: MPL-2.0
//! A job as its submitter describes it, from which the jobspec is built.
//!
//! The commands, the Python package and Rust programs all fill a [`JobRequest`], so each option has one meaning. A new
//! option is a field here and a line in [`JobRequest::amend`].

mod instance;
mod shell;

use ferroflux_format::json::{self, JsonError};
use ferroflux_resource::Constraint;
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::instance::NestedInstance;
pub use self::shell::{Destination, ShellRequest};
use crate::validate::check_seconds;
use crate::{
    ByteString, Dependency, Environment, Files, Jobspec, JobspecError, Object, Resource, RetryCauses, RetryGrowth,
    Slots, TaskCount,
};

/// The description of one job. Only `command` is required. Nothing is taken from the process that builds it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JobRequest {
    /// The program and its arguments. For a nested instance, its initial program or the arguments of its script.
    pub command: Vec<ByteString>,
    /// The resources, and the number of tasks.
    pub size: JobSize,
    /// Makes the job an instance of its own, with a broker on each of its nodes.
    pub instance: Option<NestedInstance>,
    /// The job's name, if not that of its command.
    pub name: Option<String>,
    /// The time limit in seconds. Zero and infinity mean none.
    pub duration: f64,
    /// The queue, if not the default one.
    pub queue: Option<String>,
    /// The account that is charged.
    pub bank: Option<String>,
    /// The nodes that may be used.
    pub constraints: Constraint,
    /// The conditions that must be met before it is scheduled.
    pub dependencies: Vec<Dependency>,
    /// How many more attempts may follow a failure.
    pub retry: Option<u16>,
    /// The seconds to wait before each of them.
    pub retry_delay: Option<f64>,
    /// The failures that are retried, if not all.
    pub retry_on: Option<RetryCauses>,
    /// How the time limit and the memory grow for a retry, after they have ended an attempt.
    pub retry_grow: Option<RetryGrowth>,
    /// Whether it runs again when the instance cuts it short. `None` leaves that to the queue's policy.
    pub requeue: Option<bool>,
    /// The tasks' working directory, as an absolute path.
    pub cwd: Option<ByteString>,
    /// The tasks' environment.
    pub environment: Option<Environment>,
    /// Files to create in the job's temporary directory.
    pub files: Files,
    /// How the job shell runs the tasks, and where their input and output go.
    pub shell: ShellRequest,
    /// Any other shell options by dotted key, as `-o` gives them. They override the fields above.
    pub shell_options: Vec<(String, Value)>,
    /// Any other attributes by dotted key, as `--setattr` gives them. They override everything else.
    pub attributes: Vec<(String, Value)>,
}

/// The resources of a job, and the number of its tasks.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
pub enum JobSize {
    /// Equal slots, with a task on each.
    Slots(Slots),
    /// Any resources of RFC 14.
    Resources {
        /// The resources, which must include a slot.
        resources: Vec<Resource>,
        /// The number of tasks in all, if not one for each slot.
        tasks: Option<u64>,
    },
}

impl Default for JobSize {
    fn default() -> JobSize {
        JobSize::Slots(Slots::default())
    }
}

/// A request that makes no valid jobspec.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    /// The parts of its size contradict each other.
    #[error("{0}")]
    Size(String),
    /// An attribute that was set by its key has the wrong type.
    #[error("invalid attribute {0}")]
    Attribute(JsonError),
    /// The jobspec breaks a rule of RFC 14.
    #[error(transparent)]
    Jobspec(#[from] JobspecError),
}

impl JobRequest {
    /// A request to run `command` on one core.
    pub fn new(command: impl IntoIterator<Item = impl Into<ByteString>>) -> JobRequest {
        JobRequest {
            command: command.into_iter().map(Into::into).collect(),
            ..JobRequest::default()
        }
    }

    /// Builds and validates the jobspec.
    pub fn build(mut self) -> Result<Jobspec, RequestError> {
        let (size, command) = (std::mem::take(&mut self.size), std::mem::take(&mut self.command));
        let mut jobspec = match self.instance.take() {
            None => size.jobspec(command)?,
            Some(instance) => {
                instance.add_files(&mut self.files);
                let mut jobspec = size.jobspec(instance.broker_command(command))?;
                NestedInstance::run_one_broker_per_node(&mut jobspec);
                jobspec
            }
        };
        self.amend(&mut jobspec)?;
        Ok(jobspec)
    }

    /// Writes the fields that do not have their default into a jobspec, and validates it. Variables, files and shell
    /// options are added to those that it has. `command`, `size` and `instance` are not used.
    pub fn amend(mut self, jobspec: &mut Jobspec) -> Result<(), RequestError> {
        let system = &mut jobspec.attributes.system;
        system.job.name = self.name.or(system.job.name.take());
        if self.duration == f64::INFINITY {
            system.duration = Some(0.0);
        } else if self.duration != 0.0 {
            system.duration = Some(self.duration);
        }
        system.queue = self.queue.or(system.queue.take());
        system.bank = self.bank.or(system.bank.take());
        if !self.constraints.is_any() {
            system.constraints = self.constraints;
        }
        if !self.dependencies.is_empty() {
            // flux-core takes only one job in a dependency.
            system.dependencies = self.dependencies.iter().flat_map(Dependency::split_list).collect();
        }
        system.retry = self.retry.or(system.retry);
        system.retry_delay = self.retry_delay.or(system.retry_delay);
        system.retry_on = self.retry_on.or(system.retry_on.take());
        system.retry_grow = self.retry_grow.or(system.retry_grow);
        system.requeue = self.requeue.or(system.requeue);
        system.cwd = self.cwd.or(system.cwd.take());
        if let Some(mut variables) = self.environment {
            system.environment.get_or_insert_default().append(&mut variables);
        }
        system.files.append(&mut self.files);
        self.shell.write_options(&mut system.shell.options);
        for (key, value) in self.shell_options {
            set(&mut system.shell.options, &key, value);
        }
        if !self.attributes.is_empty() {
            // The conversion to JSON would turn an infinite number into null, and so hide it from the last check.
            check_seconds(system)?;
            let mut attributes = if let Value::Object(all) = json!(jobspec.attributes) {
                all
            } else {
                Object::new()
            };
            for (key, value) in self.attributes {
                set(&mut attributes, &attribute_path(&key), value);
            }
            jobspec.attributes = json::from_value(&attributes.into()).map_err(RequestError::Attribute)?;
        }
        Ok(jobspec.validate()?)
    }
}

impl JobSize {
    /// Gives this size to a jobspec that runs one command.
    pub fn apply(self, jobspec: &mut Jobspec) -> Result<(), RequestError> {
        let Some(first) = jobspec.tasks.first().cloned() else {
            return Ok(());
        };
        if jobspec.tasks.iter().any(|task| task.command != first.command) {
            return Err(RequestError::Size(
                "a job with several commands cannot be given another size".into(),
            ));
        }
        let mut sized = self.jobspec(first.command.clone())?;
        if first.is_broker() {
            sized.tasks.truncate(1);
        }
        for task in &mut sized.tasks {
            task.attributes.clone_from(&first.attributes);
        }
        (jobspec.resources, jobspec.tasks, jobspec.version) = (sized.resources, sized.tasks, sized.version);
        jobspec.attributes.system.duration.get_or_insert(0.0);
        Ok(())
    }

    /// A jobspec with these resources, whose tasks run `command`.
    fn jobspec(self, command: Vec<ByteString>) -> Result<Jobspec, RequestError> {
        let fail = |why: &str| Err(RequestError::Size(why.to_owned()));
        match self {
            JobSize::Slots(Slots { count, nodes, .. }) if count < nodes => {
                fail(&format!("{count} tasks or slots cannot be spread over {nodes} nodes"))
            }
            JobSize::Slots(Slots {
                nodes: 0,
                exclusive: true,
                ..
            }) => fail("exclusive needs a number of nodes"),
            JobSize::Slots(Slots {
                nodes: 0,
                memory_per_node: 1..,
                ..
            }) => fail("memory per node needs a number of nodes"),
            JobSize::Slots(slots) => Ok(Jobspec::from_command(command, slots)),
            JobSize::Resources { resources, tasks } => {
                let mut jobspec = Jobspec::from_resources(&command, resources);
                match (&mut jobspec.tasks[..], tasks) {
                    ([], _) => return fail("tasks need a slot to run in, as in slot=2/node"),
                    ([task], Some(total)) => task.count = TaskCount::Total(total),
                    (_, Some(_)) => return fail("a number of tasks cannot be shared among slots of several kinds"),
                    (_, None) => {}
                }
                Ok(jobspec)
            }
        }
    }
}

/// Sets the value at a dotted key. Each level above it is created, or is replaced if it is no object.
fn set(object: &mut Object, key: &str, value: impl Into<Value>) {
    let Some((name, below)) = key.split_once('.') else {
        object.insert(key.to_owned(), value.into());
        return;
    };
    let entry = object.entry(name).or_insert(Value::Null);
    let mut inner = if let Value::Object(inner) = entry.take() {
        inner
    } else {
        Object::new()
    };
    set(&mut inner, below, value);
    *entry = inner.into();
}

/// The path of an attribute from the jobspec's `attributes`. A key is under `system` unless it says otherwise.
fn attribute_path(key: &str) -> String {
    match key.strip_prefix('.').or_else(|| key.strip_prefix("attributes.")) {
        Some(path) => path.to_owned(),
        None if key.starts_with("system.") || key.starts_with("user.") => key.to_owned(),
        None => format!("system.{key}"),
    }
}
