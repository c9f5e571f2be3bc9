// SPDX-License-Identifier: MPL-2.0
//! The codec against bytes that were laid out by hand from RFC 3, and against itself.

use ferroflux_format::{Rank, UserId};
use ferroflux_wire::codec::{CodecError, Decoder, encode};
use ferroflux_wire::proto::job_info::Chunk;
use ferroflux_wire::proto::log::LogRecord;
use ferroflux_wire::{
    Body, Bytes, Cred, Empty, Errno, Flags, Hop, Kind, Matchtag, Message, Payload, Raw, Roles, Route, Target,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const STREAM_MAGIC: u32 = 0xffee_0012;

fn decode(chunks: &[&[u8]]) -> Result<Vec<Message>, CodecError> {
    let (mut decoder, mut messages) = (Decoder::default(), Vec::new());
    for chunk in chunks {
        decoder.feed(chunk, |message| messages.push(message))?;
    }
    Ok(messages)
}

fn framed(body: &[u8]) -> Vec<u8> {
    [
        &STREAM_MAGIC.to_ne_bytes()[..],
        &(body.len() as u32).to_be_bytes(),
        body,
    ]
    .concat()
}

const HEADER: &[u8] = b"\x14\x8e\x01\x01\x0b\xff\xff\xff\xff\0\0\0\0\xff\xff\xff\xff\0\0\0\x07";

#[test]
fn a_request_has_the_bytes_of_the_rfc() {
    let kind = Kind::Request {
        target: Target::Any,
        tag: Matchtag(7),
    };
    let (request, mut bytes) = (Message::new(kind, "a.b", Payload::Bytes("{}\0".into())), Vec::new());
    encode(&request, &mut bytes).unwrap();
    assert_eq!(bytes, framed(&[b"\0\x03a.b\x03{}\0", HEADER].concat()));
    assert_eq!(decode(&[&bytes]).unwrap(), [request]);
}

#[test]
fn older_senders_are_understood() {
    let mut bytes = framed(&[b"\x02r\0\0\x04a.b\0\x03{}\0", HEADER].concat());
    bytes[..4].reverse();
    let [request] = &decode(&[&bytes]).unwrap()[..] else {
        panic!("one message")
    };
    assert_eq!(
        (&*request.topic, &request.route[..]),
        ("a.b", &[Hop::Foreign(b"r"[..].into())][..])
    );
}

#[test]
fn broken_messages_are_refused_with_the_cause() {
    let huge = [STREAM_MAGIC.to_ne_bytes(), u32::MAX.to_be_bytes()].concat();
    for (bytes, cause) in [
        (b"GET / HTTP/1.1".to_vec(), "magic number"),
        (huge, "over the limit"),
        (framed(b""), "no frames"),
        (framed(b"\x05ab"), "longer than the message"),
        (framed(b"\x02ab"), "not a version 1 header"),
        (framed(&[b"\x01r", HEADER].concat()), "no delimiter"),
        (framed(&[b"\0\x03a.b", HEADER].concat()), "payload is missing"),
        (framed(&[b"\0\x01\xff\x01x", HEADER].concat()), "not UTF-8"),
        (framed(&[b"\0\x01a\x01x\x01y", HEADER].concat()), "more frames"),
    ] {
        let error = decode(&[&bytes]).unwrap_err().to_string();
        assert!(error.contains(cause), "{error:?} does not say {cause:?}");
    }
}

fn messages() -> impl Strategy<Value = Message> {
    let (rank, tag) = ((0..9_u32).prop_map(Rank), any::<u32>().prop_map(Matchtag));
    let target = prop_oneof![
        Just(Target::Any),
        rank.clone().prop_map(Target::Rank),
        rank.prop_map(Target::Upstream)
    ];
    let kind = prop_oneof![
        (target, tag.clone()).prop_map(|(target, tag)| Kind::Request { target, tag }),
        (proptest::option::of((1..200_u32).prop_map(Errno)), tag)
            .prop_map(|(error, tag)| Kind::Response { error, tag }),
        any::<u32>().prop_map(|sequence| Kind::Event { sequence }),
        any::<(u32, u32)>().prop_map(|(signal, status)| Kind::Control { signal, status }),
    ];
    let hop =
        "client-0?[0-9]-[0-9]{1,3}|module-1-2|broker-[0-9]|[a-f]{1,300}".prop_map(|text| Hop::parse(text.as_bytes()));
    let payload = proptest::option::of(proptest::collection::vec(any::<u8>(), 0..600).prop_map(Bytes::from));
    let parts = (
        kind,
        "[a-z.]{0,20}",
        payload,
        proptest::collection::vec(hop, 0..4),
        any::<(usize, u32, u32)>(),
    );
    parts.prop_map(|(kind, topic, payload, route, (flags, user, roles))| Message {
        flags: [Flags::NONE, Flags::NO_RESPONSE, Flags::PRIVATE, Flags::STREAMING][flags % 4],
        cred: Cred {
            userid: UserId(user),
            roles: Roles(roles),
        },
        route: if matches!(kind, Kind::Request { .. } | Kind::Response { .. }) {
            route.into()
        } else {
            Route::new()
        },
        ..Message::new(kind, topic, payload.into())
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn messages_survive_any_cutting(sent in proptest::collection::vec(messages(), 1..4), size in 1..900_usize) {
        let mut bytes = Vec::new();
        for message in &sent {
            encode(message, &mut bytes).unwrap();
        }
        prop_assert_eq!(decode(&bytes.chunks(size).collect::<Vec<_>>()).unwrap(), sent);
    }

    #[test]
    fn a_changed_byte_gives_an_error_or_a_message_that_can_be_sent(message in messages(), at: usize, byte: u8) {
        let mut bytes = Vec::new();
        encode(&message, &mut bytes).unwrap();
        let at = at % bytes.len();
        bytes[at] = byte;
        for message in decode(&[&bytes]).unwrap_or_default() {
            let mut again = Vec::new();
            encode(&message, &mut again).unwrap();
            prop_assert_eq!(decode(&[&again]).unwrap().len(), 1);
        }
    }
}

#[test]
fn a_log_record_has_its_severity_where_flux_core_puts_it() {
    let text = Bytes::from("<24>1 2026-01-02T03:04:05.000006Z 1 app 77 - - a b\0");
    let record = LogRecord::decode(Some(text.clone())).unwrap();
    assert_eq!(record.to_string(), "2026-01-02T03:04:05.000006Z app.err[1]: a b");
    assert_eq!(record.encode(), Some(text));
}

#[test]
fn a_message_with_no_room_is_skipped_but_for_its_address() {
    use ferroflux_wire::codec::Decoded;
    let kind = Kind::Request {
        target: Target::Any,
        tag: Matchtag(7),
    };
    let bare = Message {
        route: [Hop::parse(b"r")].into_iter().collect(),
        ..Message::new(kind, "a.b", Payload::None)
    };
    let mut bytes = Vec::new();
    encode(
        &Message {
            payload: Payload::Bytes(vec![1; 100_000].into()),
            ..bare.clone()
        },
        &mut bytes,
    )
    .unwrap();
    let size = bytes.len();
    encode(&bare, &mut bytes).unwrap();
    for chunk_size in [1, 4099, bytes.len()] {
        let (mut decoder, mut arrivals) = (Decoder::default(), Vec::new());
        for chunk in bytes.chunks(chunk_size) {
            decoder
                .feed_within(chunk, size - 1, |decoded| arrivals.push(decoded))
                .unwrap();
            assert!(decoder.expected() < 100);
        }
        assert_eq!(
            arrivals,
            [Decoded::Skipped(bare.clone(), size), Decoded::Whole(bare.clone())]
        );
    }
}

#[test]
fn a_typed_payload_of_any_length_is_sent_as_its_bytes_would_be() {
    let sent = |payload: Payload| {
        let mut stream = b"earlier".to_vec();
        encode(
            &Message::new(Kind::Event { sequence: 1 }, "a.b".to_owned(), payload),
            &mut stream,
        )
        .unwrap();
        stream
    };
    let mut payloads = vec![Payload::of(Empty)];
    for length in [0, 1, 253, 254, 255, 70_000] {
        let data = Bytes::from(vec![7; length]);
        payloads.extend([
            Payload::of(Raw(data.clone())),
            Payload::of(Chunk {
                data,
                end: length == 1,
                is_requeue: false,
            }),
        ]);
    }
    for payload in payloads {
        let bytes = payload.to_bytes();
        let stream = sent(payload);
        assert_eq!(stream, sent(bytes.clone().into()));
        assert_eq!(decode(&[&stream[7..]]).unwrap()[0].payload.to_bytes(), bytes);
    }
}
