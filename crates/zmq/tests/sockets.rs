// SPDX-License-Identifier: MPL-2.0
//! A ROUTER and its DEALERs over loopback, driven as an event loop would: by their descriptors alone.

use std::os::fd::AsFd;

use ferroflux_zmq::{Authenticator, Context, EventKind, HandshakeFailure, KeyPair, PublicKey, SendError, Socket};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

struct Server {
    context: Context,
    router: Socket,
    authenticator: Option<Authenticator>,
    endpoint: String,
    key: PublicKey,
}

impl Server {
    fn bind(endpoint: &str, allowed: &KeyPair) -> Self {
        let (context, keys) = (Context::new().unwrap(), KeyPair::generate().unwrap());
        let mut authenticator = Authenticator::new(&context).unwrap();
        authenticator.allow(allowed.public());
        let mut router = context.router().unwrap();
        router.set_curve_server(&keys).unwrap();
        router.set_max_message_size(1 << 20).unwrap();
        router.set_send_high_water_mark(Some(4)).unwrap();
        router.start_monitor().unwrap();
        let endpoint = router.bind(endpoint).unwrap();
        Self {
            context,
            router,
            authenticator: Some(authenticator),
            endpoint,
            key: keys.public(),
        }
    }

    fn dial(&self, keys: &KeyPair, server: &PublicKey) -> Socket {
        let mut dealer = self.context.dealer().unwrap();
        dealer.set_routing_id(b"child").unwrap();
        dealer.set_curve_client(keys, server).unwrap();
        dealer.set_recv_high_water_mark(Some(1)).unwrap();
        dealer.start_monitor().unwrap();
        dealer.connect(&self.endpoint).unwrap();
        dealer
    }

    /// Answers handshakes until `ready` gives a value, sleeping on `source` in between.
    fn until<T>(&self, source: &impl AsFd, mut ready: impl FnMut() -> Option<T>) -> T {
        loop {
            let mut fds = vec![PollFd::new(source, PollFlags::IN)];
            if let Some(authenticator) = &self.authenticator {
                while authenticator.next_verdict().unwrap().is_some() {}
                fds.push(PollFd::new(authenticator, PollFlags::IN));
            }
            if let Some(value) = ready() {
                return value;
            }
            assert_ne!(
                poll(&mut fds, Some(&Timespec { tv_sec: 60, tv_nsec: 0 })),
                Ok(0),
                "no descriptor signalled"
            );
        }
    }

    fn recv(&self, socket: &Socket) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        self.until(socket, || socket.recv(&mut frames).unwrap().then_some(()));
        frames.iter().map(|frame| frame.to_vec()).collect()
    }

    fn event(&self, socket: &Socket) -> EventKind {
        self.until(socket.monitor().unwrap(), || socket.next_event().unwrap())
            .kind
    }
}

const LOOPBACK: &str = "tcp://127.0.0.1:*";

#[test]
fn a_listed_key_exchanges_messages_over_tcp_and_ipc() {
    let (dir, keys) = (tempfile::tempdir().unwrap(), KeyPair::generate().unwrap());
    for endpoint in [
        LOOPBACK,
        "tcp://lo:*",
        &format!("ipc://{}/socket", dir.path().display()),
    ] {
        let server = Server::bind(endpoint, &keys);
        let dealer = server.dial(&keys, &server.key);
        let large = vec![7; 100_000];
        dealer.send([&b"topic"[..], b"", &large]).unwrap();
        assert_eq!(server.recv(&server.router), [&b"child"[..], b"topic", b"", &large]);
        server.router.send(["child", "answer"]).unwrap();
        assert_eq!(server.recv(&dealer), [b"answer"]);
        assert!(!dealer.events().unwrap().readable);

        assert_eq!(server.event(&server.router), EventKind::Connected);
        drop(dealer);
        assert_eq!(server.event(&server.router), EventKind::Disconnected);
    }
}

#[test]
fn an_unlisted_key_is_refused_and_named() {
    let (listed, stranger) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
    let mut server = Server::bind(LOOPBACK, &listed);
    let dealer = server.dial(&stranger, &server.key);
    dealer.send(["hello"]).unwrap();
    let authenticator = server.authenticator.take().unwrap();
    let verdict = server.until(&authenticator, || authenticator.next_verdict().unwrap());
    assert_eq!(
        (verdict.admitted, verdict.key, &*verdict.address),
        (false, Some(stranger.public()), "127.0.0.1")
    );
    assert_eq!(
        server.event(&dealer),
        EventKind::HandshakeFailed(HandshakeFailure::Unauthorized)
    );
    assert!(!server.router.events().unwrap().readable);
}

#[test]
fn a_server_without_an_authenticator_admits_nobody() {
    let (context, keys) = (Context::new().unwrap(), KeyPair::generate().unwrap());
    let router = context.router().unwrap();
    router.set_curve_server(&keys).unwrap();
    let endpoint = router.bind(LOOPBACK).unwrap();
    let server = Server {
        context,
        router,
        authenticator: None,
        endpoint,
        key: keys.public(),
    };
    assert!(matches!(
        server.event(&server.dial(&keys, &server.key)),
        EventKind::HandshakeFailed(_)
    ));
}

#[test]
fn the_wrong_key_for_the_server_is_reported() {
    let keys = KeyPair::generate().unwrap();
    let server = Server::bind(LOOPBACK, &keys);
    let _dealer = server.dial(&keys, &keys.public());
    assert_eq!(
        server.event(&server.router),
        EventKind::HandshakeFailed(HandshakeFailure::WrongKey)
    );
}

#[test]
fn a_router_never_drops_a_message_silently() {
    let keys = KeyPair::generate().unwrap();
    let server = Server::bind(LOOPBACK, &keys);
    assert_eq!(server.router.send(["child", "early"]), Err(SendError::Unreachable));
    let dealer = server.dial(&keys, &server.key);
    dealer.send(["hello"]).unwrap();
    server.recv(&server.router);
    let payload = vec![0; 1 << 16];
    let refusal = (0..10_000).find_map(|_| server.router.send([&b"child"[..], &payload]).err());
    assert_eq!(refusal, Some(SendError::Full));
}

#[test]
fn an_oversized_message_ends_the_connection() {
    let keys = KeyPair::generate().unwrap();
    let server = Server::bind(LOOPBACK, &keys);
    let dealer = server.dial(&keys, &server.key);
    dealer.send([vec![0; 2 << 20]]).unwrap();
    assert_eq!(
        [server.event(&dealer), server.event(&dealer)],
        [EventKind::Connected, EventKind::Disconnected]
    );
}

#[test]
fn a_taken_port_and_a_bad_endpoint_are_errors() {
    let server = Server::bind(LOOPBACK, &KeyPair::generate().unwrap());
    let second = server.context.router().unwrap();
    assert_eq!(second.bind(&server.endpoint).unwrap_err().errno(), libc::EADDRINUSE);
    assert_eq!(second.bind("nonsense").unwrap_err().errno(), libc::EINVAL);
}
