// SPDX-License-Identifier: MPL-2.0
//! Constraints on jobs: the syntax of RFC 31 with the operators of RFC 43.
//!
//! The size of a constraint is bounded, so the time to match one job is too.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::str::FromStr;

use ferroflux_format::{Hostlist, Idset, Timestamp, UserId};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::{Value, json};

use super::JobInfo;
use ferroflux_job::{JobResult, State, StateSet};

/// The most operators in one constraint.
const MAX_OPERATORS: usize = 1024;
/// The most hosts that a constraint may name.
const MAX_HOSTS: usize = 1 << 18;

/// A set of job results, which messages carry as the sum of their numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResultSet(pub u32);

impl ResultSet {
    /// Every result.
    pub const ALL: Self = Self(15);

    /// Whether `result` is in the set.
    pub fn contains(self, result: JobResult) -> bool {
        self.0 & u32::from(result) != 0
    }
}

impl FromIterator<JobResult> for ResultSet {
    fn from_iter<I: IntoIterator<Item = JobResult>>(results: I) -> Self {
        ResultSet(results.into_iter().fold(0, |set, result| set | u32::from(result)))
    }
}

/// One of a job's times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// `t_submit`.
    Submit,
    /// `t_depend`.
    Depend,
    /// `t_run`.
    Run,
    /// `t_cleanup`.
    Cleanup,
    /// `t_inactive`.
    Inactive,
}

impl Moment {
    const NAMES: [(&str, Moment); 5] = [
        ("t_submit", Moment::Submit),
        ("t_depend", Moment::Depend),
        ("t_run", Moment::Run),
        ("t_cleanup", Moment::Cleanup),
        ("t_inactive", Moment::Inactive),
    ];

    fn of(self, job: &JobInfo) -> Option<Timestamp> {
        match self {
            Moment::Submit => Some(job.t_submit),
            Moment::Depend => job.t_depend,
            // A job that waits to run again has started before, and counts by its latest start.
            Moment::Run => job.t_run.or_else(|| Some(job.past_attempts.last()?.t_run)),
            Moment::Cleanup => job.t_cleanup,
            Moment::Inactive => job.t_inactive,
        }
    }
}

/// How a job's time must compare with a given one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    /// `<=`.
    AtOrBefore,
    /// `>=`.
    AtOrAfter,
    /// `<`.
    Before,
    /// `>`.
    After,
}

impl Comparison {
    const SIGNS: [(&str, Comparison); 4] = [
        ("<=", Self::AtOrBefore),
        (">=", Self::AtOrAfter),
        ("<", Self::Before),
        (">", Self::After),
    ];
}

/// A condition on a job. The default matches every job.
#[derive(Clone, Debug, PartialEq)]
pub enum JobConstraint {
    /// One of these users submitted it.
    Users(BTreeSet<UserId>),
    /// It has one of these names.
    Names(BTreeSet<String>),
    /// It is in one of these queues.
    Queues(BTreeSet<String>),
    /// It is in one of these states.
    States(StateSet),
    /// It is inactive, with one of these results.
    Results(ResultSet),
    /// It was given one of these hosts.
    Hosts(BTreeSet<String>),
    /// It was given one of these ranks.
    Ranks(Idset),
    /// It has this time, and the comparison with the given time holds.
    Time(Moment, Comparison, Timestamp),
    /// All of these hold.
    And(Vec<JobConstraint>),
    /// One of these holds, or there are none.
    Or(Vec<JobConstraint>),
    /// Not all of these hold.
    Not(Vec<JobConstraint>),
}

impl Default for JobConstraint {
    fn default() -> Self {
        JobConstraint::And(Vec::new())
    }
}

impl JobConstraint {
    /// Matches the jobs that were given one of `hosts`. Fails, with the cause, if they are too many.
    pub fn hosts(hosts: &Hostlist) -> Result<Self, String> {
        let mut room = MAX_HOSTS;
        expand(hosts, &mut room).map(|hosts| Self::Hosts(hosts.collect()))
    }

