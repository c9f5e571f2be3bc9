// SPDX-License-Identifier: MPL-2.0
//! A broker's attributes.

use ferroflux_wire::proto::broker::AttrGet;
use ferroflux_wire::{Errno, Error};

use crate::Client;

impl Client {
    /// Reads an attribute of the broker, such as `size` or `rank`.
    pub fn attr(&mut self, name: &str) -> Result<String, Error> {
        Ok(self.call(&AttrGet { name: name.into() })?.value)
    }

    /// Reads an attribute that need not be set.
    pub fn optional_attr(&mut self, name: &str) -> Result<Option<String>, Error> {
        match self.attr(name) {
            Err(error) if error.errno == Errno::ENOENT => Ok(None),
            other => other.map(Some),
        }
    }
}
