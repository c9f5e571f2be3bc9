// SPDX-License-Identifier: MPL-2.0
//! Fuzz targets for input from sockets: messages, their payloads, and PMI lines.

use ferroflux_pmi::{KeyScope, PmiAction, PmiRequest, Response, Server, ServerConfig, mapping};
use ferroflux_wire::codec::{self, Decoded, Decoder, SMALL_BYTES};
use ferroflux_wire::proto::{content, ingest, job_info, job_list, kvs, log};
use ferroflux_wire::{Body, Bytes, Hop, Kind, Matchtag, Message, Payload};

use crate::{Target, texts};

pub const STREAM: Target = Target {
    name: "message",
    run: stream,
    seeds: streams,
};

fn streams() -> Vec<Vec<u8>> {
    let kind = Kind::Request {
        target: Default::default(),
        tag: Matchtag(7),
    };
    let route = [Hop::parse(b"client-0-16"), Hop::parse(b"other")].into_iter().collect();
    let request = Message {
        route,
        ..Message::new(kind, "a.b", Payload::Bytes(vec![b'x'; 300].into()))
    };
    let response = request
        .clone()
        .answer(Ok(Payload::None))
        .expect("a request is answered");
    let encoded = |message: Message| {
        let mut bytes = Vec::new();
        codec::encode(&message, &mut bytes).expect("it is small");
        bytes
    };
    [request, response, Message::event("e", Payload::None)]
        .map(encoded)
        .into()
}

fn decode<'a>(chunks: impl IntoIterator<Item = &'a [u8]>, room: usize) -> Option<Vec<Decoded>> {
    let (mut decoder, mut arrivals) = (Decoder::default(), Vec::new());
    chunks
        .into_iter()
        .try_for_each(|chunk| decoder.feed_within(chunk, room, |arrival| arrivals.push(arrival)))
        .ok()?;
    Some(arrivals)
}

fn stream(input: &[u8]) -> bool {
    let whole = decode([input], usize::MAX);
    assert_eq!(decode(input.chunks(7), usize::MAX), whole);
    // The padding can complete a message that is too large for a guest.
    let padded = [input, &[0; SMALL_BYTES], input].concat();
    assert_eq!(decode(padded.chunks(4099), 0), decode([&padded[..]], 0));
    for arrival in whole.iter().flatten() {
        let (Decoded::Whole(message) | Decoded::Skipped(message, _)) = arrival;
        let mut bytes = Vec::new();
        codec::encode(message, &mut bytes).unwrap();
        let _ = decode([&bytes[..]], usize::MAX);
    }
    whole.is_some_and(|arrivals| !arrivals.is_empty())
}

pub const PAYLOAD: Target = Target {
    name: "payload",
    run: payload,
    seeds: payloads,
};

fn payloads() -> Vec<Vec<u8>> {
    let ops = vec![
        kvs::Op::put("a.b", "value"),
        kvs::Op::Mkdir("d".into()),
        kvs::Op::Append("c".into(), "x".into()),
    ];
    let job: job_list::JobInfo = serde_json::from_str(r#"{"id":1,"state":16,"name":"n","nodelist":"n[0-1]"}"#).unwrap();
    let binary = [kvs::Apply { ops }.encode(), job_list::ListPage(vec![job]).encode()];
    let mut seeds = texts(&[
        r#"{"max_entries":0,"attrs":["all"],"constraint":{"and":[{"hostlist":["n[0-3]"]},{"t_run":[">5"]},{"states":["run"]}]}}"#,
        "<14>1 2024-01-01T00:00:00.000000Z 0 broker 7 - - text",
        "sha1-da39a3ee5e6b4b0d3255bfef95601890afd80709",
        &ferroflux_sign::wrap(b"{}", ferroflux_format::UserId(1)),
    ]);
    seeds.extend(binary.into_iter().flatten().map(Vec::from));
    seeds
}

/// The payloads whose decoders are our own, and not derived.
fn payload(input: &[u8]) -> bool {
    fn decodes<T: Body>(input: &Bytes) -> bool {
        T::decode(Some(input.clone())).map(|body| body.encode()).is_ok()
    }
    let decoders = [
        decodes::<kvs::Apply>,
        decodes::<kvs::ClassicCommit>,
        decodes::<kvs::KvsData>,
        decodes::<kvs::KvsValues>,
        decodes::<kvs::Exported>,
        decodes::<job_list::ListJobs>,
        decodes::<job_list::ListedJobs>,
        decodes::<job_list::ListPage>,
        decodes::<job_info::Values>,
        decodes::<job_info::Chunk>,
        decodes::<ingest::SubmitBatch>,
        decodes::<content::Blobref>,
        decodes::<log::LogRecord>,
    ];
    let bytes = Bytes::copy_from_slice(input);
    let is_name = crate::parse::<content::Blobref>(input).is_some();
    decoders.map(|decodes| decodes(&bytes)).contains(&true) | is_name | ferroflux_sign::unwrap(input).is_ok()
}

pub const PMI: Target = Target {
    name: "pmi",
    run: pmi,
    seeds: || {
        texts(&[
            "cmd=init pmi_version=1 pmi_subversion=1\ncmd=get_maxes\ncmd=put kvsname=k key=a value=b c\ncmd=barrier_in\n\
             cmd=get kvsname=k key=a\ncmd=publish_name service=s port=p\ncmd=lookup_name service=s\ncmd=finalize\n",
            "cmd=init pmi_version=1 pmi_subversion=1\nmcmd=spawn\ntotspawns=1\nspawnssofar=1\nendcmd\n\
             cmd=abort exitcode=7 error_msg=no more\n",
            "cmd=get_result rc=0 value=(vector,(0,2,2)) found=TRUE\ncmd=maxes kvsname_max=1 keylen_max=2 vallen_max=3\n",
        ])
    },
};

fn pmi(input: &[u8]) -> bool {
    let mut server = Server::new(ServerConfig {
        kvs_name: "k".into(),
        universe_size: 2,
        appnums: vec![0; 2],
        scope: KeyScope::Whole,
    });
    for line in input.split_inclusive(|&byte| byte == b'\n') {
        server.receive(0, line);
        for chunk in line.chunks(5) {
            server.receive(1, chunk);
        }
        while let Some(action) = server.poll() {
            if let PmiAction::Send { line, .. } = action {
                Response::parse(line.trim_end_matches('\n')).unwrap();
            }
        }
    }
    let is_valid = |line: &str| {
        if let Ok(Response::Get(Ok(value))) = Response::parse(line) {
            assert!(mapping::clique(&value, 1, 4).contains(&1));
        }
        PmiRequest::parse(line).is_ok() | Response::parse(line).is_ok()
    };
    String::from_utf8_lossy(input)
        .lines()
        .filter(|line| is_valid(line))
        .count()
        > 0
}
