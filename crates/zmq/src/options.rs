// SPDX-License-Identifier: MPL-2.0
//! Socket options, typed. All but the linger time apply only to later binds and connects.

use std::ffi::c_int;
use std::time::Duration;

use crate::{Error, KeyPair, PublicKey, Socket, ffi};

impl Socket {
    /// Sets the name, of 1 to 255 bytes, by which a ROUTER knows this socket.
    pub fn set_routing_id(&self, id: &[u8]) -> Result<(), Error> {
        self.set(ffi::ROUTING_ID, id)
    }

    /// Sets how long queued messages may take to leave once the socket is dropped.
    pub fn set_linger(&self, time: Duration) -> Result<(), Error> {
        self.set_time(ffi::LINGER, time)
    }

    /// Limits the messages queued for each peer. `None` lifts the limit, which starts at 1000.
    pub fn set_send_high_water_mark(&self, messages: Option<u32>) -> Result<(), Error> {
        self.set_int(ffi::SNDHWM, messages.map_or(0, saturate))
    }

    /// Limits the messages queued from each peer. `None` lifts the limit, which starts at 1000.
    pub fn set_recv_high_water_mark(&self, messages: Option<u32>) -> Result<(), Error> {
        self.set_int(ffi::RCVHWM, messages.map_or(0, saturate))
    }

    /// Disconnects a peer that sends a frame larger than this, counting CURVE's 33 bytes.
    pub fn set_max_message_size(&self, bytes: usize) -> Result<(), Error> {
        self.set(ffi::MAXMSGSIZE, &i64::try_from(bytes).unwrap_or(i64::MAX).to_ne_bytes())
    }

    /// Sets how many connections may wait to be accepted.
    pub fn set_backlog(&self, connections: u32) -> Result<(), Error> {
        self.set_int(ffi::BACKLOG, saturate(connections))
    }

    /// Allows IPv6 as well as IPv4.
    pub fn set_ipv6(&self, enable: bool) -> Result<(), Error> {
        self.set_int(ffi::IPV6, enable.into())
    }

    /// Sets the wait before connecting again. It starts at `first` and doubles up to `longest`.
    pub fn set_reconnect_interval(&self, first: Duration, longest: Duration) -> Result<(), Error> {
        self.set_time(ffi::RECONNECT_IVL, first)?;
        self.set_time(ffi::RECONNECT_IVL_MAX, longest)
    }

    /// Gives up one attempt to connect after this time. Zero leaves it to the system.
    pub fn set_connect_timeout(&self, time: Duration) -> Result<(), Error> {
        self.set_time(ffi::CONNECT_TIMEOUT, time)
    }

    /// Closes a TCP connection whose data stays unacknowledged for this long. Zero leaves it to the system.
    pub fn set_tcp_user_timeout(&self, time: Duration) -> Result<(), Error> {
        self.set_time(ffi::TCP_MAXRT, time)
    }

    /// Makes this a CURVE server. It admits the clients that the context's [`crate::Authenticator`] allows, and nobody
    /// if there is none.
    pub fn set_curve_server(&self, keys: &KeyPair) -> Result<(), Error> {
        self.set_int(ffi::ZAP_ENFORCE_DOMAIN, 1)?;
        self.set(ffi::ZAP_DOMAIN, crate::zap::DOMAIN)?;
        self.set_int(ffi::CURVE_SERVER, 1)?;
        self.set(ffi::CURVE_SECRETKEY, keys.secret().as_bytes())
    }

    /// Makes this a CURVE client of the server that has the key `server`.
    pub fn set_curve_client(&self, keys: &KeyPair, server: &PublicKey) -> Result<(), Error> {
        self.set(ffi::CURVE_SERVERKEY, server.as_bytes())?;
        self.set(ffi::CURVE_PUBLICKEY, keys.public().as_bytes())?;
        self.set(ffi::CURVE_SECRETKEY, keys.secret().as_bytes())
    }

    fn set_time(&self, option: c_int, time: Duration) -> Result<(), Error> {
        self.set_int(option, saturate(time.as_millis()))
    }
}

fn saturate(number: impl TryInto<c_int>) -> c_int {
    number.try_into().unwrap_or(c_int::MAX)
}
