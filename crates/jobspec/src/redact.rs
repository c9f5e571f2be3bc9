// SPDX-License-Identifier: MPL-2.0
//! Separating a jobspec from its environment, which is large, private, and needed only by the job shell (RFC 16).
//!
//! [`Jobspec`](crate::Jobspec) is written with `attributes.system` first. So the environment can be put in front of
//! everything else, and all the jobs of one submitter then begin with the same bytes, which are sent and stored once.
//! Such a jobspec has three parts:
//!
//! ```text
//! head       {"attributes":{"system":{"environment":{"HOME":"/home/a","PATH":"/bin"
//! variables  ,"FLUX_JOB_CC":"7"
//! body       },"duration":0}},"resources":[...],"tasks":[...],"version":1}
//! ```
//!
//! Each `read_` function checks that its part is well formed alone, so that no part can change what another means.

use ferroflux_format::json::{self, JsonError, Members};
use serde_json::value::RawValue;

use crate::{Environment, JobspecError};

const SYSTEM_OPENING: &[u8] = br#"{"attributes":{"system":{"#;
const ENVIRONMENT_OPENING: &[u8] = br#""environment":{"#;
const ENVIRONMENT_CLOSING: &[u8] = b"},";
const ENVIRONMENT_PATH: [&str; 3] = ["attributes", "system", "environment"];

/// A jobspec's JSON, taken apart.
#[derive(Debug)]
pub struct Split<'a> {
    /// The jobspec without its environment. All else is as the user wrote it, but for white space.
    pub redacted: Vec<u8>,
    /// The environment, not yet checked: see [`parse_environment`].
    pub environment: Option<&'a RawValue>,
}

/// Takes the environment out of any jobspec.
pub fn split(jobspec: &[u8]) -> Result<Split<'_>, JobspecError> {
    let mut split = Split {
        redacted: Vec::with_capacity(512),
        environment: None,
    };
    copy_object(jobspec, 0, &mut split)?;
    split.redacted.shrink_to_fit();
    Ok(split)
}

/// Copies the object that is `level` steps along the path to the environment.
fn copy_object<'a>(object: &'a [u8], level: usize, split: &mut Split<'a>) -> Result<(), JobspecError> {
    let path = || ENVIRONMENT_PATH[..level].join(".");
    let Members(members) = serde_json::from_slice(object).map_err(|error| JobspecError::at(path(), error))?;
    if members.iter().filter(|(key, _)| key == ENVIRONMENT_PATH[level]).count() > 1 {
        return Err(JobspecError::at(
            path(),
            format_args!("duplicate field `{}`", ENVIRONMENT_PATH[level]),
        ));
    }
    split.redacted.push(b'{');
    for (key, value) in members {
        let on_path = key == ENVIRONMENT_PATH[level];
        if on_path && level + 1 == ENVIRONMENT_PATH.len() {
            split.environment = Some(value);
            continue;
        }
        serde_json::to_writer(&mut split.redacted, &key).expect("writing a string to memory cannot fail");
        split.redacted.push(b':');
        if on_path && value.get() != "null" {
            copy_object(value.get().as_bytes(), level + 1, split)?;
        } else {
            split
                .redacted
                .extend(value.get().bytes().filter(|byte| !matches!(byte, b'\n' | b'\r')));
        }
        split.redacted.push(b',');
    }
    split.redacted.pop_if(|last| *last == b',');
    split.redacted.push(b'}');
    Ok(())
}

/// Parses the value of `attributes.system.environment`.
pub fn parse_environment(object: &[u8]) -> Result<Environment, JobspecError> {
    json::parse::<Option<Environment>>(object)
        .map(Option::unwrap_or_default)
        .map_err(|JsonError { path, message }| {
            JobspecError::at(
                format!("{}.{path}", ENVIRONMENT_PATH.join(".")).trim_end_matches('.'),
                message,
            )
        })
}

/// The variables of an environment as JSON, without the braces.
fn members(environment: &Environment) -> Vec<u8> {
    let object = serde_json::to_vec(environment).expect("an environment's keys are all strings");
    object[1..object.len() - 1].to_vec()
}

fn parse_members(members: &[u8]) -> Result<Environment, JobspecError> {
    parse_environment(&[b"{", members, b"}"].concat())
}

fn malformed(part: &str) -> JobspecError {
    JobspecError::at("", format_args!("the {part} of a jobspec in parts is misshapen"))
}

/// The head of every jobspec that has these variables.
pub fn head(common: &Environment) -> Vec<u8> {
    [SYSTEM_OPENING, ENVIRONMENT_OPENING, &members(common)].concat()
}

/// Checks a head, and tells whether it has any variables.
pub fn read_head(head: &[u8]) -> Result<bool, JobspecError> {
    let members = head
        .strip_prefix(SYSTEM_OPENING)
        .and_then(|rest| rest.strip_prefix(ENVIRONMENT_OPENING));
    Ok(!parse_members(members.ok_or_else(|| malformed("head"))?)?.is_empty())
}

/// One job's own variables, to follow a head that has some variables or has none.
pub fn variables(own: &Environment, head_has_variables: bool) -> Vec<u8> {
    let mut part = members(own);
    if head_has_variables && !own.is_empty() {
        part.insert(0, b',');
    }
    part
}

/// Checks one job's own variables.
pub fn read_variables(part: &[u8], head_has_variables: bool) -> Result<(), JobspecError> {
    match part.strip_prefix(b",") {
        _ if part.iter().all(|&byte| byte == b' ') => Ok(()),
        Some(members) if head_has_variables && !parse_members(members)?.is_empty() => Ok(()),
        None if !head_has_variables => parse_members(part).map(drop),
        _ => Err(malformed("environment")),
    }
}

/// The body for a jobspec that has no environment and at least one other system attribute, given its JSON.
pub fn body(redacted: &[u8]) -> Option<Vec<u8>> {
    let rest = redacted
        .strip_prefix(SYSTEM_OPENING)
        .filter(|rest| rest.starts_with(b"\""))?;
    Some([ENVIRONMENT_CLOSING, rest].concat())
}

/// The JSON of the jobspec that a body stands for. The caller must parse it, and refuse it if it has an environment.
pub fn read_body(body: &[u8]) -> Result<Vec<u8>, JobspecError> {
    let rest = body
        .strip_prefix(ENVIRONMENT_CLOSING)
        .filter(|rest| rest.starts_with(b"\""));
    Ok([SYSTEM_OPENING, rest.ok_or_else(|| malformed("body"))?].concat())
}
