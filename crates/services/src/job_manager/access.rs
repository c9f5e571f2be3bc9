// SPDX-License-Identifier: MPL-2.0
//! Who may use a queue: `allow-user` and `allow-group` (RFC 33). These apply to the instance owner too.
//!
//! The user database may be slow, so it is asked on another thread, and its answers are cached.

use std::time::Duration;

use ferroflux_format::{Timestamp, UserId};
use ferroflux_jobspec::policy::{Policies, Queue};
use ferroflux_sys::user;
use ferroflux_wire::Error;
use rustc_hash::FxHashMap;

use super::{Cx, JobManager};

/// How long a change to the user database may go unnoticed.
const LIFETIME: Duration = Duration::from_secs(60);

struct UserAccount {
    name: Option<String>,
    groups: Vec<String>,
    expires: Timestamp,
}

#[derive(Default)]
pub(super) struct Accounts(FxHashMap<UserId, UserAccount>);

impl Accounts {
    /// Checks that the queue `name` admits a user. If the queue is restricted, the user's account must have been looked
    /// up.
    fn check(&self, user: UserId, queue: &Queue, name: Option<&str>) -> Result<(), Error> {
        let Some(admitted) = &queue.access else { return Ok(()) };
        let account = self.0.get(&user);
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

    /// The users in `requests` who ask for a restricted queue, and whose accounts are not in the cache.
    pub fn uncached_users<'a>(
        &self,
        policies: &Policies,
        requests: impl IntoIterator<Item = (UserId, Option<&'a str>)>,
        now: Timestamp,
    ) -> Vec<UserId> {
        let mut users = Vec::new();
        for (user, queue) in requests {
            let is_restricted = policies.queue(queue).is_ok_and(|queue| queue.access.is_some());
            if is_restricted && self.0.get(&user).is_none_or(|account| account.expires <= now) {
                users.push(user);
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
    let account = move |id| {
        (
            id,
            UserAccount {
                name: user::name_of(id),
                groups: user::groups_of(id),
                expires,
            },
        )
    };
    cx.offload(
        move || users.into_iter().map(account).collect::<Vec<_>>(),
        |manager, accounts, cx| {
            manager.accounts.0.extend(accounts);
            then(manager, cx);
        },
    );
}
