// SPDX-License-Identifier: MPL-2.0
//! Argument lists and environments, each packed into one buffer as exec wants them.

use std::ffi::c_char;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

/// A list of byte strings.
#[derive(Clone, Debug, Default)]
pub struct Strings {
    /// The strings, each followed by NUL. Those that were removed stay here.
    bytes: Vec<u8>,
    spans: Vec<Range<usize>>,
}

impl Strings {
    /// Adds a string at the end.
    pub fn push(&mut self, string: impl AsRef<[u8]>) {
        self.push_joined(&[string.as_ref()]);
    }

    /// The strings, in order.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.spans.iter().map(|span| &self.bytes[span.clone()])
    }

    pub(super) fn push_joined(&mut self, parts: &[&[u8]]) {
        let start = self.bytes.len();
        for part in parts {
            self.bytes.extend_from_slice(part);
        }
        self.spans.push(start..self.bytes.len());
        self.bytes.push(0);
    }

    /// The first string that holds a NUL, which exec would take for its end.
    pub(super) fn find_nul(&self) -> Option<&[u8]> {
        self.iter().find(|string| string.contains(&0))
    }

    /// A pointer to each string and then a null one. They are valid until `self` changes.
    pub(super) fn pointers(&self) -> Vec<*const c_char> {
        let strings = self.spans.iter().map(|span| self.bytes[span.start..].as_ptr().cast());
        strings.chain([std::ptr::null()]).collect()
    }
}

impl<S: AsRef<[u8]>> FromIterator<S> for Strings {
    fn from_iter<I: IntoIterator<Item = S>>(strings: I) -> Strings {
        let mut list = Strings::default();
        for string in strings {
            list.push(string);
        }
        list
    }
}

/// The environment of a new process.
#[derive(Clone, Debug, Default)]
pub struct SpawnEnvironment(pub(super) Strings);

impl SpawnEnvironment {
    /// The environment of this process.
    pub fn inherited() -> SpawnEnvironment {
        let mut environment = SpawnEnvironment::default();
        for (name, value) in std::env::vars_os() {
            environment.add(name.as_bytes(), value.as_bytes());
        }
        environment
    }

    /// Adds a variable that the caller knows to be absent. Unlike [`set`](Self::set), it does not search.
    pub fn add(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.0.push_joined(&[name.as_ref(), b"=", value.as_ref()]);
    }

    /// Sets a variable.
    pub fn set(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.remove(name.as_ref());
        self.add(name, value);
    }

    /// Removes a variable, if it is set.
    pub fn remove(&mut self, name: impl AsRef<[u8]>) {
        let Strings { bytes, spans } = &mut self.0;
        spans.retain(|span| value_in(&bytes[span.clone()], name.as_ref()).is_none());
    }

    /// Removes the variables whose names are not wanted.
    pub fn retain(&mut self, is_wanted: impl Fn(&[u8]) -> bool) {
        let Strings { bytes, spans } = &mut self.0;
        spans.retain(|span| {
            bytes[span.clone()]
                .split(|byte| *byte == b'=')
                .next()
                .is_some_and(&is_wanted)
        });
    }

    /// The value of a variable.
    pub fn get(&self, name: impl AsRef<[u8]>) -> Option<&[u8]> {
        self.0.iter().find_map(|entry| value_in(entry, name.as_ref()))
    }
}

fn value_in<'a>(entry: &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    (entry.get(name.len()) == Some(&b'=') && entry.starts_with(name)).then(|| &entry[name.len() + 1..])
}
