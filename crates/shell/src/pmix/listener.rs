// SPDX-License-Identifier: MPL-2.0
//! The port to which a step's PMIx clients connect. Any user of the node can reach it, so the kernel is asked who owns
//! the other end of each connection.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{fs, io, mem};

use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, listen, socket_with};

use super::socket_owner;

const SOCKET_TABLE: &str = "/proc/net/tcp";
/// A read of the table may skip a socket while others come and go.
const TABLE_READS: usize = 8;
/// The state of an open connection. In other states the table may name no owner.
const ESTABLISHED: &str = "01";

/// A listener on the loopback interface. It does not block.
pub struct PmixListener(TcpListener);

/// The process at the other end of a connection.
pub enum Caller {
    /// A process of this user, with the inode of its socket.
    Own(TcpStream, u64),
    /// A process of the user with this id. Its connection has been closed.
    Other(u32),
}

impl Caller {
    fn new(stream: TcpStream, (user, inode): (u32, u64)) -> Caller {
        if user == rustix::process::geteuid().as_raw() {
            Caller::Own(stream, inode)
        } else {
            Caller::Other(user)
        }
    }
}

impl PmixListener {
    pub fn bind() -> io::Result<PmixListener> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
        bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
        // All tasks may connect before the server runs. The kernel lowers this to its own limit.
        listen(&socket, i32::MAX)?;
        Ok(PmixListener::from(socket))
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Takes up to `limit` waiting connections, and leaves out those that their callers have closed.
    pub fn accept(&self, limit: usize) -> io::Result<Vec<Caller>> {
        let own_address = self.address()?;
        let (mut callers, mut unknown) = (Vec::new(), Vec::new());
        while callers.len() + unknown.len() < limit {
            match self.0.accept() {
                Ok((stream, peer)) => match socket_owner::look_up(peer, own_address) {
                    Some(owner) => callers.push(Caller::new(stream, owner)),
                    None => unknown.push((stream, table_form(peer))),
                },
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(error),
            }
        }
        // Some kernels can't look up a single socket. Their table is slow to read, so it is read once for all callers.
        let own_address = table_form(own_address);
        for _ in 0..TABLE_READS {
            if unknown.is_empty() {
                break;
            }
            let table = fs::read_to_string(SOCKET_TABLE)
                .map_err(|error| io::Error::other(format!("can't read {SOCKET_TABLE}: {error}")))?;
            for (stream, peer) in mem::take(&mut unknown) {
                match find_owner(&table, &peer, &own_address) {
                    Some(owner) => callers.push(Caller::new(stream, owner)),
                    None => unknown.push((stream, peer)),
                }
            }
        }
        Ok(callers)
    }
}

impl From<OwnedFd> for PmixListener {
    fn from(socket: OwnedFd) -> PmixListener {
        PmixListener(socket.into())
    }
}

impl AsFd for PmixListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An address as the table writes it, such as `0100007F:1F90`.
fn table_form(address: SocketAddr) -> String {
    match address {
        SocketAddr::V4(address) => format!(
            "{:08X}:{:04X}",
            u32::from_ne_bytes(address.ip().octets()),
            address.port()
        ),
        SocketAddr::V6(_) => String::new(),
    }
}

/// The user and the inode of the open socket that has these local and remote addresses.
fn find_owner(table: &str, local: &str, remote: &str) -> Option<(u32, u64)> {
    let key = format!(": {local} {remote} {ESTABLISHED} ");
    let (_, rest) = table.split_once(&key)?;
    let fields: Vec<&str> = rest.lines().next()?.split_whitespace().collect();
    let [_queues, _timer, _retransmits, user, _probes, inode, ..] = fields[..] else {
        return None;
    };
    Some((user.parse().ok()?, inode.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_and_a_single_look_up_name_the_same_owner() {
        let listener = PmixListener::bind().unwrap();
        let remote = listener.address().unwrap();
        let client = TcpStream::connect(remote).unwrap();
        let local = client.local_addr().unwrap();
        let status = rustix::fs::fstat(&client).unwrap();
        let owner = (status.st_uid, status.st_ino);
        let in_table = (0..TABLE_READS).find_map(|_| {
            let table = fs::read_to_string(SOCKET_TABLE).unwrap();
            find_owner(&table, &table_form(local), &table_form(remote))
        });
        assert_eq!(in_table, Some(owner));
        assert_eq!(socket_owner::look_up(local, remote).or(in_table), Some(owner));
    }

    #[test]
    fn the_socket_of_a_caller_is_found_while_it_is_open() {
        let listener = PmixListener::bind().unwrap();
        assert!(listener.accept(1).unwrap().is_empty());
        listener.0.set_nonblocking(false).unwrap();
        let client = TcpStream::connect(listener.address().unwrap()).unwrap();
        let inode = rustix::fs::fstat(&client).unwrap().st_ino;
        assert!(matches!(listener.accept(1).unwrap()[..], [Caller::Own(_, found)] if found == inode));
        // The table may give a closed socket to root.
        let client = TcpStream::connect(listener.address().unwrap()).unwrap();
        client.shutdown(std::net::Shutdown::Both).unwrap();
        assert!(listener.accept(1).unwrap().is_empty());
    }
}
