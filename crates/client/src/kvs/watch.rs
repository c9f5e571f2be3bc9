// SPDX-License-Identifier: MPL-2.0
//! Following a key as it changes.

use std::time::Duration;

use ferroflux_wire::proto::kvs::{self, WatchCancel};
use ferroflux_wire::{Bytes, Error};

use super::{Kvs, LookupFlags, TreeObject, naming, unexpected};
use crate::{Client, Pending};

/// A key that is being watched. It lasts until it ends, is canceled or its connection closes.
///
/// ```
/// use ferroflux_client::kvs::LookupFlags;
///
/// let mut flux = ferroflux_client::Client::connect()?;
/// let mut log = flux.kvs().watch("progress", LookupFlags::WATCH | LookupFlags::APPEND | LookupFlags::WAITCREATE)?;
/// flux.kvs().append("progress", "one")?;
/// flux.kvs().append("progress", "two")?;
/// assert_eq!(log.next(&mut flux)?.unwrap(), "one");
/// assert_eq!(log.next(&mut flux)?.unwrap(), "two");
/// log.cancel(&mut flux)?;
/// # Ok::<(), ferroflux_client::Error>(())
/// ```
#[derive(Debug)]
pub struct Watch {
    pending: Pending<kvs::ClassicWatch>,
    key: String,
    is_stream: bool,
    has_ended: bool,
}

impl Kvs<'_> {
    /// Watches a key. Without [`LookupFlags::WATCH`] or [`LookupFlags::STREAM`] there is one answer, for which
    /// [`LookupFlags::WAITCREATE`] waits.
    pub fn watch(&mut self, key: &str, flags: LookupFlags) -> Result<Watch, Error> {
        self.require_live()?;
        let request = kvs::ClassicWatch {
            key: key.to_owned(),
            namespace: self.namespace.clone(),
            flags,
        };
        let is_stream = flags.has(LookupFlags::WATCH | LookupFlags::STREAM);
        let pending = if is_stream {
            self.flux.send_streaming(&request)
        } else {
            self.flux.send(&request)
        }?;
        Ok(Watch {
            pending,
            key: request.key,
            is_stream,
            has_ended: false,
        })
    }
}

impl Watch {
    /// Waits for the next value, or the next part of one; `None` at the orderly end.
    pub fn next(&mut self, flux: &mut Client) -> Result<Option<Bytes>, Error> {
        let value = |object| {
            if let TreeObject::Val(bytes) = object {
                Ok(bytes)
            } else {
                Err(unexpected())
            }
        };
        self.next_object(flux, None)?.map(value).transpose()
    }

    /// Waits for the next answer of any type. It fails with `ETIMEDOUT` after `timeout`, and may then be called again.
    /// The answer to [`LookupFlags::INITIAL_SENTINEL`] reads as an empty value.
    pub fn next_object(&mut self, flux: &mut Client, timeout: Option<Duration>) -> Result<Option<TreeObject>, Error> {
        if self.has_ended {
            return Ok(None);
        }
        let response = flux.recv_within(timeout, |message| self.pending.matches(message))?;
        let response = response.ok_or(ferroflux_wire::Errno::ETIMEDOUT)?;
        self.has_ended = !self.is_stream || response.is_last_response();
        let found = self.pending.decode(response).map_err(naming(&self.key))?;
        Ok(found.map(|found| found.val.unwrap_or(TreeObject::Val(Bytes::new()))))
    }

    /// Ends the watch.
    pub fn cancel(self, flux: &mut Client) -> Result<(), Error> {
        if self.has_ended {
            Ok(())
        } else {
            let cancel = WatchCancel {
                matchtag: self.pending.tag(),
            };
            flux.cancel(&self.pending, &cancel)
        }
    }
}
