// SPDX-License-Identifier: MPL-2.0
//! The system's database of users. It may be on the network, so an error is kept apart from a user who does not exist.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::{io, ptr};

use ferroflux_format::UserId;

const LARGEST_ENTRY: usize = 1 << 24;

/// The login name of a user.
pub fn name_of(user: UserId) -> io::Result<Option<String>> {
    // SAFETY: `look_up` passes an entry, a buffer of the stated size and a place for the result; the name of an entry
    // that was found is a C string in that buffer.
    look_up(
        |entry, buffer, size, found| unsafe { libc::getpwuid_r(user.0, entry, buffer, size, found) },
        |entry: &libc::passwd| unsafe { CStr::from_ptr(entry.pw_name) }.to_string_lossy().into_owned(),
    )
}

/// The user who has a login name.
pub fn id_of(name: &str) -> io::Result<Option<UserId>> {
    let Ok(name) = CString::new(name) else {
        return Ok(None);
    };
    // SAFETY: the name is a C string, and `look_up` passes an entry, a buffer of the stated size and a result place.
    look_up(
        |entry, buffer, size, found| unsafe { libc::getpwnam_r(name.as_ptr(), entry, buffer, size, found) },
        |entry: &libc::passwd| UserId(entry.pw_uid),
    )
}

/// The names of the groups that a user belongs to, the primary one included. The C library leaves out, with
/// no error, the groups of a source that it can't reach.
pub fn groups_of(user: UserId) -> io::Result<Vec<String>> {
    // SAFETY: as in `name_of`.
    let account = look_up(
        |entry, buffer, size, found| unsafe { libc::getpwuid_r(user.0, entry, buffer, size, found) },
        |entry: &libc::passwd| (unsafe { CStr::from_ptr(entry.pw_name) }.to_owned(), entry.pw_gid),
    );
    let Some((name, primary)) = account? else {
        return Ok(Vec::new());
    };
    let (mut groups, mut count) = (Vec::new(), 0);
    // SAFETY: the name is a C string, and `groups` has room for `count` ids.
    while unsafe { libc::getgrouplist(name.as_ptr(), primary, groups.as_mut_ptr(), &raw mut count) } < 0
        && count as usize > groups.len()
    {
        groups.resize(count as usize, primary);
    }
    groups.truncate(count as usize);
    groups
        .into_iter()
        .filter_map(|group| group_name(group).transpose())
        .collect()
}

fn group_name(group: libc::gid_t) -> io::Result<Option<String>> {
    // SAFETY: as in `name_of`.
    look_up(
        |entry, buffer, size, found| unsafe { libc::getgrgid_r(group, entry, buffer, size, found) },
        |entry: &libc::group| unsafe { CStr::from_ptr(entry.gr_name) }.to_string_lossy().into_owned(),
    )
}

/// Calls one of the `get*_r` functions with a buffer that is large enough, and reads the entry while the buffer lives.
fn look_up<Entry, T>(
    call: impl Fn(*mut Entry, *mut c_char, usize, *mut *mut Entry) -> c_int,
    read: impl FnOnce(&Entry) -> T,
) -> io::Result<Option<T>> {
    let mut buffer = vec![0; 1024];
    loop {
        let (mut entry, mut found) = (MaybeUninit::uninit(), ptr::null_mut());
        match call(entry.as_mut_ptr(), buffer.as_mut_ptr(), buffer.len(), &raw mut found) {
            libc::ERANGE if buffer.len() < LARGEST_ENTRY => buffer.resize(buffer.len() * 4, 0),
            libc::EINTR => {}
            // SAFETY: the call left `found` null, or filled in the entry and pointed `found` at it.
            0 => return Ok(unsafe { found.as_ref() }.map(read)),
            // Some sources say in this way that they have no such entry.
            libc::ENOENT | libc::ESRCH => return Ok(None),
            errno => return Err(io::Error::from_raw_os_error(errno)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn root_is_found_both_ways() {
        assert_eq!(name_of(UserId(0)).unwrap().as_deref(), Some("root"));
        assert_eq!(id_of("root").unwrap(), Some(UserId(0)));
        assert!(groups_of(UserId(0)).unwrap().contains(&"root".to_owned()));
        assert_eq!(id_of("no such\0user").unwrap(), None);
    }
}
