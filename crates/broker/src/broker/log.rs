// SPDX-License-Identifier: MPL-2.0
//! The log: a ring of recent records on each broker, with copies to standard error, a file, rank 0 and followers.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};

use ferroflux_format::Rank;
use ferroflux_wire::proto::broker::Shutdown;
use ferroflux_wire::proto::log::{Clear, Dmesg, DmesgCancel, LogRecord};
use ferroflux_wire::{Empty, Error, Flags, Matchtag, Message, Sender};

use super::{Broker, Cx};
use crate::attributes::Attributes;
use crate::{Access, Caller, Level, Methods};

/// A longer text is cut, so that the ring is bounded in bytes too.
const MAX_TEXT_BYTES: usize = 16 << 10;

pub struct BrokerLog {
    ring: VecDeque<LogRecord>,
    file: Option<File>,
    followers: Vec<Caller<Dmesg>>,
    /// The clients that asked for the shutdown, each with the least severe level that it wants to see.
    shutdown_followers: Vec<(Caller<Shutdown>, i32)>,
}

impl BrokerLog {
    pub fn new(rank: Rank, attributes: &Attributes) -> Result<BrokerLog, Error> {
        let open = |path| {
            File::options()
                .append(true)
                .create(true)
                .open(path)
                .map_err(|e| Error::from(e).context(path))
        };
        let file = attributes
            .get("log-filename")
            .filter(|_| rank == Rank::LEADER)
            .map(open)
            .transpose()?;
        Ok(BrokerLog {
            ring: VecDeque::new(),
            file,
            followers: Vec::new(),
            shutdown_followers: Vec::new(),
        })
    }

    pub fn follow_shutdown(&mut self, caller: &Caller<Shutdown>, level: Option<i32>) {
        self.shutdown_followers
            .push((caller.clone(), level.unwrap_or(Level::Info as i32)));
    }

    /// Empties the ring.
    pub fn take_records(&mut self) -> VecDeque<LogRecord> {
        std::mem::take(&mut self.ring)
    }

    pub(super) fn end_shutdown(&mut self, cx: &mut Cx) {
        for (caller, _) in self.shutdown_followers.drain(..) {
            cx.end(&caller);
        }
    }

    pub fn forget(&mut self, sender: &Sender) {
        self.followers.retain(|follower| follower.sender() != sender);
        self.shutdown_followers
            .retain(|(follower, _)| follower.sender() != sender);
    }
}

pub(super) fn methods(methods: &mut Methods<Broker>) {
    methods.answer(Access::Owner, |broker, record: LogRecord, _, cx| {
        broker.append(record, cx);
        Ok(Empty)
    });
    methods.defer(Access::Owner, |broker, Dmesg { follow, nobacklog }, caller, cx| {
        if !nobacklog {
            for record in &broker.log.ring {
                cx.reply(caller, record.clone());
            }
        }
        if follow {
            broker.log.followers.push(caller.clone())
        } else {
            cx.end(caller)
        }
        Ok(())
    });
    methods.answer(Access::Owner, |broker, DmesgCancel(cancel), caller, cx| {
        let key = caller.key_of(cancel.matchtag);
        for follower in broker.log.followers.extract_if(.., |follower| *follower.key() == key) {
            cx.end(&follower);
        }
        Ok(Empty)
    });
    methods.answer(Access::Owner, |broker, Clear, _, _| {
        broker.log.ring.clear();
        Ok(Empty)
    });
}

impl Broker {
    /// Logs for a module, or for the broker itself.
    pub(super) fn write_log(&mut self, source: &str, level: Level, text: String, cx: &mut Cx) {
        self.append(
            LogRecord::new(level, cx.wall_time(), self.rank, source.into(), text),
            cx,
        );
    }

    fn append(&mut self, mut record: LogRecord, cx: &mut Cx) {
        record.text.truncate(record.text.floor_char_boundary(MAX_TEXT_BYTES));
        if record.origin == "-" {
            record.origin = self.rank.to_string();
        }
        let reaches = |threshold| record.level as i32 <= self.attributes.number(threshold);
        let is_own = record.origin == self.rank.to_string();
        let each_prints = self.attributes.get("log-stderr-mode") == Some("local");
        // Rank 0 cannot be told of what happens before a broker has joined, or after its parent is lost.
        let is_alone = self.rank == Rank::LEADER || !self.overlay.is_joined();
        // Each record is printed once: by its own broker if it is critical or can't be forwarded, and else by rank 0.
        let prints = if is_own {
            (each_prints || is_alone) && reaches("log-stderr-level") || reaches("log-critical-level")
        } else {
            !each_prints && reaches("log-stderr-level") && !reaches("log-critical-level")
        };
        let (is_forwarded, is_kept) = (!is_alone && reaches("log-forward-level"), reaches("log-level"));
        if prints {
            let _ = io::stderr().write_all(format!("{record}\n").as_bytes());
        }
        if let Some(file) = &mut self.log.file {
            let _ = file.write_all(format!("{record}\n").as_bytes());
        }
        if is_forwarded {
            let request = Message::request(record.clone(), Rank::LEADER.into(), Matchtag::NONE);
            cx.emit(Message {
                flags: Flags::NO_RESPONSE,
                ..request
            });
        }
        for (follower, _) in self
            .log
            .shutdown_followers
            .iter()
            .filter(|(_, level)| record.level as i32 <= *level)
        {
            cx.reply(follower, record.clone());
        }
        if is_kept {
            for follower in &self.log.followers {
                cx.reply(follower, record.clone());
            }
            self.log.ring.push_back(record);
            let excess = self
                .log
                .ring
                .len()
                .saturating_sub(self.attributes.number("log-ring-size"));
            self.log.ring.drain(..excess);
        }
    }
}
