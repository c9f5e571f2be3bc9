// SPDX-License-Identifier: MPL-2.0
//! CURVE keys. Their text form is 40 characters of Z85.

use std::fmt;
use std::str::FromStr;

use crate::error::retry;
use crate::socket::c_string;
use crate::{Error, ffi, z85};

type Bytes = [u8; 32];

/// A key's text and its NUL, as libzmq writes them.
type Text = [u8; 41];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PublicKey(Bytes);

/// A secret key. It has no `Display`, and its `Debug` shows nothing, so that it does not reach a log by accident.
#[derive(Clone)]
pub struct SecretKey(Bytes);

/// A secret key and the public key that belongs to it.
#[derive(Clone, Debug)]
pub struct KeyPair {
    public: PublicKey,
    secret: SecretKey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a key must be 40 characters of Z85")]
pub struct KeyError;

impl PublicKey {
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl SecretKey {
    pub(crate) fn as_bytes(&self) -> &Bytes {
        &self.0
    }

    pub(crate) fn to_z85(&self) -> String {
        encode(&self.0)
    }
}

impl KeyPair {
    /// Makes a new pair from the system's randomness.
    pub fn generate() -> Result<Self, Error> {
        let (mut public, mut secret): (Text, Text) = ([0; _], [0; _]);
        // SAFETY: both buffers have the 41 bytes that libzmq writes.
        retry(|| unsafe { ffi::zmq_curve_keypair(public.as_mut_ptr().cast(), secret.as_mut_ptr().cast()) })?;
        Ok(Self {
            public: PublicKey(from_text(&public)?),
            secret: SecretKey(from_text(&secret)?),
        })
    }

    /// Works out the public key of `secret`.
    pub fn from_secret(secret: SecretKey) -> Result<Self, Error> {
        let (mut public, text): (Text, _) = ([0; _], c_string(&secret.to_z85())?);
        // SAFETY: `public` has the 41 bytes that libzmq writes, and `text` is a key's 40 characters and a NUL.
        retry(|| unsafe { ffi::zmq_curve_public(public.as_mut_ptr().cast(), text.as_ptr()) })?;
        Ok(Self {
            public: PublicKey(from_text(&public)?),
            secret,
        })
    }

    pub fn public(&self) -> PublicKey {
        self.public
    }

    pub(crate) fn secret(&self) -> &SecretKey {
        &self.secret
    }
}

fn encode(key: &Bytes) -> String {
    z85::encode(key.as_chunks().0)
}

fn decode(text: &str) -> Result<Bytes, KeyError> {
    z85::decode(text)
        .and_then(|bytes| bytes.try_into().ok())
        .ok_or(KeyError)
}

fn from_text([text @ .., _]: &Text) -> Result<Bytes, Error> {
    decode(&String::from_utf8_lossy(text)).map_err(|_| Error::INVALID)
}

impl FromStr for PublicKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        decode(text).map(Self)
    }
}

impl FromStr for SecretKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        decode(text).map(Self)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&encode(&self.0))
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PublicKey({self})")
    }
}

impl fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretKey(..)")
    }
}
