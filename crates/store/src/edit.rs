// SPDX-License-Identifier: MPL-2.0
//! One operation of a transaction, in the form in which it is logged. Its values are already in the log, and its
//! permissions have been checked.

use ferroflux_format::UserId;
use ferroflux_wire::Error;
use ferroflux_wire::binary::{Malformed, Pack, Unpacker};
use ferroflux_wire::proto::kvs::{Key, PRIMARY};
use smol_str::SmolStr;

use crate::tree::{Encoder, StoredValue, TreeEntry};

pub(crate) enum Edit {
    Set(Key, TreeEntry),
    /// The value holds no runs.
    Append(Key, StoredValue),
    Unlink(Key),
    Prune(Key),
    Copy(Key, Key),
    CreateNamespace(SmolStr, UserId),
    RemoveNamespace(SmolStr),
}

impl Edit {
    pub fn encode(&self, encoder: &mut Encoder) -> Result<(), Error> {
        let out = &mut *encoder.out;
        match self {
            Edit::Set(key, entry) => {
                pack_key(out, 0, key);
                encoder.entry(entry)?;
            }
            Edit::Append(key, value) => {
                pack_key(out, 1, key);
                encoder.parts(&value.0)?;
            }
            Edit::Unlink(key) => pack_key(out, 2, key),
            Edit::Prune(key) => pack_key(out, 3, key),
            Edit::Copy(from, to) => {
                pack_key(out, 4, from);
                out.pack_text(&to.namespace);
                out.pack_text(&to.path);
            }
            Edit::CreateNamespace(name, owner) => {
                out.push(5);
                out.pack_text(name);
                out.pack_number(owner.0.into());
            }
            Edit::RemoveNamespace(name) => {
                out.push(6);
                out.pack_text(name);
            }
        }
        Ok(())
    }

    pub fn unpack(input: &mut Unpacker) -> Result<Edit, Malformed> {
        Ok(match input.byte()? {
            0 => Edit::Set(unpack_key(input)?, TreeEntry::unpack(input)?),
            1 => Edit::Append(unpack_key(input)?, StoredValue::unpack(input)?),
            2 => Edit::Unlink(unpack_key(input)?),
            3 => Edit::Prune(unpack_key(input)?),
            4 => Edit::Copy(unpack_key(input)?, unpack_key(input)?),
            5 => Edit::CreateNamespace(input.text()?.into(), UserId(input.number()?)),
            6 => Edit::RemoveNamespace(input.text()?.into()),
            _ => return Err(Malformed),
        })
    }
}

/// Writes the kind of an edit and its key. No namespace has an empty name, so that stands for the primary one.
fn pack_key(out: &mut Vec<u8>, kind: u8, key: &Key) {
    out.push(kind);
    out.pack_text(if key.namespace == PRIMARY { "" } else { &key.namespace });
    out.pack_text(&key.path);
}

fn unpack_key(input: &mut Unpacker) -> Result<Key, Malformed> {
    Ok(match input.text()? {
        "" => Key::from(input.text()?),
        namespace => Key::new(namespace.to_owned(), input.text()?),
    })
}
