// SPDX-License-Identifier: MPL-2.0
//! The header of J: typed keys and values (RFC 38), in any order, in base64.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use base64::Engine;
use ferroflux_format::{Hostlist, JobId, UserId};
use uuid::Uuid;

use crate::{BASE64, NONE, SignError};

const TERMS: [&str; 6] = ["uuid", "ttl", "recipient", "shell", "hosts", "job"];

/// The header of an envelope. Its fields are only claims until the signature is verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EnvelopeHeader {
    /// The user who claims to have signed it.
    pub userid: UserId,
    /// How it is signed.
    pub mechanism: String,
    /// The guest's terms. The instance owner and flux-core's commands write none.
    pub terms: Option<GuestTerms>,
}

/// The conditions under which a guest's request may be run (RFC 15). flux-security ignores these keys.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GuestTerms {
    /// A unique id, so that a replay of the request shows in the audit log.
    pub uuid: Uuid,
    /// For how long after its signing it may be started, in whole seconds.
    pub ttl: Duration,
    /// The only instance owner who may start it.
    pub recipient: UserId,
    /// The job shell, if not the IMP's default.
    pub shell: Option<String>,
    /// The nodes where it may run, if not all.
    pub hosts: Option<Hostlist>,
    /// The running job that it adds tasks to. Then it starts no job of its own.
    pub job: Option<JobId>,
}

impl EnvelopeHeader {
    pub(crate) fn unsigned(userid: UserId) -> EnvelopeHeader {
        EnvelopeHeader {
            userid,
            mechanism: NONE.to_owned(),
            terms: None,
        }
    }

    /// The header of a whole envelope, with nothing checked.
    pub fn of(envelope: &[u8]) -> Result<EnvelopeHeader, SignError> {
        EnvelopeHeader::decode(&envelope[..memchr::memchr(b'.', envelope).ok_or(SignError::Shape)?])
    }

    /// Whether the mechanism is `none`.
    pub fn is_unsigned(&self) -> bool {
        self.mechanism == NONE
    }

    /// The first part of an envelope.
    pub fn encode(&self) -> String {
        let mut text = format!(
            "version\0i1\0userid\0i{}\0mechanism\0s{}\0",
            self.userid, self.mechanism
        );
        if let Some(GuestTerms {
            uuid,
            ttl,
            recipient,
            shell,
            hosts,
            job,
        }) = &self.terms
        {
            text += &format!("uuid\0s{uuid}\0ttl\0i{}\0recipient\0i{recipient}\0", ttl.as_secs());
            let mut add = |key: &str, value: &dyn Display| text += &format!("{key}\0s{value}\0");
            if let Some(shell) = shell {
                add("shell", shell);
            }
            if let Some(hosts) = hosts {
                add("hosts", hosts);
            }
            if let Some(job) = job {
                add("job", &job.0);
            }
        }
        BASE64.encode(text)
    }

    /// Reads the first part of an envelope. Keys that belong to a mechanism are ignored.
    pub fn decode(part: &[u8]) -> Result<EnvelopeHeader, SignError> {
        let malformed = || SignError::Header("list of keys and values");
        let text = String::from_utf8(crate::decode(part, "header")?).map_err(|_| malformed())?;
        let fields: Vec<&str> = text.strip_suffix('\0').ok_or_else(malformed)?.split('\0').collect();
        let (pairs, []) = fields.as_chunks::<2>() else {
            return Err(malformed());
        };
        let pairs = Pairs(pairs);
        if pairs.required::<String>("version", 'i')? != "1" {
            return Err(SignError::Header("version"));
        }
        let has_terms = pairs.0.iter().any(|[name, _]| TERMS.contains(name));
        Ok(EnvelopeHeader {
            userid: pairs.required("userid", 'i')?,
            mechanism: pairs.required("mechanism", 's')?,
            terms: has_terms.then(|| pairs.terms()).transpose()?,
        })
    }

    pub(crate) fn user_if_unsigned(self) -> Result<UserId, SignError> {
        if self.is_unsigned() {
            Ok(self.userid)
        } else {
            Err(SignError::Mechanism(self.mechanism, NONE))
        }
    }
}

struct Pairs<'a>(&'a [[&'a str; 2]]);

impl Pairs<'_> {
    fn optional<T: FromStr>(&self, key: &'static str, type_letter: char) -> Result<Option<T>, SignError> {
        let mut values = self.0.iter().filter(|[name, _]| *name == key).map(|[_, value]| *value);
        let Some(first) = values.next() else { return Ok(None) };
        let only = first.strip_prefix(type_letter).filter(|_| values.next().is_none());
        only.and_then(|value| value.parse().ok())
            .map(Some)
            .ok_or(SignError::Header(key))
    }

    fn required<T: FromStr>(&self, key: &'static str, type_letter: char) -> Result<T, SignError> {
        self.optional(key, type_letter)?.ok_or(SignError::Header(key))
    }

    fn terms(&self) -> Result<GuestTerms, SignError> {
        Ok(GuestTerms {
            uuid: self.required("uuid", 's')?,
            ttl: Duration::from_secs(self.required("ttl", 'i')?),
            recipient: self.required("recipient", 'i')?,
            shell: self.optional("shell", 's')?,
            hosts: self.optional("hosts", 's')?,
            job: self.optional("job", 's')?.map(JobId),
        })
    }
}
