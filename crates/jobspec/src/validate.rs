// SPDX-License-Identifier: MPL-2.0
//! The rules of RFC 14 and RFC 25 that the types alone do not enforce.
//!
//! As in flux-core, version 1 is not held to the four shapes of RFC 25. Whether the resources exist is for the
//! scheduler to say.

use std::collections::BTreeMap;

use ferroflux_format::peer_settings::{self, SettingKind, Treatment};
use serde_json::Value;

use crate::{Jobspec, JobspecError, Resource, System, Task, TaskCount, files};

/// These two keep a jobspec, wrapped in any message, within the 128 levels that JSON parsers accept.
pub(crate) const MAX_RESOURCE_DEPTH: usize = 32;
const MAX_VALUE_DEPTH: usize = 64;
/// Bounds the work of everything that walks a request.
const MAX_VERTICES: usize = 4096;

/// System attributes that other parts of Flux define, and that are carried without a warning.
const RECOGNIZED_ELSEWHERE: [&str; 3] = ["preemptible-after", "scheduler", "batch"];

type VerticesByLabel<'a> = BTreeMap<&'a str, &'a Resource>;

impl Jobspec {
    /// Checks the whole jobspec. The error names the first field that is wrong.
    pub fn validate(&self) -> Result<(), JobspecError> {
        // Fluxion's examples have 9999. Any other number may one day name a format that means something else.
        if ![1, Jobspec::GENERAL_VERSION, 9999].contains(&self.version) {
            return Err(JobspecError::at(
                "version",
                "expected 1 (RFC 25), or 999 for all of RFC 14",
            ));
        }
        let labels = check_resources(&self.resources)?;
        if self.tasks.is_empty() || self.tasks.len() > MAX_VERTICES {
            return Err(JobspecError::at(
                "tasks",
                format_args!("expected from 1 to {MAX_VERTICES} tasks"),
            ));
        }
        for (index, task) in self.tasks.iter().enumerate() {
            check_task(task, &labels)
                .map_err(|(field, why)| JobspecError::at(format!("tasks[{index}].{field}"), why))?;
        }
        check_system(&self.attributes.system, self.version)?;
        self.check_depth()
    }

    /// Warnings about settings that are allowed but have no effect. RFC 14 forbids refusing an unknown system attribute.
    pub fn warnings(&self) -> Vec<String> {
        let unknown = self
            .attributes
            .system
            .unknown
            .keys()
            .filter(|key| !RECOGNIZED_ELSEWHERE.contains(&key.as_str()));
        let mut warnings: Vec<_> = unknown
            .map(|key| format!("the system attribute {key:?} is unknown and has no effect"))
            .collect();
        let system = &self.attributes.system;
        for (key, is_set) in [
            ("retry-delay", system.retry_delay.is_some()),
            ("retry-on", system.retry_on.is_some()),
            ("retry-grow", system.retry_grow.is_some()),
        ] {
            if is_set && system.retry.is_none() {
                warnings.push(format!("{key} has no effect without retry"));
            }
        }
        if system.retry_grow.is_some_and(|growth| growth.memory.is_some())
            && !Resource::walk(&self.resources).any(|vertex| vertex.kind == Resource::MEMORY)
        {
            warnings.push("retry-grow has no memory to grow: ask for some, as with --mem".to_owned());
        }
        if let Some(options) = peer_settings::separate(SettingKind::ShellOption, &self.attributes.system.shell.options)
        {
            warnings.extend(
                options
                    .with(Treatment::Warn)
                    .map(|option| format!("shell option {option}")),
            );
        }
        warnings
    }

    fn check_depth(&self) -> Result<(), JobspecError> {
        let system = &self.attributes.system;
        let free_form = [&self.attributes.user, &system.unknown, &system.exec, &system.job.other]
            .into_iter()
            .chain([&system.shell.options, &system.shell.other])
            .chain(system.dependencies.iter().map(|dependency| &dependency.options))
            .chain(self.tasks.iter().map(|task| &task.attributes.other));
        match free_form.flatten().find(|(_, value)| is_deeper(value, MAX_VALUE_DEPTH)) {
            Some((key, _)) => Err(JobspecError::at(
                "attributes",
                format_args!("the value of {key:?} is nested more than {MAX_VALUE_DEPTH} deep"),
            )),
            None => Ok(()),
        }
    }
}

fn is_deeper(value: &Value, limit: usize) -> bool {
    let child_is_deeper = |child| limit == 0 || is_deeper(child, limit - 1);
    match value {
        Value::Array(items) => items.iter().any(child_is_deeper),
        Value::Object(members) => members.values().any(child_is_deeper),
        _ => false,
    }
}

