// SPDX-License-Identifier: MPL-2.0
//! An envelope in three parts, so that jobs can share the first and the last.
//!
//! Joined, the parts are an ordinary J. Base64 can be cut only after a multiple of three bytes, so the first two parts
//! of the payload are padded with spaces: cut it only where JSON allows white space.

use base64::Engine;
use ferroflux_format::UserId;

use crate::{BASE64, EnvelopeHeader, NONE, SignError, check_signature, decode, split};

/// The header, and the start of the payload.
pub fn opening(payload: &[u8], userid: UserId) -> String {
    format!("{}.{}", EnvelopeHeader::unsigned(userid).encode(), middle(payload))
}

/// More of the payload.
pub fn middle(payload: &[u8]) -> String {
    let mut padded = payload.to_vec();
    padded.resize(payload.len().next_multiple_of(3), b' ');
    BASE64.encode(padded)
}

/// The end of the payload, and the signature.
pub fn closing(payload: &[u8]) -> String {
    BASE64.encode(payload) + "." + NONE
}

/// Checks an [`opening`], and returns the user that it claims and its part of the payload.
pub fn read_opening(part: &[u8]) -> Result<(UserId, Vec<u8>), SignError> {
    let [header, payload] = split(part)?;
    Ok((
        EnvelopeHeader::decode(header)?.user_if_unsigned()?,
        read_middle(payload)?,
    ))
}

/// Checks a [`middle`], and returns its part of the payload.
pub fn read_middle(part: &[u8]) -> Result<Vec<u8>, SignError> {
    if part.ends_with(b"=") {
        Err(SignError::Base64("payload"))
    } else {
        decode(part, "payload")
    }
}

/// Checks a [`closing`], and returns its part of the payload.
pub fn read_closing(part: &[u8]) -> Result<Vec<u8>, SignError> {
    let [payload, signature] = split(part)?;
    check_signature(signature)?;
    decode(payload, "payload")
}
