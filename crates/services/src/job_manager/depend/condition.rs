// SPDX-License-Identifier: MPL-2.0
//! The things that a job can wait for, and how a jobspec's dependencies translate into them (RFC 26).
//!
//! A condition's text is the description in its `dependency-add` event, so a restart reads it back from there.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use ferroflux_format::{ArrayId, JobId, JobSelector, Timestamp};
use ferroflux_job::Outcome;
use ferroflux_jobspec::Dependency;
use ferroflux_wire::Error;

use crate::job_manager::history::FurthestStage;

/// The built-in schemes.
pub const SCHEMES: [&str; 11] = [
    "after",
    "afterstart",
    "afterany",
    "afterok",
    "afternotok",
    "afterexcept",
    "aftercorr",
    "begin-time",
    "singleton",
    "string",
    "fluid",
];

/// The start or the kind of end of another job that a dependency waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AwaitedStep {
    Start,
    Finish,
    Success,
    Failure,
    Except,
}

impl AwaitedStep {
    const NAMES: [(AwaitedStep, &str); 5] = [
        (AwaitedStep::Start, "after-start"),
        (AwaitedStep::Finish, "after-finish"),
        (AwaitedStep::Success, "after-success"),
        (AwaitedStep::Failure, "after-failure"),
        (AwaitedStep::Except, "after-except"),
    ];

    /// Whether a job has reached the step, given how far it came and, if it is inactive, its outcome. An error says why
    /// it never will. As with `||` in a shell, a job that never ran has not failed.
    pub fn evaluate(self, reach: FurthestStage, outcome: Option<&Outcome>) -> Result<bool, &'static str> {
        match (self, outcome) {
            (AwaitedStep::Start, _) if reach == FurthestStage::Started => Ok(true),
            (_, None) => Ok(false),
            (AwaitedStep::Finish, _) => Ok(true),
            (AwaitedStep::Start, _) => Err("ended without starting"),
            _ if reach == FurthestStage::Queued => Err("ended without running"),
            (AwaitedStep::Success, Some(outcome)) if !outcome.is_success() => Err("did not complete successfully"),
            (AwaitedStep::Failure, Some(outcome)) if outcome.is_success() => Err("completed successfully"),
            (AwaitedStep::Except, Some(outcome)) if outcome.exception.is_none() => Err("ended with no fatal exception"),
            _ => Ok(true),
        }
    }
}

/// Whether a name connects the jobs of one user or of all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum NameScope {
    User,
    Global,
}

/// A name of the `string` or `fluid` scheme, with the scheme in front: `string=NAME`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(pub NameScope, pub Arc<str>);

/// Whether a scheme is forbidden to plug-ins, because its descriptions could be mistaken for those of a built-in one.
pub fn is_reserved(scheme: &str) -> bool {
    SCHEMES.contains(&scheme) || scheme.contains('=') || Condition::parse(&format!("{scheme}=0")).is_some()
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    After(AwaitedStep, JobId),
    AfterArray(AwaitedStep, ArrayId),
    BeginTime(Timestamp),
    /// Every other active job of the same user and name is also waiting for `singleton`.
    Singleton,
    /// No earlier job that has this name as `out` is active.
    Writers(Name),
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Condition::After(trigger, id) => write!(f, "{}={id}", AwaitedStep::NAMES[*trigger as usize].1),
            Condition::AfterArray(trigger, id) => write!(f, "{}={id}", AwaitedStep::NAMES[*trigger as usize].1),
            Condition::BeginTime(time) => write!(f, "begin-time={time}"),
            Condition::Singleton => f.write_str("singleton"),
            Condition::Writers(Name(NameScope::User, name)) => f.write_str(name),
            Condition::Writers(Name(NameScope::Global, name)) => write!(f, "global-{name}"),
        }
    }
}

impl Condition {
    /// Reads a description, if it is that of a built-in scheme.
    pub fn parse(description: &str) -> Option<Condition> {
        let (kind, value) = description.split_once('=').unwrap_or((description, ""));
        Some(match kind {
            "begin-time" => Condition::BeginTime(Timestamp::from_secs_f64(value.parse().ok()?)),
            "singleton" => Condition::Singleton,
            "string" | "fluid" => Condition::Writers(Name(NameScope::User, description.into())),
            "global-string" | "global-fluid" => {
                Condition::Writers(Name(NameScope::Global, description.strip_prefix("global-")?.into()))
            }
            _ => {
                let trigger = AwaitedStep::NAMES.iter().find(|(_, name)| *name == kind)?.0;
                match value.parse().ok()? {
                    JobSelector::Job(id) => Condition::After(trigger, id),
                    JobSelector::ArrayOf(id) => Condition::AfterArray(trigger, ArrayId(id)),
                }
            }
        })
    }
}