    /// Whether `job` meets the condition.
    pub fn matches(&self, job: &JobInfo) -> bool {
        match self {
            Self::Users(users) => users.contains(&job.userid),
            Self::Names(names) => job.name.as_ref().is_some_and(|name| names.contains(name)),
            Self::Queues(queues) => job.queue.as_ref().is_some_and(|queue| queues.contains(queue)),
            Self::States(states) => states.contains(job.state),
            Self::Results(results) => job.result.is_some_and(|result| results.contains(result)),
            Self::Hosts(hosts) => {
                parsed::<Hostlist>(&job.nodelist).is_some_and(|given| given.iter().any(|host| hosts.contains(&host)))
            }
            Self::Ranks(ranks) => {
                parsed::<Idset>(&job.ranks).is_some_and(|given| !given.intersection(ranks).is_empty())
            }
            Self::Time(moment, comparison, limit) => moment.of(job).is_some_and(|time| match comparison {
                Comparison::AtOrBefore => time <= *limit,
                Comparison::AtOrAfter => time >= *limit,
                Comparison::Before => time < *limit,
                Comparison::After => time > *limit,
            }),
            Self::And(terms) => terms.iter().all(|term| term.matches(job)),
            Self::Or(terms) => terms.is_empty() || terms.iter().any(|term| term.matches(job)),
            Self::Not(terms) => !terms.iter().all(|term| term.matches(job)),
        }
    }

    /// False only if no job in `state` with `result` can match, so that a search can skip all such jobs.
    pub fn may_match(&self, state: State, result: Option<JobResult>) -> bool {
        self.decided_by_state(state, result) != Some(false)
    }

    /// The outcome for every job in `state` with `result`, if that is enough to tell.
    fn decided_by_state(&self, state: State, result: Option<JobResult>) -> Option<bool> {
        // One true term decides an `or`, and one false term an `and`.
        let combined = |terms: &[Self], decisive: bool| {
            let mut outcome = Some(!decisive);
            for term in terms {
                match term.decided_by_state(state, result) {
                    Some(known) if known == decisive => return Some(decisive),
                    Some(_) => {}
                    None => outcome = None,
                }
            }
            outcome
        };
        match self {
            Self::States(states) => Some(states.contains(state)),
            Self::Results(results) => Some(result.is_some_and(|result| results.contains(result))),
            Self::Hosts(_) | Self::Ranks(_) if state.is_pending() => Some(false),
            Self::Or(terms) if !terms.is_empty() => combined(terms, true),
            Self::And(terms) => combined(terms, false),
            Self::Not(terms) => combined(terms, false).map(|all| !all),
            _ => None,
        }
    }

    /// The user whose jobs alone can match, if the constraint names exactly one.
    pub fn sole_user(&self) -> Option<UserId> {
        match self {
            Self::Users(users) if users.len() == 1 => users.first().copied(),
            Self::And(terms) => terms.iter().find_map(Self::sole_user),
            _ => None,
        }
    }

    fn to_json(&self) -> Value {
        match self {
            Self::Users(users) => json!({"userid": users}),
            Self::Names(names) => json!({"name": names}),
            Self::Queues(queues) => json!({"queue": queues}),
            Self::States(states) => json!({"states": [states]}),
            Self::Results(results) => json!({"results": [results.0]}),
            Self::Hosts(hosts) => json!({"hostlist": hosts}),
            Self::Ranks(ranks) => json!({"ranks": [ranks]}),
            Self::Time(moment, comparison, limit) => {
                json!({name_of(&Moment::NAMES, moment): [format!("{}{limit}", name_of(&Comparison::SIGNS, comparison))]})
            }
            Self::And(terms) => json!({"and": terms}),
            Self::Or(terms) => json!({"or": terms}),
            Self::Not(terms) => json!({"not": terms}),
        }
    }
}

fn parsed<T: FromStr>(text: &Option<String>) -> Option<T> {
    text.as_ref()?.parse().ok()
}

