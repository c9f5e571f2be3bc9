// SPDX-License-Identifier: MPL-2.0
//! Signing job requests (RFC 15 and 39). The instance owner need not; everyone else signs with MUNGE.

use std::os::unix::net::UnixStream;

use ferroflux_format::UserId;
use ferroflux_sign::{SignError, SignSettings};
use ferroflux_wire::{Errno, Error};

use crate::Client;

/// Makes the J of this user's requests to one instance; see [`Client::signer`].
#[derive(Clone, Debug)]
pub struct Signer {
    /// The owner of the instance and the site's settings, unless this user is the owner.
    recipient: Option<(UserId, SignSettings)>,
}

pub(crate) fn this_user() -> UserId {
    UserId(rustix::process::geteuid().as_raw())
}

fn failure(cause: SignError) -> Error {
    Error::new(
        Errno::EPERM,
        format_args!("cannot sign the job, as a guest must: {cause}"),
    )
}

impl Signer {
    /// For the instances of `owner`, which their attribute `security.owner` names.
    pub fn for_owner(owner: UserId) -> Result<Signer, Error> {
        let settings = (owner != this_user())
            .then(SignSettings::load)
            .transpose()
            .map_err(failure)?;
        Ok(Signer {
            recipient: settings.map(|settings| (owner, settings)),
        })
    }

    /// Wraps a jobspec, which is JSON. A guest's J is good only at this owner's instances, and only for a time.
    pub fn sign(&self, jobspec: &[u8]) -> Result<String, Error> {
        let Some((owner, settings)) = &self.recipient else {
            return Ok(ferroflux_sign::wrap(jobspec, this_user()));
        };
        settings
            .terms(*owner)
            .and_then(|terms| settings.sign(jobspec, &terms))
            .map_err(failure)
    }

    /// Whether this user is the instance owner, whose J has no real signature.
    pub fn is_owner(&self) -> bool {
        self.recipient.is_none()
    }
}

/// Whether a socket leads straight to a broker of this user's, and not to `flux proxy` or to ssh.
fn is_own_broker(socket: &UnixStream) -> bool {
    let is_proxy = |path: &std::path::Path| {
        path.to_string_lossy()
            .contains(&format!("/{}", crate::Uri::PROXY_DIRECTORY))
    };
    socket
        .peer_addr()
        .is_ok_and(|address| address.as_pathname().is_some_and(|path| !is_proxy(path)))
        && ferroflux_sys::process::peer_of(socket).is_ok_and(|peer| UserId(peer.uid) == this_user())
}

impl Client {
    /// The signer of this user's requests to this instance. Only a program that sends `job-ingest.submit` by itself needs
    /// it: the methods that submit jobs sign them.
    pub fn signer(&mut self) -> Result<Signer, Error> {
        if is_own_broker(&self.socket) {
            return Ok(Signer { recipient: None });
        }
        Signer::for_owner(self.attr("security.owner")?.parse().map_err(Error::protocol)?)
    }
}