/// A job's dependencies, translated.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// The conditions that it waits for.
    pub conditions: Vec<Condition>,
    /// The jobs that it names as `@ID`. They become conditions once their arrays have been looked up.
    pub on_arrays: Vec<(AwaitedStep, JobId)>,
    /// The jobs that it names in the `aftercorr` scheme, likewise.
    pub corresponding: Vec<JobId>,
    /// The names by which later jobs wait for it.
    pub outs: Vec<Name>,
    /// The dependencies that plug-ins decide, by description.
    pub outside: BTreeMap<Arc<str>, Dependency>,
    /// The jobs that it names in the `fluid` scheme.
    pub fluids: Vec<(NameScope, JobId)>,
}

impl Plan {
    /// The plan of a job that has been accepted, so that each of its dependencies is known to be valid.
    pub fn of_accepted(dependencies: &[Dependency]) -> Plan {
        let mut plan = Plan::default();
        for dependency in dependencies {
            let _ = plan.add(dependency);
        }
        plan
    }

    /// The descriptions for the job's `dependency-add` events.
    pub fn descriptions(&self) -> impl Iterator<Item = Arc<str>> {
        self.conditions
            .iter()
            .map(|condition| condition.to_string().into())
            .chain(self.outside.keys().cloned())
    }

    pub fn add(&mut self, dependency: &Dependency) -> Result<(), Error> {
        let Dependency { scheme, value, options } = dependency;
        if !SCHEMES.contains(&scheme.as_str()) {
            let description = format!("{scheme}={value}").into();
            return match self.outside.insert(description, dependency.clone()) {
                Some(earlier) if earlier != *dependency => {
                    Err(Error::invalid("it is given twice, with different options"))
                }
                _ => Ok(()),
            };
        }
        let known: &[&str] = if matches!(scheme.as_str(), "string" | "fluid") {
            &["type", "scope"]
        } else {
            &[]
        };
        if let Some(key) = options.keys().find(|key| !known.contains(&key.as_str())) {
            return Err(Error::invalid(format_args!("there is no option {key:?}")));
        }
        let condition = match scheme.as_str() {
            "after" | "afterstart" => return self.add_after(AwaitedStep::Start, dependency),
            "afterany" => return self.add_after(AwaitedStep::Finish, dependency),
            "afterok" => return self.add_after(AwaitedStep::Success, dependency),
            "afternotok" => return self.add_after(AwaitedStep::Failure, dependency),
            "afterexcept" => return self.add_after(AwaitedStep::Except, dependency),
            "aftercorr" => {
                self.corresponding
                    .extend(targets(dependency)?.into_iter().map(JobSelector::id));
                return Ok(());
            }
            "singleton" if value.is_empty() => Condition::Singleton,
            "singleton" => return Err(Error::invalid("it takes no value: give the name with --job-name")),
            "begin-time" => match value.parse::<f64>() {
                Ok(seconds) if seconds.is_finite() && seconds >= 0.0 => {
                    Condition::BeginTime(Timestamp::from_secs_f64(seconds))
                }
                _ => {
                    return Err(Error::invalid(format_args!(
                        "expected seconds since the epoch, not {value:?}"
                    )));
                }
            },
            _ => return self.add_named(dependency),
        };
        self.conditions.push(condition);
        Ok(())
    }

    fn add_after(&mut self, trigger: AwaitedStep, dependency: &Dependency) -> Result<(), Error> {
        for target in targets(dependency)? {
            match target {
                JobSelector::Job(id) => self.conditions.push(Condition::After(trigger, id)),
                JobSelector::ArrayOf(id) => self.on_arrays.push((trigger, id)),
            }
        }
        Ok(())
    }

