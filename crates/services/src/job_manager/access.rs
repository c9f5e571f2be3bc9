// SPDX-License-Identifier: MPL-2.0
//! Who may use a queue: `allow-user` and `allow-group` (RFC 33). The instance owner is bound like anyone else.
//!
//! The user database may be slow, so it is asked on another thread, and its answers are kept for a while.

use std::time::Duration;

use ferroflux_format::{Timestamp, UserId};
use ferroflux_jobspec::policy::Queue;
use ferroflux_sys::user;
use ferroflux_wire::Error;
use rustc_hash::FxHashMap;

use super::{Cx, JobManager};

/// How long a change to the user database may go unnoticed.
const LIFETIME: Duration = Duration::from_secs(60);

struct Account {
    name: Option<String>,
    groups: Vec<String>,
    expires: Timestamp,
}

#[derive(Default)]
pub(super) struct Accounts(FxHashMap<UserId, Account>);

impl Accounts {
    /// Checks that the queue `name` admits a user, whose account has been looked up if it is restricted.
    pub fn check(&self, user: UserId, queue: &Queue, name: Option<&str>) -> Result<(), Error> {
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
}

impl JobManager {
    /// Those of the users who want a restricted queue, and whose accounts are not at hand.
    pub(super) fn strangers<'a>(
        &self,
        wishes: impl Iterator<Item = (UserId, Option<&'a str>)>,
        cx: &Cx,
    ) -> Vec<UserId> {
        let restricted = |name| self.settings.policies.queue(name).is_ok_and(|queue| queue.access.is_some());
        let known = |user| self.accounts.0.get(&user).is_some_and(|account| account.expires > cx.now());
        let mut users: Vec<_> =
            wishes.filter(|&(user, queue)| restricted(queue) && !known(user)).map(|(user, _)| user).collect();
        users.sort_unstable();
        users.dedup();
        users
    }

    /// Looks up accounts, and then goes on with `then`.
    pub(super) fn look_up_accounts(
        &mut self,
        users: Vec<UserId>,
        cx: &mut Cx,
        then: impl FnOnce(&mut Self, &mut Cx) + 'static,
    ) {
        if users.is_empty() {
            return then(self, cx);
        }
        let expires = cx.now() + LIFETIME;
        let account = move |id| (id, Account { name: user::name_of(id), groups: user::groups_of(id), expires });
        cx.offload(
            move || users.into_iter().map(account).collect::<Vec<_>>(),
            |manager, accounts, cx| {
                manager.accounts.0.extend(accounts);
                then(manager, cx);
            },
        );
    }
}