fn name_of<T: PartialEq>(names: &[(&'static str, T)], wanted: &T) -> &'static str {
    names
        .iter()
        .find(|(_, item)| item == wanted)
        .map_or("", |(name, _)| name)
}

fn expand<'a>(hosts: &'a Hostlist, room: &mut usize) -> Result<impl Iterator<Item = String> + use<'a>, String> {
    *room = room
        .checked_sub(hosts.len())
        .ok_or_else(|| format!("it names more than {MAX_HOSTS} hosts"))?;
    Ok(hosts.iter())
}

/// Reads a constraint, and enforces the limits on its size.
struct Parser {
    operators_left: usize,
    hosts_left: usize,
}

impl Parser {
    fn constraint(&mut self, json: &Value) -> Result<JobConstraint, String> {
        let left = self.operators_left.checked_sub(1);
        self.operators_left = left.ok_or_else(|| format!("it has more than {MAX_OPERATORS} operators"))?;
        let mut members = json.as_object().ok_or("a constraint must be an object")?.iter();
        match (members.next(), members.next()) {
            (None, _) => Ok(JobConstraint::default()),
            (Some((operator, Value::Array(values))), None) => self
                .operation(operator, values)
                .map_err(|cause| format!("{operator}: {cause}")),
            _ => Err("a constraint must have one operator, with an array of values".into()),
        }
    }

    fn operation(&mut self, operator: &str, values: &[Value]) -> Result<JobConstraint, String> {
        let mut terms = || {
            values
                .iter()
                .map(|value| self.constraint(value))
                .collect::<Result<_, _>>()
        };
        Ok(match operator {
            "and" => JobConstraint::And(terms()?),
            "or" => JobConstraint::Or(terms()?),
            "not" => JobConstraint::Not(terms()?),
            "userid" => match values.iter().map(user).collect::<Result<BTreeSet<_>, _>>()? {
                users if users.contains(&UserId::UNKNOWN) => JobConstraint::default(),
                users => JobConstraint::Users(users),
            },
            "name" => JobConstraint::Names(values.iter().map(text).collect::<Result<_, _>>()?),
            "queue" => JobConstraint::Queues(values.iter().map(text).collect::<Result<_, _>>()?),
            "states" => JobConstraint::States(StateSet(mask(values, 127, |states: StateSet| states.0)?)),
            "results" => JobConstraint::Results(ResultSet(mask::<JobResult>(values, ResultSet::ALL.0, u32::from)?)),
            "ranks" => JobConstraint::Ranks(values.iter().try_fold(Idset::default(), |ranks, value| {
                text(value).map(|more| ranks.union(&more))
            })?),
            "hostlist" => {
                let mut hosts = BTreeSet::new();
                for value in values {
                    hosts.extend(expand(&text(value)?, &mut self.hosts_left)?);
                }
                JobConstraint::Hosts(hosts)
            }
            _ => match Moment::NAMES.iter().find(|(name, _)| *name == operator) {
                Some(&(_, moment)) => time(moment, values)?,
                None => return Err("there is no such operator".into()),
            },
        })
    }
}

fn text<T: FromStr<Err: Display>>(value: &Value) -> Result<T, String> {
    value
        .as_str()
        .ok_or_else(|| format!("{value} is not a string"))?
        .parse()
        .map_err(|error: T::Err| error.to_string())
}

fn user(value: &Value) -> Result<UserId, String> {
    match value.as_i64() {
        Some(-1) => Some(UserId::UNKNOWN),
        number => number.and_then(|number| number.try_into().ok()).map(UserId),
    }
    .ok_or_else(|| format!("{value} is not a user id"))
}

/// The union of `values`, each a sum of the bits in `all`, or a name.
fn mask<T: FromStr<Err: Display>>(values: &[Value], all: u32, bits_of: impl Fn(T) -> u32) -> Result<u32, String> {
    values.iter().try_fold(0, |mask, value| match value.as_u64() {
        Some(bits) if bits & !u64::from(all) == 0 => Ok(mask | bits as u32),
        Some(bits) => Err(format!("{bits} has bits that stand for nothing")),
        None => Ok(mask | bits_of(text(value)?)),
    })
}

fn time(moment: Moment, values: &[Value]) -> Result<JobConstraint, String> {
    let read = |text: &str| {
        let (limit, comparison) = Comparison::SIGNS
            .iter()
            .find_map(|(sign, it)| Some((text.strip_prefix(sign)?, *it)))?;
        let seconds = limit.trim().parse().ok().filter(|seconds| *seconds >= 0.0)?;
        Some(JobConstraint::Time(
            moment,
            comparison,
            Timestamp::from_secs_f64(seconds),
        ))
    };
    match values {
        [Value::String(text)] => read(text),
        _ => None,
    }
    .ok_or_else(|| "expected one string of <, <=, > or >= and seconds since the epoch".into())
}

impl Serialize for JobConstraint {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_json().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for JobConstraint {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Some(json) = Option::<Value>::deserialize(deserializer)? else {
            return Ok(Self::default());
        };
        let mut parser = Parser {
            operators_left: MAX_OPERATORS,
            hosts_left: MAX_HOSTS,
        };
        parser
            .constraint(&json)
            .map_err(|cause| de::Error::custom(format_args!("invalid constraint: {cause}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn constraint(json: &str) -> JobConstraint {
        serde_json::from_str(json).unwrap()
    }

    #[test]
    fn every_operator_matches_and_survives_a_round_trip() {
        let job: JobInfo = serde_json::from_str(
            r#"{"id":1,"userid":42,"state":64,"result":2,"name":"a","t_submit":10,"ranks":"2-3","nodelist":"n[2-3]"}"#,
        )
        .unwrap();
        for (json, expected) in [
            ("{}", true),
            (r#"{"userid":[41,42]}"#, true),
            (r#"{"userid":[-1]}"#, true),
            (r#"{"name":["b"]}"#, false),
            (r#"{"not":[{"queue":["q"]}]}"#, true),
            (r#"{"states":["pending",16]}"#, false),
            (r#"{"results":["failed"]}"#, true),
            (r#"{"hostlist":["m1","n[3-9]"]}"#, true),
            (r#"{"ranks":["0-1","4"]}"#, false),
            (r#"{"t_submit":[">=10"]}"#, true),
            (r#"{"t_submit":[">10.0"]}"#, false),
            (r#"{"t_run":["<99"]}"#, false),
            (
                r#"{"and":[{"name":["a"]},{"or":[{"results":[1]},{"userid":[42]}]}]}"#,
                true,
            ),
            (r#"{"or":[]}"#, true),
            (r#"{"not":[]}"#, false),
        ] {
            let parsed = constraint(json);
            assert_eq!(parsed.matches(&job), expected, "{json}");
            assert!(!expected || parsed.may_match(job.state, job.result), "{json}");
            assert_eq!(constraint(&serde_json::to_string(&parsed).unwrap()), parsed, "{json}");
        }
    }

    #[test]
    fn states_that_cannot_match_are_known_beforehand() {
        let mine = constraint(r#"{"and":[{"userid":[7]},{"or":[{"states":["run"]},{"results":["timeout"]}]}]}"#);
        assert!(mine.may_match(State::Run, None) && mine.may_match(State::Inactive, Some(JobResult::Timeout)));
        assert!(!mine.may_match(State::Sched, None) && !mine.may_match(State::Inactive, Some(JobResult::Failed)));
        assert_eq!(mine.sole_user(), Some(UserId(7)));
        assert!(!constraint(r#"{"not":[{"states":["inactive"]}]}"#).may_match(State::Inactive, None));
    }

    #[test]
    fn mistakes_and_excesses_are_named() {
        let many = format!(r#"{{"or":[{}{{}}]}}"#, "{},".repeat(MAX_OPERATORS));
        for (json, cause) in [
            (r#"{"colour":[]}"#, "colour: there is no such operator"),
            (r#"{"name":"a"}"#, "array of values"),
            (r#"{"and":[{"userid":["me"]}]}"#, "and: userid: \"me\" is not a user id"),
            (r#"{"states":[128]}"#, "stand for nothing"),
            (r#"{"t_run":["5"]}"#, "expected one string"),
            (r#"{"hostlist":["n[1-999999]"]}"#, "more than"),
            (&many, "more than 1024 operators"),
        ] {
            let error = serde_json::from_str::<JobConstraint>(json).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
