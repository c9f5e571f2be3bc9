// SPDX-License-Identifier: MPL-2.0
//! One guest cannot starve the others of the broker's attention or memory.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use ferroflux_client::{Client, Errno, Error, Uri};
use ferroflux_format::{Rank, UserId};
use ferroflux_wire::proto::broker::{AttrGet, Subscribe};
use ferroflux_wire::{Cred, Empty, Flags, Kind, Matchtag, Message, Payload, Roles, Target, codec};
use rustix::thread::{Uid, set_thread_res_uid};
use serde_json::json;

use crate::harness::Instance;

fn request(topic: &'static str, tag: u32, payload: Payload) -> Message {
    let kind = Kind::Request {
        target: Target::Any,
        tag: Matchtag(tag),
    };
    Message::new(kind, topic, payload)
}

fn ping(tag: u32, bytes: usize) -> Message {
    request(
        "broker.ping",
        tag,
        Payload::Bytes(format!("{{\"pad\":\"{}\"}}\0", "x".repeat(bytes)).into()),
    )
}

fn size(flux: &mut Client) -> Result<String, Error> {
    flux.call(&AttrGet { name: "size".into() })
        .map(|attribute| attribute.value)
}

#[test]
fn a_guests_backlog_holds_up_neither_the_owner_nor_another_guest() {
    const FLOOD: u32 = 3000;
    let instance = Instance::start("");
    let mut flux = instance.client();
    let from = |userid, tag| Message {
        cred: Cred {
            userid: UserId(userid),
            roles: Roles::USER,
        },
        ..ping(tag, 0)
    };
    for message in (1..=FLOOD)
        .map(|tag| from(4242, tag))
        .chain([from(4243, FLOOD + 1), ping(FLOOD + 2, 0)])
    {
        flux.queue_message(&message).unwrap();
    }
    let mut order: Vec<_> = (0..FLOOD + 2).map(|_| flux.recv().unwrap().tag().0).collect();
    assert_eq!(order.last(), Some(&FLOOD));
    order.retain(|&tag| tag <= FLOOD);
    assert!(order.is_sorted());
}

/// An instance that admits guests, with an eighth of 256 descriptors for each.
struct Site {
    instance: Instance,
    uri: Uri,
}

