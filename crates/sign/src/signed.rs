// SPDX-License-Identifier: MPL-2.0
//! The mechanism `munge`: the signature is a MUNGE credential that holds the hash of `HEADER.PAYLOAD`.

use std::time::{Duration, SystemTime};

use base64::Engine;
use ferroflux_format::duration::Fsd;
use ferroflux_format::{JobId, UserId};
use sha2::{Digest, Sha256};

use crate::munge::Munge;
use crate::{BASE64, EnvelopeHeader, GuestTerms, MUNGE, SignError, SignSettings, split};

/// The byte before the hash, which says that it is SHA-256.
const SHA_256: u8 = 1;

/// The action that an envelope is to authorise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// To run a job.
    Job,
    /// To add tasks to this running job.
    AddTo(JobId),
}

/// The facts that a valid signature establishes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verified {
    /// Who signed.
    pub userid: UserId,
    /// The signer's terms. The caller must still check the shell and the hosts.
    pub terms: Option<GuestTerms>,
    /// When the request expires.
    pub expires: SystemTime,
}

impl Verified {
    /// Checks that the request may run on the node of this name.
    pub fn check_host(&self, host: &str) -> Result<(), SignError> {
        match self.terms.as_ref().and_then(|terms| terms.hosts.as_ref()) {
            Some(hosts) if !hosts.contains(host) => Err(SignError::Host(hosts.to_string(), host.to_owned())),
            _ => Ok(()),
        }
    }
}

impl SignSettings {
    /// Wraps a payload and signs it as the effective user. It waits for MUNGE's daemon.
    pub fn sign(&self, payload: &[u8], terms: &GuestTerms) -> Result<String, SignError> {
        #[allow(unsafe_code)]
        // SAFETY: it takes nothing and can't fail.
        let userid = UserId(unsafe { libc::geteuid() });
        let header = EnvelopeHeader {
            userid,
            mechanism: MUNGE.to_owned(),
            terms: Some(terms.clone()),
        };
        let text = format!("{}.{}", header.encode(), BASE64.encode(payload));
        let signature = Munge::new(self.socket())?.encode(&digest(text.as_bytes()))?;
        Ok(format!("{text}.{signature}"))
    }

    /// Checks that MUNGE is installed and that its daemon answers. This distinguishes a broken node from a bad
    /// envelope.
    pub fn check_daemon(&self) -> Result<(), SignError> {
        Munge::new(self.socket())?.encode(&[0]).map(drop)
    }

    /// Checks that `owner` may use an envelope for `purpose` at the time `now`. It waits for MUNGE's daemon, and leaves
    /// the payload unread.
    pub fn verify(
        &self,
        envelope: &[u8],
        purpose: Purpose,
        owner: UserId,
        now: SystemTime,
    ) -> Result<Verified, SignError> {
        let [header, _, signature] = split(envelope)?;
        let EnvelopeHeader {
            userid,
            mechanism,
            terms,
        } = EnvelopeHeader::decode(header)?;
        if mechanism != MUNGE {
            return Err(SignError::Mechanism(mechanism, MUNGE));
        }
        let credential = Munge::new(self.socket())?.decode(signature)?;
        if credential.payload != digest(&envelope[..envelope.len() - signature.len() - 1]) {
            return Err(SignError::Signature);
        }
        if credential.user != userid {
            return Err(SignError::Signer {
                claimed: userid,
                signer: credential.user,
            });
        }
        match &terms {
            None if self.requires_terms() => return Err(SignError::NoTerms),
            Some(GuestTerms { recipient, .. }) if *recipient != owner => {
                return Err(SignError::Recipient {
                    recipient: *recipient,
                    owner,
                });
            }
            _ => {}
        }
        match (terms.as_ref().and_then(|terms| terms.job), purpose) {
            (Some(job), _) if purpose != Purpose::AddTo(job) => return Err(SignError::OnlyAddsTo(job)),
            (None, Purpose::AddTo(_)) => return Err(SignError::OnlyAJob),
            _ => {}
        }
        let ttl = terms
            .as_ref()
            .map_or(self.max_ttl(), |terms| terms.ttl.min(self.max_ttl()));
        // MUNGE counts whole seconds, so the signing may have been almost one later. Both numbers have 32 bits.
        let expires = SystemTime::UNIX_EPOCH + Duration::from_secs(credential.made + 1) + ttl;
        if now > expires {
            return Err(SignError::Expired(Fsd(ttl).to_string()));
        }
        Ok(Verified { userid, terms, expires })
    }
}

fn digest(text: &[u8]) -> [u8; 33] {
    let mut digest = [SHA_256; 33];
    digest[1..].copy_from_slice(&Sha256::digest(text));
    digest
}
