// SPDX-License-Identifier: MPL-2.0
//! The topics behind `flux dump` and `flux restore`.
//!
//! A dump reads a snapshot on another thread, so jobs go on meanwhile.

use std::collections::{BTreeMap, BTreeSet};

use ferroflux_format::UserId;
use ferroflux_service::{Access, CallKey, Caller, Methods};
use ferroflux_store::{OWNER, StoreTransaction};
use ferroflux_wire::proto::kvs::{CreateScratch, Export, Exported, ExportedItem, Identify, Op, Scratch};
use ferroflux_wire::{Errno, Error, Sender};

use super::{Cx, Kvs};

/// The names of scratch namespaces begin with this.
pub(super) const SCRATCH_PREFIX: &str = ".scratch-";

/// An export is sent in parts of about this many bytes, with [`ITEM_COST`] for each item that is not data.
const PART_SIZE: usize = 1 << 20;
const ITEM_COST: usize = 64;

#[derive(Default)]
pub(super) struct Admin {
    exports: BTreeSet<CallKey>,
    scratches: BTreeMap<Sender, Vec<String>>,
    scratches_made: u64,
}

impl Admin {
    pub fn is_exporting(&self) -> bool {
        !self.exports.is_empty()
    }
}

pub(super) fn methods(methods: &mut Methods<Kvs>) {
    methods.defer(Access::Owner, |kvs, Export, caller, cx| {
        let walk = ferroflux_store::Export::new(&kvs.view)?;
        kvs.admin.exports.insert(caller.key().clone());
        kvs.export(walk, caller.clone(), cx);
        Ok(())
    });
    methods.answer(Access::Anyone, |kvs, Identify, _, _| Ok(kvs.life.identity.clone()));
    methods.defer(Access::Owner, create_scratch);
}

impl Kvs {
    /// Ends the exports and removes the scratch namespaces of a caller that has gone.
    pub(super) fn release_all_of(&mut self, sender: &Sender) {
        self.admin.exports.retain(|call| call.sender != *sender);
        if let Some(names) = self.admin.scratches.remove(sender) {
            let ops = names.into_iter().map(Op::RemoveNamespace).collect();
            // If the disk refuses, they go at the next start.
            self.rounds.commit(StoreTransaction::new(ops, OWNER), |_, _, _| {});
        }
    }

    fn export(&mut self, mut walk: ferroflux_store::Export, caller: Caller<Export>, cx: &mut Cx) {
        if !self.admin.exports.contains(caller.key()) {
            return;
        }
        cx.offload(
            move || next_part(&mut walk).map(|items| (items, walk)),
            move |kvs, part, cx| match part {
                Ok((items, walk)) if !items.is_empty() => {
                    cx.reply(&caller, Exported { items });
                    cx.when_drained(&caller.clone(), move |kvs, cx| kvs.export(walk, caller, cx));
                }
                last => {
                    kvs.admin.exports.remove(caller.key());
                    cx.reject(&caller, last.err().unwrap_or(Errno::ENODATA.into()));
                }
            },
        );
    }
}

fn next_part(walk: &mut ferroflux_store::Export) -> Result<Vec<ExportedItem>, Error> {
    let (mut items, mut size) = (Vec::new(), 0);
    while size < PART_SIZE
        && let Some(item) = walk.next().transpose()?
    {
        size += if let ExportedItem::Bytes(bytes) = &item {
            bytes.len()
        } else {
            ITEM_COST
        };
        items.push(item);
    }
    Ok(items)
}

fn create_scratch(kvs: &mut Kvs, _: CreateScratch, caller: &Caller<CreateScratch>, _: &mut Cx) -> Result<(), Error> {
    kvs.admin.scratches_made += 1;
    let namespace = format!("{SCRATCH_PREFIX}{}", kvs.admin.scratches_made);
    kvs.admin
        .scratches
        .entry(caller.sender().clone())
        .or_default()
        .push(namespace.clone());
    let ops = vec![
        Op::RemoveNamespace(namespace.clone()),
        Op::CreateNamespace(namespace.clone(), UserId::UNKNOWN),
    ];
    let caller = caller.clone();
    kvs.rounds
        .commit(StoreTransaction::new(ops, OWNER), move |_, result, cx| {
            cx.respond(&caller, result.map(|_| Scratch { namespace }));
        });
    Ok(())
}