impl Site {
    fn new() -> Site {
        let instance =
            Instance::start(r#"--conf=access.allow-guest-user=true --conf='access.guest-topics=["slow","loud"]'"#);
        let uri = instance.run("chmod 755 .; prlimit --nofile=256 --pid=$(flux getattr broker.pid); echo $FLUX_URI");
        Site {
            instance,
            uri: uri.parse().unwrap(),
        }
    }

    /// A socket has the credentials of the thread that connects it.
    fn as_user<T: Send>(&self, user: u32, connect: impl FnOnce(&Uri) -> T + Send) -> T {
        let (user, uri) = (Uid::from_raw(user), &self.uri);
        let connect = || set_thread_res_uid(user, user, user).map(|()| connect(uri)).unwrap();
        thread::scope(|scope| scope.spawn(connect).join().unwrap())
    }

    fn guest(&self, user: u32) -> Client {
        self.as_user(user, Client::connect_to).unwrap()
    }

    fn socket(&self, user: u32) -> UnixStream {
        let mut socket = self.as_user(user, |uri| UnixStream::connect(uri.path())).unwrap();
        socket.read_exact(&mut [0]).unwrap();
        socket
    }
}

#[test]
#[ignore = "needs root"]
fn connections_and_subscriptions_are_counted_by_user() {
    let site = Site::new();
    let mut clients: Vec<_> = (0..32).map(|_| site.guest(4242)).collect();
    assert_eq!(
        site.as_user(4242, Client::connect_to).err().map(|error| error.errno),
        Some(Errno::EDQUOT)
    );
    let subscribe = Subscribe { topic: "a".into() };
    let pending: Vec<_> = (0..10_000).map(|_| clients[0].queue(&subscribe).unwrap()).collect();
    for pending in &pending {
        assert_eq!(clients[0].wait(pending), Ok(Empty));
    }
    assert!(
        clients[1]
            .call(&subscribe)
            .unwrap_err()
            .text
            .contains("10000 subscriptions")
    );
    assert_eq!(site.guest(4243).call(&subscribe), Ok(Empty));

    drop(clients.swap_remove(0));
    while clients[0].call(&subscribe).is_err() {}
    site.guest(4242);
}

#[test]
#[ignore = "needs root"]
fn a_message_past_a_limit_is_answered_and_the_connection_goes_on() {
    let site = Site::new();
    let mut guest = site.guest(4242);
    let mut refusal = |message: Message| {
        guest.send_message(&message).unwrap();
        guest.recv().unwrap().into_result::<Empty>().unwrap_err().errno
    };
    assert_eq!(refusal(ping(1, 16 << 20)), Errno::EMSGSIZE);
    assert_eq!(
        refusal(Message {
            topic: "x".repeat(2000).into(),
            ..ping(1, 0)
        }),
        Errno::ENAMETOOLONG
    );

    // Eight messages that never end take all of the room that the guest has.
    let mut bytes = Vec::new();
    codec::encode(&ping(1, (16 << 20) - 100), &mut bytes).unwrap();
    let mut stalled: Vec<_> = (0..8).map(|_| site.socket(4242)).collect();
    for socket in &mut stalled {
        socket.write_all(&bytes[..1 << 20]).unwrap();
    }
    assert_eq!(refusal(ping(1, 1 << 20)), Errno::EAGAIN);
    assert_eq!(size(&mut guest).unwrap(), "1");
    site.guest(4243)
        .call_json("broker.ping", json!({"pad": "x".repeat(1 << 20)}))
        .unwrap();
}

#[test]
#[ignore = "needs root"]
fn open_requests_are_counted_by_user() {
    const MOST: u32 = 1 << 17;
    let site = Site::new();
    let mut server = site.instance.client();
    server.offer("slow").unwrap();
    let (mut first, mut second) = (site.guest(4242), site.guest(4242));
    for tag in 1..MOST {
        first.queue_message(&request("slow.wait", tag, Payload::None)).unwrap();
    }
    first.send_message(&request("slow.wait", 1, Payload::None)).unwrap();
    assert!(
        first
            .recv()
            .unwrap()
            .into_result::<Empty>()
            .unwrap_err()
            .text
            .contains("matchtag 1")
    );
    second.send_message(&request("slow.wait", MOST, Payload::None)).unwrap();
    assert_eq!(size(&mut second).unwrap_err().errno, Errno::EAGAIN);
    assert_eq!(size(&mut site.guest(4243)).unwrap(), "1");

    let request = server.next_request().unwrap();
    server.respond(&request, Ok(Empty)).unwrap();
    first.recv().unwrap();
    assert_eq!(size(&mut second).unwrap(), "1");
}

#[test]
#[ignore = "needs root"]
fn a_guest_who_reads_nothing_loses_a_connection_and_no_more() {
    let site = Site::new();
    let mut server = site.instance.client();
    server.offer("loud").unwrap();
    let mut deaf = [site.guest(4242), site.guest(4242)];
    let stream = Message {
        flags: Flags::STREAMING,
        ..request("loud.talk", 1, Payload::None)
    };
    let streams = deaf.each_mut().map(|guest| {
        guest
            .send_message(&stream)
            .and_then(|()| server.next_request())
            .unwrap()
    });
    // Neither is past the limit of one connection.
    let payload = ferroflux_wire::Bytes::from(vec![b' '; 1 << 20]);
    for (stream, megabytes) in streams.iter().zip([200, 100]) {
        let response = stream.clone().answer(Ok(Payload::Bytes(payload.clone()))).unwrap();
        for _ in 0..megabytes {
            server.send_message(&response).unwrap();
        }
    }
    let farewell = server.next_request().unwrap();
    assert_eq!(
        (&*farewell.topic, &farewell.route),
        ("loud.disconnect", &streams[0].route)
    );
    for _ in 0..100 {
        assert!(!deaf[1].recv().unwrap().is_last_response());
    }
    assert!(
        site.guest(4242)
            .call_to(Rank(0), &AttrGet { name: "size".into() })
            .is_ok()
    );
}