/// Checks a request, and returns its labelled vertices.
pub(crate) fn check_resources(resources: &[Resource]) -> Result<VerticesByLabel<'_>, JobspecError> {
    if resources.is_empty() || Resource::walk(resources).nth(MAX_VERTICES).is_some() {
        return Err(JobspecError::at(
            "resources",
            format_args!("expected from 1 to {MAX_VERTICES} resources"),
        ));
    }
    let mut labels = VerticesByLabel::new();
    check_vertices(resources, 1, &mut labels)
        .map_err(|(path, why)| JobspecError::at(format!("resources{path}"), why))?;
    Ok(labels)
}

/// The error is a path below the list, and what is wrong there.
fn check_vertices<'a>(
    vertices: &'a [Resource],
    depth: usize,
    labels: &mut VerticesByLabel<'a>,
) -> Result<(), (String, String)> {
    for (index, vertex) in vertices.iter().enumerate() {
        let fail = |field: &str, why: String| Err((format!("[{index}].{field}"), why));
        match &vertex.label {
            _ if vertex.kind.is_empty() => return fail("type", "expected the name of a type of resource".into()),
            _ if vertex.count.min() == 0 => return fail("count", "a count must be at least 1".into()),
            _ if vertex.is_slot() && vertex.with.is_empty() => {
                return fail("with", "a slot must hold resources".into());
            }
            None if vertex.is_slot() => return fail("label", "a slot needs a label".into()),
            Some(label) if labels.insert(label, vertex).is_some() => {
                return fail("label", format!("the label {label:?} is used twice"));
            }
            _ if depth == MAX_RESOURCE_DEPTH && !vertex.with.is_empty() => {
                return fail(
                    "with",
                    format!("resources are nested more than {MAX_RESOURCE_DEPTH} deep"),
                );
            }
            _ => check_vertices(&vertex.with, depth + 1, labels)
                .or_else(|(path, why)| fail(&format!("with{path}"), why))?,
        }
    }
    Ok(())
}

/// The error is a field of the task, and what is wrong there.
fn check_task(task: &Task, labels: &VerticesByLabel) -> Result<(), (&'static str, String)> {
    if task.command.first().is_none_or(|program| program.as_str().is_empty()) {
        return Err(("command", "expected a program and its arguments".into()));
    }
    if task.command.iter().any(|argument| argument.as_str().contains('\0')) {
        return Err(("command", "an argument cannot contain NUL".into()));
    }
    let Some(slot) = labels.get(task.slot.as_str()).filter(|vertex| vertex.is_slot()) else {
        if let Some(Resource { kind, .. }) = labels.get(task.slot.as_str()) {
            return Err((
                "slot",
                format!(
                    "no slot has the label {:?}: its type is {kind:?}, not \"slot\"",
                    task.slot
                ),
            ));
        }
        let slots: Vec<_> = labels
            .iter()
            .filter(|(_, vertex)| vertex.is_slot())
            .map(|(label, _)| label)
            .collect();
        return Err((
            "slot",
            format!("no slot has the label {:?}; the slots are {slots:?}", task.slot),
        ));
    };
    match &task.count {
        TaskCount::PerResource { kind, .. } if !Resource::walk(&slot.with).any(|vertex| vertex.kind == *kind) => Err((
            "count.per_resource.type",
            format!("the slot {:?} holds no {kind:?}", task.slot),
        )),
        _ => Ok(()),
    }
}

/// Checks the attributes that are a number of seconds.
pub(crate) fn check_seconds(system: &System) -> Result<(), JobspecError> {
    let is_bad = |seconds: Option<f64>| seconds.is_some_and(|seconds| !(seconds.is_finite() && seconds >= 0.0));
    if is_bad(system.duration) {
        return Err(JobspecError::at(
            "attributes.system.duration",
            "expected 0 or more seconds; 0 means no limit",
        ));
    }
    if is_bad(system.retry_delay) {
        return Err(JobspecError::at(
            "attributes.system.retry-delay",
            "expected a finite number of seconds, 0 or more",
        ));
    }
    Ok(())
}

fn check_system(system: &System, version: u32) -> Result<(), JobspecError> {
    let fail = |field: &str, why: &str| Err(JobspecError::at(format_args!("attributes.system.{field}"), why));
    if system.duration.is_none() && version == 1 {
        return fail("duration", "version 1 needs a duration in seconds; 0 means no limit");
    }
    check_seconds(system)?;
    if system.retry.is_some_and(|retries| retries > 0) && system.requeue == Some(false) {
        return fail(
            "requeue",
            "retry implies requeue, so it cannot be turned off for a job with retries",
        );
    }
    if system
        .cwd
        .as_ref()
        .is_some_and(|cwd| !cwd.as_str().starts_with('/') || cwd.as_str().contains('\0'))
    {
        return fail("cwd", "expected an absolute path");
    }
    if let Some(index) = system
        .dependencies
        .iter()
        .position(|dependency| dependency.scheme.is_empty())
    {
        return fail(
            &format!("dependencies[{index}].scheme"),
            "expected the name of a scheme",
        );
    }
    for path in system.files.keys() {
        if let Err(error) = files::check(&system.files, path) {
            return fail(&format!("files.{path:?}"), &error.to_string());
        }
    }
    Ok(())
}
