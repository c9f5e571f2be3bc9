// SPDX-License-Identifier: MPL-2.0
//! Who may use a queue: `allow-user` and `allow-group` (RFC 33). These apply to the instance owner too.
//!
//! The user database may be slow, so it is asked on another thread, and its answers are cached. But nobody is
//! refused from the cache: a database that is briefly away may fail, deny that a user exists, or leave out groups.

use std::io;
use std::time::Duration;

use ferroflux_format::{Timestamp, UserId};
use ferroflux_jobspec::policy::{Policies, Queue};
use ferroflux_sys::user;
use ferroflux_wire::{Errno, Error};
use rustc_hash::FxHashMap;

use super::{Cx, JobManager};

/// How long a change to the user database may go unnoticed.
const LIFETIME: Duration = Duration::from_secs(60);

struct UserAccount {
    name: Option<String>,
    groups: Vec<String>,
}

impl UserAccount {
    fn of(user: UserId) -> io::Result<UserAccount> {
        Ok(UserAccount {
            name: user::name_of(user)?,
            groups: user::groups_of(user)?,
        })
    }
}

/// The database's last answer about a user.
struct CachedAccount {
    account: io::Result<UserAccount>,
    expires: Timestamp,
}

#[derive(Default)]
pub(super) struct Accounts(FxHashMap<UserId, CachedAccount>);

impl Accounts {
    /// Checks that the queue `name` admits a user. If the queue is restricted, the user's account must have been looked
    /// up.
    fn check(&self, user: UserId, queue: &Queue, name: Option<&str>) -> Result<(), Error> {
        let Some(admitted) = &queue.access else { return Ok(()) };
        let account = self.0.get(&user).map(|cached| cached.account.as_ref()).transpose();
        let account = account.map_err(|error| {
            let cause = format_args!("can't look up user {user} in the user database: {error}; try again");
            Error::new(Errno::EAGAIN, cause)
        })?;
        let login = account.and_then(|account| account.name.as_ref());
        let mut groups = account.iter().flat_map(|account| &account.groups);
        if login.is_some_and(|login| admitted.users.contains(login)) || groups.any(|own| admitted.groups.contains(own))
        {
            return Ok(());
        }
        let who = login.cloned().unwrap_or_else(|| user.to_string());
        Err(match name {
            Some(name) => Error::denied(format_args!("queue {name} does not admit user {who}")),
            None => Error::denied(format_args!("the queue does not admit user {who}")),
        })
    }

    /// The users in `requests` who ask for a restricted queue, and whom the cache does not admit to it.
    pub fn uncached_users<'a>(
        &self,
        policies: &Policies,
        requests: impl IntoIterator<Item = (UserId, Option<&'a str>)>,
        now: Timestamp,
    ) -> Vec<UserId> {
        let mut users = Vec::new();
        for (user, name) in requests {
            if let Ok(queue) = policies.queue(name)
                && queue.access.is_some()
            {
                let is_fresh = self.0.get(&user).is_some_and(|cached| cached.expires > now);
                if !is_fresh || self.check(user, queue, name).is_err() {
                    users.push(user);
                }
            }
        }
        users.sort_unstable();
        users.dedup();
        users
    }
}

/// Checks that a queue takes a job of `user` now.
pub(super) fn check_queue(manager: &JobManager, user: UserId, name: Option<&str>) -> Result<(), Error> {
    let queue = manager.settings.policies.queue(name).map_err(Error::invalid)?;
    manager.queues.check_enabled(name)?;
    manager.accounts.check(user, queue, name)
}

/// Looks up accounts, and then goes on with `then`.
pub(super) fn look_up(
    manager: &mut JobManager,
    users: Vec<UserId>,
    cx: &mut Cx,
    then: impl FnOnce(&mut JobManager, &mut Cx) + 'static,
) {
    if users.is_empty() {
        return then(manager, cx);
    }
    let expires = cx.now() + LIFETIME;
    let account = move |user| {
        let account = UserAccount::of(user);
        (user, CachedAccount { account, expires })
    };
    cx.offload(
        move || users.into_iter().map(account).collect::<Vec<_>>(),
        |manager, accounts, cx| {
            manager.accounts.0.extend(accounts);
            then(manager, cx);
        },
    );
}
