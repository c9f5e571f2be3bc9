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
    /// A guest who may list every job in full, even in private mode.
    pub const ADMIN: Roles = Roles(8);
    /// A guest from whom private mode hides the jobs of other users. A broker sets this on a request as it hands the
    /// request to a built-in module, so it follows the configuration and never crosses a connection.
    pub const CONFINED: Roles = Roles(16);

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
    /// The user's roles.
    pub roles: Roles,
}

impl Cred {
    /// The placeholder that a client sends, for the broker to fill in.
    pub const UNKNOWN: Cred = Cred {
        userid: UserId(u32::MAX),
        roles: Roles::NONE,
    };

    /// The instance owner, on this broker.
    pub fn owner(userid: UserId) -> Cred {
        Cred {
            userid,
            roles: Roles::OWNER.with(Roles::LOCAL),
        }
    }

    /// A guest, on this broker.
    pub fn guest(userid: UserId) -> Cred {
        Cred {
            userid,
            roles: Roles::USER.with(Roles::LOCAL),
        }
    }

    /// Whether this is the instance owner.
    pub fn is_owner(self) -> bool {
        self.roles.contains(Roles::OWNER)
    }

    /// Whether this is the instance owner or an admin, from whom nothing is hidden.
    pub fn sees_all(self) -> bool {
        self.is_owner() || self.roles.contains(Roles::ADMIN)
    }

    /// Whether private mode applies: a request about another user's job is answered as if that job did not exist.
    pub fn is_confined(self) -> bool {
        self.roles.contains(Roles::CONFINED)
    }

    /// Whether private mode hides the jobs of `user`.
    pub fn is_blind_to(self, user: UserId) -> bool {
        self.is_confined() && self.userid != user
    }

    /// Whether this is the instance owner, or the guest `user`.
    pub fn acts_for(self, user: UserId) -> bool {
        self.is_owner() || (self.roles.contains(Roles::USER) && self.userid == user)
    }
}
