// SPDX-License-Identifier: MPL-2.0
//! The spelling of keys, and their limits.

use std::borrow::Cow;

use ferroflux_wire::proto::kvs::{Key, Symlink};
use ferroflux_wire::{Errno, Error};

/// The most bytes in a key or in the name of a namespace.
pub const MAX_KEY_SIZE: usize = 4096;

/// The most names in a key. Every walk of the tree recurses this deep.
pub const MAX_KEY_DEPTH: usize = 128;

/// The most links that are followed for one key.
pub(crate) const MAX_LINKS: usize = 10;

/// Checks a key, and writes it without empty names. The root is the empty string.
pub fn normalize(path: &str) -> Result<Cow<'_, str>, Error> {
    check_text(path)?;
    let (mut previous, mut is_normal) = (b'.', !path.ends_with('.'));
    for byte in path.bytes() {
        is_normal &= !(byte == b'.' && previous == b'.');
        previous = byte;
    }
    if is_normal {
        return Ok(path.into());
    }
    Ok(path
        .split('.')
        .filter(|name| !name.is_empty())
        .collect::<Vec<_>>()
        .join(".")
        .into())
}

pub(crate) fn check_text(text: &str) -> Result<(), Error> {
    if text.len() > MAX_KEY_SIZE {
        let cause = format_args!(
            "{text:.40}... has {} bytes, and a key may have {MAX_KEY_SIZE}",
            text.len()
        );
        return Err(Error::new(Errno::ENAMETOOLONG, cause));
    }
    if text.contains('\0') {
        Err(Error::invalid(format_args!("{text:?}: a key cannot hold a NUL")))
    } else {
        Ok(())
    }
}

pub(crate) fn check_link(link: &Symlink) -> Result<(), Error> {
    link.namespace
        .iter()
        .chain([&link.target])
        .try_for_each(|text| check_text(text))
}

/// Checks that an entry with `depth` levels below it may be put at the normalized `path`.
pub(crate) fn check_depth(path: &str, depth: u8) -> Result<(), Error> {
    let names = path.bytes().filter(|&byte| byte == b'.').count() + usize::from(!path.is_empty());
    if names + usize::from(depth) > MAX_KEY_DEPTH {
        Err(too_deep().context(format_args!("{path:.80}")))
    } else {
        Ok(())
    }
}

pub(crate) fn too_deep() -> Error {
    Error::new(
        Errno::ENAMETOOLONG,
        format_args!("directories may nest only {MAX_KEY_DEPTH} deep"),
    )
}

pub(crate) fn link_loop(key: &Key) -> Error {
    Error::new(Errno::ELOOP, format_args!("{key}: too many levels of symbolic links"))
}

pub(crate) fn missing(key: &Key) -> Error {
    Error::not_found(format_args!("{key}: no such key"))
}

/// Whether removing a key can free much. The services remove a small key from the record of every job (RFC 16).
pub(crate) fn may_hold_much(key: &Key) -> bool {
    let in_record = key
        .path
        .strip_prefix("job.")
        .and_then(|rest| rest.splitn(5, '.').nth(4));
    !matches!(in_record, Some("exec" | "R"))
}

/// The first name of a normal path, and the rest.
pub(crate) fn split_first(path: &str) -> (&str, &str) {
    path.bytes()
        .position(|byte| byte == b'.')
        .map_or((path, ""), |dot| (&path[..dot], &path[dot + 1..]))
}

pub(crate) fn join(parent: &str, name: &str) -> String {
    if parent.is_empty() {
        name.to_owned()
    } else {
        format!("{parent}.{name}")
    }
}

/// The key that results from following a link in `namespace`, and appending `rest` to its target.
pub(crate) fn follow(link: &Symlink, namespace: &str, rest: &str) -> Key {
    Key::new(
        link.namespace.as_deref().unwrap_or(namespace).to_owned(),
        join(&link.target, rest),
    )
}
