// SPDX-License-Identifier: MPL-2.0
//! The local socket: clients that offer services, and clients that misbehave.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use ferroflux_client::{Client, Errno, Uri};
use ferroflux_format::{Rank, UserId};
use ferroflux_wire::proto::broker::AttrGet;
use ferroflux_wire::proto::log::Clear;
use ferroflux_wire::{Cred, Empty, Json, Kind, Matchtag, Message, Payload, Roles, Target, codec};
use serde_json::json;

use crate::harness::Instance;

fn raw_socket(flux: &mut Client) -> UnixStream {
    let mut socket = UnixStream::connect(flux.attr("local-uri").unwrap().parse::<Uri>().unwrap().path()).unwrap();
    let mut verdict = [1];
    socket.read_exact(&mut verdict).unwrap();
    assert_eq!(verdict, [0]);
    socket
}

fn request(topic: &'static str, target: Target, payload: &'static str) -> Message {
    let kind = Kind::Request {
        target,
        tag: Matchtag(1),
    };
    Message::new(kind, topic, Payload::Bytes(payload.into()))
}

#[test]
fn a_client_that_sends_nonsense_loses_only_its_connection() {
    let instance = Instance::start("");
    let mut flux = instance.client();
    let mut socket = raw_socket(&mut flux);
    socket.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert_eq!(socket.read(&mut [0]).unwrap(), 0);
    assert_eq!(flux.attr("size").unwrap(), "1");
    assert!(instance.run("flux dmesg").contains("expected the magic number"));
}

#[test]
fn a_bad_request_gets_an_error_that_names_the_field() {
    let instance = Instance::start("");
    let mut flux = instance.client();
    for (topic, payload, errno, cause) in [
        ("attr.get", "{\"name\": 5}\0", Errno::EPROTO, "name: invalid type"),
        ("attr.get", "{", Errno::EPROTO, "bad payload"),
        ("attr.frob", "{}", Errno::ENOSYS, "no method attr.frob"),
        ("", "{}", Errno::ENOSYS, "No service"),
        ("log.dmesg", "{}", Errno::EPROTO, "streaming flag"),
    ] {
        flux.send_message(&request(topic, Target::Any, payload)).unwrap();
        let error = flux.recv().unwrap().into_result::<Empty>().unwrap_err();
        assert!(error.errno == errno && error.text.contains(cause), "{topic}: {error:?}");
    }
}

#[test]
fn a_client_that_does_not_read_delays_nobody() {
    let instance = Instance::start("");
    let mut flux = instance.client();
    let (mut socket, mut bytes) = (raw_socket(&mut flux), Vec::new());
    let ping = Payload::of(json!({"pad": "x".repeat(100_000)}));
    codec::encode(
        &Message {
            payload: ping,
            ..request("broker.ping", Target::Any, "")
        },
        &mut bytes,
    )
    .unwrap();
    for _ in 0..50 {
        socket.write_all(&bytes).unwrap();
    }
    assert_eq!(flux.attr("size").unwrap(), "1");
    // Nothing was lost meanwhile.
    let (mut decoder, mut answered, mut chunk) = (codec::Decoder::default(), 0, [0; 65536]);
    while answered < 50 {
        let count = socket.read(&mut chunk).unwrap();
        assert_ne!(count, 0);
        decoder.feed(&chunk[..count], |_| answered += 1).unwrap();
    }
}

#[test]
fn a_service_and_its_callers_hear_when_the_other_goes() {
    let instance = Instance::start("-s2");
    let (mut server, mut caller) = (instance.client(), instance.client());
    server.offer("echo").unwrap();
    assert_eq!(caller.offer("echo").unwrap_err().errno, Errno::EEXIST);

    let far = instance.run("flux exec -r 1 flux getattr local-uri");
    let mut far = Client::connect_to(&far.parse().unwrap()).unwrap();
    far.send_message(&request("echo.say", Target::Any, "{\"a\":1}\0"))
        .unwrap();
    let said = server.next_request().unwrap();
    server.respond(&said, said.clone().into_result::<Json>()).unwrap();
    assert_eq!(far.recv().unwrap().into_result::<Json>().unwrap(), json!({"a": 1}));
    drop(far);
    let farewell = server.next_request().unwrap();
    assert_eq!((&*farewell.topic, &farewell.route), ("echo.disconnect", &said.route));

    caller.send_message(&request("echo.say", Rank(0).into(), "")).unwrap();
    server.next_request().unwrap();
    drop(server);
    assert_eq!(
        caller.recv().unwrap().into_result::<Empty>().unwrap_err().errno,
        Errno::ENOSYS
    );
    caller.offer("echo").unwrap();
}

#[test]
fn a_topic_is_the_owners_unless_it_says_otherwise() {
    let instance = Instance::start("");
    let mut flux = instance.client();
    let mut as_guest = |request: Message| {
        flux.send_message(&Message {
            cred: Cred {
                userid: UserId(4242),
                roles: Roles::USER,
            },
            ..request
        })
        .unwrap();
        flux.recv().unwrap().into_result::<Empty>().map_err(|error| error.errno)
    };
    assert_eq!(
        as_guest(Message::request(Clear, Target::Any, Matchtag(1))),
        Err(Errno::EPERM)
    );
    assert_eq!(
        as_guest(Message::request(
            AttrGet { name: "size".into() },
            Target::Any,
            Matchtag(2)
        )),
        Ok(Empty)
    );
}

#[test]
#[ignore = "needs root and setpriv"]
fn another_user_is_refused_even_at_an_open_socket() {
    let script = r#"
        cp "$(type -P flux)" .; chmod 755 . $(flux getattr rundir); chmod 777 ${FLUX_URI#local://}
        fails setpriv --reuid=65534 --regid=65534 --clear-groups ./flux getattr size"#;
    crate::harness::assert_mentions(&crate::harness::inside(script), &["belongs to another user"]);
}
