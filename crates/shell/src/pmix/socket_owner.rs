// SPDX-License-Identifier: MPL-2.0
//! Asks the kernel who owns one TCP socket, through sock_diag(7). That is a single look-up, whereas a read of
//! `/proc/net/tcp` walks a hash table that grows with the node's memory.

use std::net::{SocketAddr, SocketAddrV4};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_ESTABLISHED: u8 = 1;
/// The size of `nlmsghdr` and `inet_diag_req_v2` together.
const REQUEST_SIZE: u32 = 72;

// These are offsets in the answer, which is an `nlmsghdr` and an `inet_diag_msg`.
const MESSAGE_TYPE: usize = 4;
const STATE: usize = 17;
const USER: usize = 80;
const INODE: usize = 84;

/// The user and the inode of the open socket that has these addresses. It is `None` if there is no such socket, and
/// also if the kernel lacks the module `tcp_diag`.
pub fn look_up(local: SocketAddr, remote: SocketAddr) -> Option<(u32, u64)> {
    let (SocketAddr::V4(local), SocketAddr::V4(remote)) = (local, remote) else {
        return None;
    };
    let protocol = Some(netlink::SOCK_DIAG);
    let kernel = socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        protocol,
    )
    .ok()?;
    // The kernel has answered by the time that this returns.
    send(&kernel, &request(local, remote), SendFlags::empty()).ok()?;
    let mut buffer = [0_u8; 1024];
    let (length, _) = recv(&kernel, &mut buffer[..], RecvFlags::DONTWAIT).ok()?;
    let answer = &buffer[..length];
    let message_type = u16::from_ne_bytes(*answer.get(MESSAGE_TYPE..)?.first_chunk()?);
    if message_type != SOCK_DIAG_BY_FAMILY || *answer.get(STATE)? != TCP_ESTABLISHED {
        return None;
    }
    let number = |offset: usize| Some(u32::from_ne_bytes(*answer.get(offset..)?.first_chunk()?));
    Some((number(USER)?, number(INODE)?.into()))
}

fn request(local: SocketAddrV4, remote: SocketAddrV4) -> Vec<u8> {
    let mut bytes = Vec::new();
    // The header has the size, the type, the flags, and then a sequence number and a sender that are not needed.
    bytes.extend(REQUEST_SIZE.to_ne_bytes());
    bytes.extend(SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    bytes.extend((libc::NLM_F_REQUEST as u16).to_ne_bytes());
    bytes.extend([0; 8]);
    // This asks for a TCP socket in any state, with no further details.
    bytes.extend([libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0]);
    bytes.extend(u32::MAX.to_ne_bytes());
    bytes.extend(local.port().to_be_bytes());
    bytes.extend(remote.port().to_be_bytes());
    // Each address has the room of one of IPv6.
    for address in [local, remote] {
        bytes.extend(address.ip().octets());
        bytes.extend([0; 12]);
    }
    // The socket may be on any interface, and have any cookie.
    bytes.extend([0; 4]);
    bytes.extend([0xff; 8]);
    bytes
}
