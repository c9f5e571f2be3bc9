// SPDX-License-Identifier: MPL-2.0
//! The declarations of zmq.h that we use.

use std::ffi::{c_char, c_int, c_void};

/// `zmq_msg_t`
#[repr(C, align(8))]
pub struct Msg(pub [u8; 64]);

pub const PAIR: c_int = 0;
pub const REP: c_int = 4;
pub const DEALER: c_int = 5;
pub const ROUTER: c_int = 6;

pub const DONTWAIT: c_int = 1;
pub const SNDMORE: c_int = 2;

pub const POLLIN: c_int = 1;
pub const POLLOUT: c_int = 2;

pub const ROUTING_ID: c_int = 5;
pub const FD: c_int = 14;
pub const EVENTS: c_int = 15;
pub const LINGER: c_int = 17;
pub const RECONNECT_IVL: c_int = 18;
pub const BACKLOG: c_int = 19;
pub const RECONNECT_IVL_MAX: c_int = 21;
pub const MAXMSGSIZE: c_int = 22;
pub const SNDHWM: c_int = 23;
pub const RCVHWM: c_int = 24;
pub const LAST_ENDPOINT: c_int = 32;
pub const ROUTER_MANDATORY: c_int = 33;
pub const IPV6: c_int = 42;
pub const CURVE_SERVER: c_int = 47;
pub const CURVE_PUBLICKEY: c_int = 48;
pub const CURVE_SECRETKEY: c_int = 49;
pub const CURVE_SERVERKEY: c_int = 50;
pub const ZAP_DOMAIN: c_int = 55;
pub const CONNECT_TIMEOUT: c_int = 79;
pub const TCP_MAXRT: c_int = 80;
/// zmq.h lists this as a draft, but every build of libzmq 4.3 has it.
pub const ZAP_ENFORCE_DOMAIN: c_int = 93;

pub const EVENT_DISCONNECTED: u16 = 0x0200;
pub const EVENT_HANDSHAKE_FAILED_NO_DETAIL: u16 = 0x0800;
pub const EVENT_HANDSHAKE_SUCCEEDED: u16 = 0x1000;
pub const EVENT_HANDSHAKE_FAILED_PROTOCOL: u16 = 0x2000;
pub const EVENT_HANDSHAKE_FAILED_AUTH: u16 = 0x4000;

pub const PROTOCOL_ERROR_CRYPTOGRAPHIC: u32 = 0x1100_0001;
pub const PROTOCOL_ERROR_MECHANISM_MISMATCH: u32 = 0x1100_0002;

unsafe extern "C" {
    pub safe fn zmq_errno() -> c_int;
    pub safe fn zmq_strerror(errnum: c_int) -> *const c_char;
    pub safe fn zmq_version(major: &mut c_int, minor: &mut c_int, patch: &mut c_int);

    pub safe fn zmq_ctx_new() -> *mut c_void;
    pub fn zmq_ctx_term(context: *mut c_void) -> c_int;

    pub fn zmq_socket(context: *mut c_void, kind: c_int) -> *mut c_void;
    pub fn zmq_close(socket: *mut c_void) -> c_int;
    pub fn zmq_setsockopt(socket: *mut c_void, option: c_int, value: *const c_void, len: usize) -> c_int;
    pub fn zmq_getsockopt(socket: *mut c_void, option: c_int, value: *mut c_void, len: &mut usize) -> c_int;
    pub fn zmq_bind(socket: *mut c_void, endpoint: *const c_char) -> c_int;
    pub fn zmq_connect(socket: *mut c_void, endpoint: *const c_char) -> c_int;
    pub fn zmq_socket_monitor(socket: *mut c_void, endpoint: *const c_char, events: c_int) -> c_int;
    pub fn zmq_send(socket: *mut c_void, data: *const c_void, len: usize, flags: c_int) -> c_int;

    pub fn zmq_msg_init(msg: *mut Msg) -> c_int;
    pub fn zmq_msg_close(msg: *mut Msg) -> c_int;
    pub fn zmq_msg_recv(msg: *mut Msg, socket: *mut c_void, flags: c_int) -> c_int;
    pub fn zmq_msg_data(msg: *mut Msg) -> *mut c_void;
    pub fn zmq_msg_size(msg: *const Msg) -> usize;
    pub fn zmq_msg_more(msg: *const Msg) -> c_int;

    pub fn zmq_curve_keypair(public_z85: *mut c_char, secret_z85: *mut c_char) -> c_int;
    pub fn zmq_curve_public(public_z85: *mut c_char, secret_z85: *const c_char) -> c_int;
}
