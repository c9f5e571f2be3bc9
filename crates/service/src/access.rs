// SPDX-License-Identifier: MPL-2.0
//! The `[access]` table: who may connect, in which roles, and how much a guest may have (RFC 12).

use ferroflux_format::{UserId, size};
use ferroflux_wire::proto::broker::ENCLOSING_SERVICE;
use ferroflux_wire::{Cred, Error, Roles};
use serde::{Deserialize, Deserializer};

use crate::Config;

/// The site's policy for users other than the instance owner.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case", expecting = "a table")]
pub struct AccessPolicy {
    /// Whether they may connect.
    pub allow_guest_user: bool,
    /// Whether root has the owner's role.
    pub allow_root_owner: bool,
    private_mode: bool,
    roles: RoleTables,
    /// The services and topics of outside programs that guests may call.
    guest_topics: Vec<String>,
    /// The limits on each guest.
    pub limits: GuestLimits,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
struct RoleTables {
    admin: RoleMembers,
}

/// The users and groups that have a role.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct RoleMembers {
    users: Vec<String>,
    groups: Vec<String>,
}

/// `[access.limits]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case", expecting = "a table")]
pub struct GuestLimits {
    /// The most active jobs of one guest.
    pub jobs: usize,
    /// The most bytes in the jobspecs of those jobs, and in the events that the guest has added to them.
    #[serde(deserialize_with = "bytes")]
    pub job_data: u64,
    /// The most bytes that a guest may write to the namespace of one job.
    #[serde(deserialize_with = "bytes")]
    pub namespace_writes: u64,
    /// The most bytes that all jobs of one guest may keep in their namespaces. The default depends on the disk's size.
    #[serde(deserialize_with = "some_bytes")]
    pub stored_output: Option<u64>,
}

impl Default for GuestLimits {
    fn default() -> GuestLimits {
        GuestLimits {
            jobs: 100_000,
            job_data: 512 << 20,
            namespace_writes: 1 << 30,
            stored_output: None,
        }
    }
}

fn bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::String(text) => size::parse(&text),
        other => size::parse(&other.to_string()),
    }
    .map_err(serde::de::Error::custom)
}

fn some_bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    bytes(deserializer).map(Some)
}

fn service_of(topic: &str) -> &str {
    topic.split_once('.').map_or(topic, |(service, _)| service)
}

impl AccessPolicy {
    /// Reads the table. Without it, only the instance owner may connect.
    pub fn read(config: &Config) -> Result<AccessPolicy, Error> {
        let policy: AccessPolicy = config.table("access")?;
        if policy
            .guest_topics
            .iter()
            .any(|topic| service_of(topic) == ENCLOSING_SERVICE)
        {
            return Err(Error::invalid(format_args!(
                "configuration: access.guest-topics: {ENCLOSING_SERVICE} would let guests act as the instance owner"
            )));
        }
        Ok(policy)
    }

    /// The credentials that a built-in module sees: with [`Roles::CONFINED`] if private mode applies to the caller.
    pub fn confine(&self, cred: Cred) -> Cred {
        let roles = cred.roles.without(Roles::CONFINED);
        Cred {
            roles: if self.private_mode && !cred.sees_all() {
                roles.with(Roles::CONFINED)
            } else {
                roles
            },
            ..cred
        }
    }

    /// Whether a guest's request may be passed to an outside program.
    pub fn opens(&self, topic: &str) -> bool {
        let (service, method) = topic.split_once('.').unwrap_or((topic, ""));
        let covers =
            |open: &str| open == topic || open == service || (method == "disconnect" && service_of(open) == service);
        self.guest_topics.iter().any(|open| covers(open))
    }

    /// The members of the role `admin`, if it has any.
    pub fn admins(&self) -> Option<&RoleMembers> {
        Some(&self.roles.admin).filter(|members| **members != RoleMembers::default())
    }
}

impl RoleMembers {
    /// Whether a user is a member. This asks the user database, which can be slow.
    pub fn include(&self, user: UserId) -> std::io::Result<bool> {
        use ferroflux_sys::user::{groups_of, name_of};
        if name_of(user)?.is_some_and(|name| self.users.contains(&name)) {
            return Ok(true);
        }
        Ok(!self.groups.is_empty() && groups_of(user)?.iter().any(|group| self.groups.contains(group)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(table: &str) -> Result<AccessPolicy, Error> {
        AccessPolicy::read(&Config::from_text(&format!("[access]\n{table}")).unwrap())
    }

    #[test]
    fn an_outside_service_is_open_by_name_or_by_topic() {
        let policy = read("guest-topics = ['whole', 'part.read']").unwrap();
        let open = ["whole.x", "part.read", "part.disconnect"];
        let closed = [
            "wholesale.x",
            "part.write",
            "part.read.more",
            "part",
            "other.disconnect",
        ];
        assert!(open.iter().all(|topic| policy.opens(topic)) && !closed.iter().any(|topic| policy.opens(topic)));
    }

    #[test]
    fn errors_name_the_key() {
        for (table, key) in [
            ("allow-guest-user = 'yes'", "access.allow-guest-user"),
            ("roles.operator.users = []", "operator"),
            ("limits.job-data = 'much'", "access.limits.job-data"),
            (
                &format!("guest-topics = ['{ENCLOSING_SERVICE}.kvs.lookup']"),
                "access.guest-topics",
            ),
        ] {
            assert!(read(table).unwrap_err().text.contains(key), "{table}");
        }
        let limits = read("limits = {job-data = '2K', namespace-writes = 5}").unwrap().limits;
        assert_eq!((limits.job_data, limits.namespace_writes), (2048, 5));
    }
}
