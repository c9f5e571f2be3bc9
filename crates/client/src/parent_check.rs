// SPDX-License-Identifier: MPL-2.0
//! Saying why a broker does not answer.
//!
//! A broker that waits for its parent holds back all requests but those that it answers itself. So a client that has
//! waited for a second, and has yet to hear from any service, asks the broker whether that is the cause.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use ferroflux_wire::proto::broker::{AttrGet, AttrValue};
use ferroflux_wire::{Error, Kind, Matchtag, Message, Target};

use crate::Client;

/// Internal: the attribute that names the parent for which a broker waits. It is empty once the broker has joined.
#[doc(hidden)]
pub const AWAITED_PARENT: &str = "broker.awaited-parent";

/// How long a broker may be silent before it is asked.
const SILENCE: Duration = Duration::from_secs(1);
/// The services of the broker itself that commands call before others. An answer from one of them proves nothing.
const BROKER_SERVICES: [&str; 5] = ["attr", "config", "event", "overlay", "state-machine"];

static EXPLAIN: OnceLock<fn(&str)> = OnceLock::new();

/// Has `explain` called with the name of a broker's parent, when a client of this process is kept waiting because its
/// broker has no connection to that parent. Only the first call has an effect.
pub fn explain_waits(explain: fn(&str)) {
    let _ = EXPLAIN.set(explain);
}

/// How far a client has got in finding out whether its broker waits.
#[derive(Clone, Copy)]
pub(crate) enum ParentCheck {
    /// It asks if it still waits at this time.
    DueAt(Instant),
    /// It has asked, under this tag.
    Asked(Matchtag),
    Done,
}

impl ParentCheck {
    /// The state of a new connection.
    pub fn begin() -> ParentCheck {
        if EXPLAIN.get().is_some() {
            ParentCheck::DueAt(Instant::now() + SILENCE)
        } else {
            ParentCheck::Done
        }
    }

    /// Looks at a message from the broker, and gives it back unless it is the answer.
    pub fn intercept(&mut self, message: Message) -> Option<Message> {
        match (*self, &message.kind) {
            (ParentCheck::DueAt(_), _) if !BROKER_SERVICES.contains(&message.service()) => *self = ParentCheck::Done,
            (ParentCheck::Asked(asked), Kind::Response { tag, .. }) if asked == *tag && message.route.is_empty() => {
                *self = ParentCheck::Done;
                if let (Ok(AttrValue { value, .. }), Some(explain)) = (message.into_result(), EXPLAIN.get())
                    && !value.is_empty()
                {
                    explain(&value);
                }
                return None;
            }
            _ => {}
        }
        Some(message)
    }
}

impl Client {
    /// Call this before waiting for `timeout`. It asks the broker if the time has come, and returns how long to wait
    /// before calling it again.
    pub(crate) fn check_parent(&mut self, timeout: Option<Duration>) -> Result<Option<Duration>, Error> {
        let ParentCheck::DueAt(due) = self.parent_check else {
            return Ok(timeout);
        };
        // A caller that only polls may be waiting for nothing.
        if timeout == Some(Duration::ZERO) {
            return Ok(timeout);
        }
        let left = due.saturating_duration_since(Instant::now());
        if left.is_zero() {
            self.last_tag = self.last_tag.next();
            self.parent_check = ParentCheck::Asked(self.last_tag);
            let question = AttrGet {
                name: AWAITED_PARENT.into(),
            };
            self.encode(&Message::request(question, Target::Any, self.last_tag))?;
        }
        // After a question there is no wait at all, so that the caller sends it first.
        Ok(Some(timeout.map_or(left, |timeout| timeout.min(left))))
    }
}
