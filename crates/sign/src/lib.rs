// SPDX-License-Identifier: MPL-2.0
//! Internal to Ferroflux: J, the signed envelope of a job request (RFC 39).
//!
//! J is `HEADER.PAYLOAD.SIGNATURE`, the first two in base64. The mechanism `none` proves nothing: it is safe only where
//! the broker's own credentials say that the instance owner sent the request. [`wrap`], [`unwrap`] and [`parts`] use
//! that mechanism. Everyone else signs with `munge`, through [`SignSettings`], and states the [`GuestTerms`] of RFC 15.

mod header;
#[allow(unsafe_code)]
mod munge;
pub mod parts;
mod settings;
mod signed;
pub mod site;
#[cfg(test)]
mod tests;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ferroflux_format::{JobId, UserId};

pub use header::{EnvelopeHeader, GuestTerms};
pub use settings::SignSettings;
pub use signed::{Purpose, Verified};

/// The name of the unsigned mechanism. Its envelopes also have this word as their signature.
const NONE: &str = "none";
const MUNGE: &str = "munge";

/// Why an envelope is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SignError {
    /// It is not three parts joined by dots.
    #[error("invalid J: expected HEADER.PAYLOAD.SIGNATURE")]
    Shape,
    /// The named part does not decode.
    #[error("invalid J: the {0} is not base64")]
    Base64(&'static str),
    /// The header lacks this key, or has it twice or with a wrong type or value.
    #[error("invalid J: the header needs one valid {0}")]
    Header(&'static str),
    /// The mechanism is wrong. The fields are the one that was found and the one that is required.
    #[error("J is signed with the mechanism {0:?}, where only {1:?} is accepted")]
    Mechanism(String, &'static str),
    /// The signature is not that of the header and payload.
    #[error("invalid J: the signature is wrong")]
    Signature,
    /// MUNGE is not there, or refuses the credential.
    #[error("MUNGE: {0}")]
    Munge(String),
    /// The signature is another user's than the header claims.
    #[error("J claims to be from user {claimed}, but user {signer} signed it")]
    Signer {
        /// The user in the header.
        claimed: UserId,
        /// The user whom MUNGE vouches for.
        signer: UserId,
    },
    /// It has no [`GuestTerms`], and the site requires them.
    #[error("J names no recipient or time to live; to accept flux-core's requests, a site sets terms.required = false")]
    NoTerms,
    /// It is for another instance owner.
    #[error("J is addressed to user {recipient}, not to user {owner}")]
    Recipient {
        /// The owner that it names.
        recipient: UserId,
        /// The owner who wants to run it.
        owner: UserId,
    },
    /// It may not run on this host. The fields are the allowed hosts and this host.
    #[error("J allows only the nodes {0}, not {1}")]
    Host(String, String),
    /// Its time to live has passed. The field is the length of that time.
    #[error("J has expired: its signature was good for {0}")]
    Expired(String),
    /// It adds tasks to this job, and was presented for something else.
    #[error("J was signed only to add tasks to the job {0}")]
    OnlyAddsTo(JobId),
    /// It asks for a job, and was presented to add tasks to one.
    #[error("J was signed for a job of its own, not to add tasks to another")]
    OnlyAJob,
    /// The site's configuration or a variable is wrong.
    #[error("{0}")]
    Settings(String),
}

/// Wraps a payload for a user.
pub fn wrap(payload: &[u8], userid: UserId) -> String {
    format!(
        "{}.{}",
        EnvelopeHeader::unsigned(userid).encode(),
        parts::closing(payload)
    )
}

/// Checks an envelope, and returns the user that it claims and its payload.
pub fn unwrap(envelope: &[u8]) -> Result<(UserId, Vec<u8>), SignError> {
    let [header, payload, signature] = split(envelope)?;
    let userid = EnvelopeHeader::decode(header)?.user_if_unsigned()?;
    check_signature(signature)?;
    Ok((userid, decode(payload, "payload")?))
}

/// The payload of an envelope of any mechanism, with nothing checked. It is for a J that ingest has accepted.
pub fn payload(envelope: &[u8]) -> Result<Vec<u8>, SignError> {
    let [_, payload, _] = split(envelope)?;
    decode(payload, "payload")
}

fn split<const PARTS: usize>(text: &[u8]) -> Result<[&[u8]; PARTS], SignError> {
    let ends = memchr::memchr_iter(b'.', text).chain([text.len()]).take(PARTS + 1);
    let parts = ends.scan(0, |start, end| Some(&text[std::mem::replace(start, end + 1)..end]));
    parts.collect::<Vec<_>>().try_into().or(Err(SignError::Shape))
}

fn decode(text: &[u8], part: &'static str) -> Result<Vec<u8>, SignError> {
    BASE64.decode(text).or(Err(SignError::Base64(part)))
}

fn check_signature(signature: &[u8]) -> Result<(), SignError> {
    if signature == NONE.as_bytes() {
        Ok(())
    } else {
        Err(SignError::Signature)
    }
}
