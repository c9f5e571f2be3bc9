// SPDX-License-Identifier: MPL-2.0
//! Who sent a message, and in which roles (RFC 12).

use ferroflux_format::UserId;

/// A set of roles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Roles(pub u32);

impl Roles {
    /// No role: the broker fills them in.
    pub const NONE: Roles = Roles(0);
    /// The user who runs the instance.
    pub const OWNER: Roles = Roles(1);
    /// A guest.
    pub const USER: Roles = Roles(2);
    /// The sender is connected to this very broker.
    pub const LOCAL: Roles = Roles(4);
    /// A guest who may list every job, even in private mode.
    pub const ADMIN: Roles = Roles(8);

    /// Whether every role of `other` is in this set.
    pub fn contains(self, other: Roles) -> bool {
        self.0 & other.0 == other.0
    }

    /// This set and `other`.
    pub const fn with(self, other: Roles) -> Roles {
        Roles(self.0 | other.0)
    }

    /// This set less `other`.
    pub const fn without(self, other: Roles) -> Roles {
        Roles(self.0 & !other.0)
    }
}

/// The credentials of a message. The broker sets them from the socket; only the owner may claim others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cred {
    /// The user.
    pub userid: UserId,
    /// What the user may do.
    pub roles: Roles,
}

impl Cred {
    /// What a client sends, for the broker to fill in.
    pub const UNKNOWN: Cred = Cred { userid: UserId(u32::MAX), roles: Roles::NONE };

    /// The instance owner, on this broker.
    pub fn owner(userid: UserId) -> Cred {
        Cred { userid, roles: Roles::OWNER.with(Roles::LOCAL) }
    }

    /// A guest, on this broker.
    pub fn guest(userid: UserId) -> Cred {
        Cred { userid, roles: Roles::USER.with(Roles::LOCAL) }
    }

    /// Whether this is the instance owner.
    pub fn is_owner(self) -> bool {
        self.roles.contains(Roles::OWNER)
    }

    /// Whether this is the instance owner, or the guest `user`.
    pub fn acts_for(self, user: UserId) -> bool {
        self.is_owner() || (self.roles.contains(Roles::USER) && self.userid == user)
    }
}
