// SPDX-License-Identifier: MPL-2.0
//! Who may connect, the credentials that the socket gives them, and what a party other than the owner may send (RFC 12).

use std::io::Write;

use ferroflux_format::UserId;
use ferroflux_wire::{Cred, Errno, Error, Kind, Message, Roles};
use mio::net::UnixStream;
use rustc_hash::FxHashMap;

use super::{Connection, Party};
use crate::broker::{Broker, Cx};
use crate::{AccessPolicy, Level};

/// The most connections of one guest that wait for the user database.
const MAX_WAITING: usize = 256;

/// The site's policy, and the connections whose roles are being looked up.
#[derive(Default)]
pub struct AccessControl {
    pub policy: AccessPolicy,
    /// The sockets of each user, with the process id of each peer.
    waiting: FxHashMap<UserId, Vec<(UnixStream, u32)>>,
}

impl Connection {
    /// Whether the broker accepts this kind of message from this connection.
    ///
    /// Receivers trust responses and events, so a guest may send only requests. The enclosing instance may be another
    /// user's, so it may send only responses to our open requests.
    pub(super) fn may_send(&self, message: &Message) -> bool {
        match self.party {
            Party::Enclosing => self.traffic.open.awaits(message),
            Party::Process(_) | Party::Module => self.cred.is_owner() || matches!(message.kind, Kind::Request { .. }),
        }
    }
}

fn refuse_connection(mut socket: UnixStream, error: Error) -> Error {
    let _ = socket.write(&[error.errno.0 as u8]);
    error
}

impl Broker {
    /// The credentials of a user, without the role `admin`, which needs a lookup in the user database.
    fn cred_of(&self, user: UserId) -> Result<Cred, Error> {
        let policy = &self.access.policy;
        if user == self.owner || (user == UserId(0) && policy.allow_root_owner) {
            Ok(Cred::owner(user))
        } else if policy.allow_guest_user {
            Ok(Cred::guest(user))
        } else {
            Err(Error::denied(format_args!(
                "user {user} is not the instance owner, and guests are not allowed"
            )))
        }
    }

    /// Admits or refuses a new connection.
    pub(super) fn on_connection(&mut self, socket: UnixStream, cx: &mut Cx) -> Result<(), Error> {
        let peer = ferroflux_sys::process::peer_of(&socket)?;
        let user = UserId(peer.uid);
        let Some(admins) = self
            .access
            .policy
            .admins()
            .filter(|_| self.cred_of(user) == Ok(Cred::guest(user)))
        else {
            return self.add_client(socket, peer.pid, user, Roles::NONE);
        };
        let (admins, waiting) = (admins.clone(), self.access.waiting.entry(user).or_default());
        if waiting.len() == MAX_WAITING {
            let cause = format_args!("the user database has not said which roles user {user} has");
            return Err(refuse_connection(socket, Error::new(Errno::EAGAIN, cause)));
        }
        waiting.push((socket, peer.pid));
        if waiting.len() == 1 {
            cx.offload(
                move || admins.include(user),
                move |broker, is_admin, cx| {
                    let roles = match is_admin {
                        Ok(true) => Roles::ADMIN,
                        Ok(false) => Roles::NONE,
                        // To refuse the connection would shut out every guest while the database is away.
                        Err(error) => {
                            let outcome = "this connection has no role";
                            cx.log(
                                Level::Warning,
                                format_args!("can't look up user {user}, so {outcome}: {error}"),
                            );
                            Roles::NONE
                        }
                    };
                    for (socket, pid) in broker.access.waiting.remove(&user).unwrap_or_default() {
                        if let Err(error) = broker.add_client(socket, pid, user, roles) {
                            cx.log(Level::Warning, format_args!("refused a connection: {error}"));
                        }
                    }
                },
            );
        }
        Ok(())
    }

    fn add_client(&mut self, socket: UnixStream, pid: u32, user: UserId, more: Roles) -> Result<(), Error> {
        match self.cred_of(user) {
            Ok(cred) => self.clients.add(
                socket,
                Party::Process(pid),
                Cred {
                    roles: cred.roles.with(more),
                    ..cred
                },
            )?,
            Err(error) => return Err(refuse_connection(socket, error)),
        };
        Ok(())
    }

    /// Follows the `[access]` table of the configuration, and ends the connections that it no longer allows.
    pub(in crate::broker) fn adopt_access(&mut self, cx: &mut Cx) {
        let policy = AccessPolicy::read(&self.config).unwrap_or_default();
        if policy == self.access.policy {
            return;
        }
        let before = std::mem::replace(&mut self.access.policy, policy);
        let admins_changed = before.admins() != self.access.policy.admins();
        if before.allow_guest_user != self.access.policy.allow_guest_user
            && let Err(error) = self.directories.admit_guests(self.access.policy.allow_guest_user)
        {
            cx.log(Level::Error, error.context("cannot change who may reach the socket"));
        }
        let is_revoked = |cred: Cred| {
            self.cred_of(cred.userid)
                != Ok(Cred {
                    roles: cred.roles.without(Roles::ADMIN),
                    ..cred
                })
                || (admins_changed && cred.roles.contains(Roles::ADMIN))
        };
        let revoked = self
            .clients
            .connections
            .iter()
            .filter(|(_, connection)| is_revoked(connection.cred));
        for id in revoked.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.close_client(id, Some("[access] no longer gives it its roles".into()), cx);
        }
    }
}
