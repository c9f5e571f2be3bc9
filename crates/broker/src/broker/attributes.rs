// SPDX-License-Identifier: MPL-2.0
//! The `attr` service.

use ferroflux_wire::proto::broker::{AttrGet, AttrList, AttrNames, AttrSet, AttrValue};
use ferroflux_wire::{Empty, Error, Hop};

use super::Broker;
use crate::{Access, Methods};

const IMMUTABLE: u32 = 1;

pub(super) fn methods(methods: &mut Methods<Broker>) {
    methods.answer(Access::Anyone, |broker, AttrGet { name }, _, _| {
        let missing = || Error::not_found(format_args!("no attribute is named {name:?}"));
        let value = broker.attributes.get(&name).ok_or_else(missing)?.to_owned();
        Ok(AttrValue {
            value,
            flags: if broker.attributes.is_fixed(&name) {
                IMMUTABLE
            } else {
                0
            },
        })
    });
    methods.answer(Access::Owner, |broker, AttrSet { name, value, force }, caller, _| {
        if matches!(caller.sender().0[..], [Hop::Module(..)]) {
            broker.attributes.set(&name, value);
            return Ok(Empty);
        }
        broker.attributes.change(name, value, force).map(|()| Empty)
    });
    methods.answer(Access::Anyone, |broker, AttrList, _, _| {
        Ok(AttrNames {
            names: broker.attributes.all().keys().cloned().collect(),
        })
    });
}
