// SPDX-License-Identifier: MPL-2.0
//! The header of J: typed keys and values (RFC 38), in any order, in base64.

use base64::Engine;
use ferroflux_format::UserId;

use crate::{BASE64, NONE, SignError};

/// What an envelope says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// Who is claimed to have signed it.
    pub userid: UserId,
    /// How it is signed.
    pub mechanism: String,
}

impl Header {
    pub(crate) fn unsigned(userid: UserId) -> Header {
        Header { userid, mechanism: NONE.to_owned() }
    }

    /// The first part of an envelope.
    pub fn encode(&self) -> String {
        BASE64.encode(format!("version\0i1\0userid\0i{}\0mechanism\0s{}\0", self.userid, self.mechanism))
    }

    /// Reads the first part of an envelope. Keys that belong to a mechanism are passed over.
    pub fn decode(part: &[u8]) -> Result<Header, SignError> {
        let malformed = || SignError::Header("list of keys and values");
        let text = String::from_utf8(crate::decode(part, "header")?).map_err(|_| malformed())?;
        let fields: Vec<&str> = text.strip_suffix('\0').ok_or_else(malformed)?.split('\0').collect();
        let (pairs, []) = fields.as_chunks::<2>() else { return Err(malformed()) };
        let value = |key: &'static str, type_letter: char| {
            let mut values = pairs.iter().filter(|[name, _]| *name == key).map(|[_, value]| *value);
            let only = values.next().filter(|_| values.next().is_none());
            only.and_then(|value| value.strip_prefix(type_letter)).ok_or(SignError::Header(key))
        };
        if value("version", 'i')? != "1" {
            return Err(SignError::Header("version"));
        }
        let userid = value("userid", 'i')?.parse().or(Err(SignError::Header("userid")))?;
        Ok(Header { userid, mechanism: value("mechanism", 's')?.to_owned() })
    }

    pub(crate) fn user_if_unsigned(self) -> Result<UserId, SignError> {
        if self.mechanism == NONE { Ok(self.userid) } else { Err(SignError::Mechanism(self.mechanism)) }
    }
}
