// SPDX-License-Identifier: MPL-2.0
//! Keeping other users away from the server.
//!
//! libpmix listens on a TCP port that every user of the node can reach, and it believes the user id that a client
//! sends. It has no setting for another kind of socket. So its listening descriptor is replaced with a Unix socket in
//! the server's own directory, and the host relays only the connections that it has checked.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::net::sockopt::{socket_acceptconn, socket_domain};
use rustix::net::{AddressFamily, Shutdown, shutdown};

/// These make libevent and libev use `poll`, which follows a descriptor that is replaced. `epoll` does not.
pub const EVENT_LOOP_VARIABLES: [(&str, &str); 2] = [("EVENT_NOEPOLL", "1"), ("LIBEV_FLAGS", "2")];

/// It is relative, since the path of a Unix socket may have only 107 bytes.
const PATH: &str = "socket";

/// Moves libpmix from its TCP port to [`PATH`]. `others` are the [`tcp_listeners`] from before it started.
pub fn make_private(others: &[RawFd]) -> io::Result<()> {
    let number = tcp_listeners()?.into_iter().find(|number| !others.contains(number));
    let number = number.ok_or_else(|| io::Error::other("it listens on none"))?;
    // SAFETY: libpmix keeps its listener open until it is finalized, which it never is.
    let old = unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned()?;
    let new = UnixListener::bind(PATH)?;
    new.set_nonblocking(true)?;
    // SAFETY: the number stays that of a listening socket, and libpmix only accepts from it.
    if unsafe { libc::dup3(new.as_raw_fd(), number, libc::O_CLOEXEC) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // A thread of libpmix still sleeps on the old socket. The shutdown wakes it, but it would go back to sleep there
    // unless the new socket had a connection for it.
    connect()?;
    Ok(shutdown(old, Shutdown::Read)?)
}

pub fn connect() -> io::Result<UnixStream> {
    UnixStream::connect(PATH)
}

/// The descriptors of this process that listen on a TCP port.
pub fn tcp_listeners() -> io::Result<Vec<RawFd>> {
    let mut found = Vec::new();
    for entry in fs::read_dir("/proc/self/fd")? {
        let Ok(number) = entry?.file_name().to_string_lossy().parse::<RawFd>() else {
            continue;
        };
        // SAFETY: it is only asked for its options, which fails harmlessly if it has been closed since.
        let socket = unsafe { BorrowedFd::borrow_raw(number) };
        let is_tcp = matches!(socket_domain(socket), Ok(AddressFamily::INET | AddressFamily::INET6));
        if is_tcp && socket_acceptconn(socket) == Ok(true) {
            found.push(number);
        }
    }
    Ok(found)
}
