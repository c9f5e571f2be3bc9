// SPDX-License-Identifier: MPL-2.0
//! The end of the service's start: reading back what earlier runs left in the KVS, and dropping old events.
//! Also the checkpoint of the admin state, which stands for the events that are dropped or could not be written.

use std::sync::Arc;
use std::time::Duration;

use ferroflux_format::eventlog::{self, Entry};
use ferroflux_format::{Timestamp, json};
use ferroflux_resource::ResourceSet;
use ferroflux_service::Level;
use ferroflux_wire::proto::kvs::{Apply, KvsValues, Op, ReadMany};
use ferroflux_wire::{Bytes, Empty, Errno, Error};
use serde_json::json;

use super::admin_state::{AdminCheckpoint, AdminState};
use super::discovery::HARDWARE_KEY;
use super::inventory::InstanceInventory;
use super::journal::{self, EVENTLOG_KEY};
use super::{Cx, INVENTORY_KEY, RECORDED_KEY, ResourceService};

const CHECKPOINT_KEY: &str = "checkpoint.resource";
/// How soon a disk that has refused a write is tried again.
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// Reads the KVS, and then finishes the start.
pub fn begin(cx: &mut Cx) {
    let keys = [CHECKPOINT_KEY, EVENTLOG_KEY, INVENTORY_KEY, HARDWARE_KEY, RECORDED_KEY];
    cx.call(ReadMany::from_iter(keys), |service, result, cx| {
        match result.and_then(|stored| service.restore(stored, cx)) {
            Ok(()) => cx.done(),
            Err(error) => cx.fail(error),
        }
    });
}

impl ResourceService {
    fn restore(&mut self, stored: KvsValues, cx: &mut Cx) -> Result<(), Error> {
        let mut values = stored.values.into_iter();
        let mut next = |key: &str| match values.next() {
            Some(Err(error)) if error.errno != Errno::ENOENT => Err(error.context(key)),
            value => Ok(value.and_then(Result::ok).unwrap_or_default()),
        };
        let (checkpoint, log, earlier) = (next(CHECKPOINT_KEY)?, next(EVENTLOG_KEY)?, next(INVENTORY_KEY)?);
        let (hardware, recorded) = (next(HARDWARE_KEY)?, next(RECORDED_KEY)?);
        let is_discovered = self.discovery.is_some() && self.enclosing_job.is_none();
        if is_discovered && !recorded.is_empty() && !earlier.is_empty() && earlier != recorded {
            match InstanceInventory::supplied(&earlier, &self.hosts) {
                Ok(inventory) => {
                    self.inventory = inventory;
                    self.discovery = None;
                }
                Err(error) => cx.log(Level::Error, format_args!("{INVENTORY_KEY} was passed over: {error}")),
            }
        }
        self.limit_inventory(cx);
        self.excluded = self.settings.excluded_from(&self.inventory)?;
        self.replay(&checkpoint, &log, cx);
        self.admin_state
            .apply_properties(Arc::make_mut(&mut self.inventory.resources));

        let context = json!({"ranks": self.monitor.brokers(), "online": "", "nodelist": self.hosts});
        self.journal.post("restart", &context, &self.inventory.resources, cx);
        self.undrain_excluded(cx);
        self.restored = true;
        match &mut self.discovery {
            Some(discovery) => {
                discovery.earlier = ResourceSet::from_json(&earlier).ok();
                discovery.earlier_hardware = json::parse(&hardware).unwrap_or_default();
            }
            None => self.record_inventory(
                "resource-define",
                &json!({"method": self.inventory.method}),
                cx,
                journal::log_failure,
            ),
        }
        self.watch_brokers(cx);
        self.announce(cx);
        Ok(())
    }

    /// Rebuilds the admin state. Damaged entries are reported and skipped, so that the instance can still start.
    fn replay(&mut self, checkpoint: &Bytes, log: &Bytes, cx: &mut Cx) {
        let resources = self.inventory.resources.clone();
        let mut damaged = false;
        let mut report = |place: &str, error: json::JsonError| {
            damaged = true;
            cx.log(
                Level::Error,
                format_args!("{place} is damaged and was passed over: {error}"),
            );
        };
        let checkpoint = (!checkpoint.is_empty()).then(|| json::parse::<AdminCheckpoint>(checkpoint));
        let checkpoint = checkpoint.and_then(|read| read.map_err(|error| report(CHECKPOINT_KEY, error)).ok());
        let checkpoint = checkpoint.unwrap_or_default();
        let since = checkpoint.timestamp;
        self.admin_state = AdminState::from_checkpoint(checkpoint, &resources);
        let mut past = Vec::new();
        for (line, number) in eventlog::lines(log).zip(1..) {
            let replayed = Entry::parse(line).and_then(|entry| {
                if entry.timestamp >= since {
                    self.admin_state.replay(&entry, &resources)?;
                }
                past.push(entry);
                Ok(())
            });
            replayed.unwrap_or_else(|error| report(&format!("line {number} of {EVENTLOG_KEY}"), error));
        }
        let oldest = cx.wall_time() - self.settings.table.history.0;
        let expired = past.iter().take_while(|entry| entry.timestamp < oldest).count();
        // An instance in recovery mode may lack the nodes, and its checkpoint would then forget their drains.
        let kept = (expired > 0 && !damaged && !self.is_in_recovery).then(|| past[expired..].to_vec());
        let now = self.journal.resume(past, since.max(cx.wall_time()));
        if let Some(kept) = kept {
            self.truncate(&kept, now, cx);
        }
    }

    /// Writes the whole admin state once the disk allows. An event that was refused can't simply be appended then,
    /// since a later one may have been written meanwhile, and would be undone by it at the next start.
    pub(super) fn checkpoint_soon(&mut self, cx: &mut Cx) {
        if std::mem::replace(&mut self.journal.is_checkpoint_due, true) {
            return;
        }
        cx.after(RETRY_DELAY, |service, cx| {
            service.journal.is_checkpoint_due = false;
            let time = service.journal.boundary();
            cx.call(
                Apply {
                    ops: vec![service.checkpoint(time)],
                },
                |service, result, cx| {
                    if result.is_err() {
                        service.checkpoint_soon(cx);
                    }
                },
            );
        });
    }

    /// Stores the admin state, in place of all events before `time`.
    fn checkpoint(&self, time: Timestamp) -> Op {
        Op::put(
            CHECKPOINT_KEY,
            json!(self.admin_state.checkpoint(time, &self.inventory.resources)).to_string(),
        )
    }

    /// Cuts the eventlog down to `kept`, and puts the admin state in the checkpoint.
    fn truncate(&self, kept: &[Entry], now: Timestamp, cx: &mut Cx) {
        let mut log = Vec::new();
        for entry in kept {
            entry.append_to(&mut log);
        }
        let ops = vec![self.checkpoint(now), Op::put(EVENTLOG_KEY, log)];
        cx.call(Apply { ops }, |_, result, cx| {
            journal::log_failure(
                result
                    .map(|_| Empty)
                    .map_err(|error| error.context("can't drop old events")),
                cx,
            );
        });
    }
}