    /// Adds a `string` or `fluid` dependency. It links two jobs if they have the same user, or if both use the global
    /// scope.
    fn add_named(&mut self, dependency: &Dependency) -> Result<(), Error> {
        let (waits, is_awaited) = match dependency.option("type") {
            Some("in") => (true, false),
            Some("out") => (false, true),
            Some("inout") => (true, true),
            _ => return Err(Error::invalid("its type must be in, out or inout")),
        };
        let scopes: &[NameScope] = match dependency.option("scope") {
            Some("user") => &[NameScope::User],
            Some("global") => &[NameScope::Global, NameScope::User],
            _ => return Err(Error::invalid("its scope must be user or global")),
        };
        let name: Arc<str> = if dependency.scheme == "fluid" {
            let id: JobId = dependency.value.parse().map_err(Error::invalid)?;
            self.fluids.push((scopes[0], id));
            // A job's id counts as one of its `out` names, so `in` waits for that job to finish.
            self.conditions
                .extend(waits.then_some(Condition::After(AwaitedStep::Finish, id)));
            format!("fluid={id}").into()
        } else if dependency.value.is_empty() {
            return Err(Error::invalid("its name is empty"));
        } else {
            format!("string={}", dependency.value).into()
        };
        for name in scopes.iter().map(|&scope| Name(scope, name.clone())) {
            self.conditions.extend(waits.then(|| Condition::Writers(name.clone())));
            self.outs.extend(is_awaited.then_some(name));
        }
        Ok(())
    }
}

/// The jobs and arrays that a dependency lists.
fn targets(dependency: &Dependency) -> Result<Vec<JobSelector>, Error> {
    let each = dependency.split_list().into_iter();
    each.map(|one| one.value.parse().map_err(Error::invalid)).collect()
}

#[cfg(test)]
mod tests {
    use ferroflux_job::{Exception, WaitStatus};

    use super::*;

    fn plan(text: &str) -> Result<Plan, Error> {
        let mut plan = Plan::default();
        plan.add(&text.parse().unwrap()).map(|()| plan)
    }

    #[test]
    fn every_condition_is_read_back_from_its_description() {
        let named = [
            "string:a=b?scope=global",
            "fluid:9?type=inout&scope=global",
            "singleton",
            "begin-time:17.25",
        ];
        let simple = SCHEMES
            .iter()
            .filter(|scheme| scheme.starts_with("after") && **scheme != "aftercorr")
            .map(|scheme| format!("{scheme}:7"));
        for text in simple.chain(named.map(String::from)) {
            let conditions = plan(&text).unwrap().conditions;
            assert!(!conditions.is_empty(), "{text}");
            for condition in conditions {
                assert_eq!(Condition::parse(&condition.to_string()), Some(condition));
            }
        }
        let on_array = Condition::AfterArray(AwaitedStep::Success, ArrayId(JobId(7)));
        assert_eq!(Condition::parse(&on_array.to_string()), Some(on_array));
        assert_eq!(Condition::parse("licence=matlab"), None);
    }

    #[test]
    fn a_malformed_dependency_is_refused_with_the_cause() {
        for (text, cause) in [
            ("afterok:soon", "soon"),
            ("afterok:7::8", "invalid job id \"\""),
            ("afterok:7?type=in", "no option \"type\""),
            ("begin-time:inf", "seconds since the epoch"),
            ("string:a?type=up", "in, out or inout"),
            ("string:a?scope=all", "user or global"),
        ] {
            assert!(plan(text).unwrap_err().text.contains(cause), "{text}");
        }
    }

    #[test]
    fn each_trigger_is_met_by_its_own_endings() {
        let ended = |status: Option<i32>, exception: bool| Outcome {
            status: status.map(WaitStatus),
            exception: exception.then(|| Arc::new(Exception::fatal("cancel", ""))),
        };
        let verdicts = |reach, outcome: Option<Outcome>| {
            let symbol = |verdict: Result<bool, _>| verdict.map_or('x', |met| if met { 'y' } else { '.' });
            String::from_iter(AwaitedStep::NAMES.map(|(trigger, _)| symbol(trigger.evaluate(reach, outcome.as_ref()))))
        };
        assert_eq!(verdicts(FurthestStage::Allocated, None), ".....");
        assert_eq!(verdicts(FurthestStage::Started, None), "y....");
        assert_eq!(verdicts(FurthestStage::Started, Some(ended(Some(0), false))), "yyyxx");
        assert_eq!(verdicts(FurthestStage::Started, Some(ended(Some(256), false))), "yyxyx");
        assert_eq!(verdicts(FurthestStage::Allocated, Some(ended(None, true))), "xyxyy");
        assert_eq!(verdicts(FurthestStage::Queued, Some(ended(None, true))), "xyxxx");
    }
}
