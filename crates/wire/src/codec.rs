// SPDX-License-Identifier: MPL-2.0
//! Messages as frames, and frames on a byte stream (RFC 3).
//!
//! A message is its route frames (newest first) and an empty delimiter, its topic, its payload and a header of 20
//! bytes. On a stream it is preceded by a magic number and its length, and each frame by its own length.

use bytes::{Buf, Bytes, BytesMut};
use ferroflux_format::{Rank, UserId};
use smallvec::{SmallVec, smallvec};

use crate::{Cred, Errno, Flags, Hop, Kind, Matchtag, Message, Payload, Roles, Route, Target};

/// The largest message: a blob of 1 GiB, and room for the rest.
pub const MAX_MESSAGE_BYTES: usize = (1 << 30) + (1 << 20);
/// The most frames in a message, and so the longest route.
pub const MAX_FRAMES: usize = 20_000;
/// The longest topic or route frame.
pub const MAX_NAME_BYTES: usize = 4096;
/// A message of up to this size is never skipped.
pub const SMALL_BYTES: usize = 16 << 10;
/// The send buffer to ask for on a busy socket, so that a portion of a job's output passes in one write.
pub const SOCKET_BYTES: usize = 640 << 10;

const STREAM_MAGIC: u32 = 0xffee_0012;
const PREFIX_BYTES: usize = 8;
const LONG_FRAME_PREFIX_BYTES: usize = 5;
const HEADER_BYTES: usize = 20;
const HEADER_MAGIC: u8 = 0x8e;
const VERSION: u8 = 1;
const ANY_RANK: u32 = u32::MAX;

const HAS_TOPIC: u8 = 0x01;
const HAS_PAYLOAD: u8 = 0x02;
const HAS_ROUTE: u8 = 0x08;
const UPSTREAM: u8 = 0x10;

/// Why bytes are not a message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CodecError {
    /// The stream has lost its framing, or is not Flux's protocol.
    #[error("expected the magic number {STREAM_MAGIC:#x} before a message, found {0:#x}")]
    Magic(u32),
    /// The length is over [`MAX_MESSAGE_BYTES`].
    #[error("a message of {0} bytes is over the limit of {MAX_MESSAGE_BYTES}")]
    TooLarge(usize),
    /// The frames are wrong, as the text says.
    #[error("malformed message: {0}")]
    Malformed(&'static str),
}

/// Hands each frame of a message to `sink`, in order.
pub fn for_each_frame(message: &Message, mut sink: impl FnMut(&[u8])) {
    let mut parts = route_and_topic(message, &mut sink);
    if let Some(payload) = message.payload.to_bytes() {
        parts |= HAS_PAYLOAD;
        sink(&payload);
    }
    sink(&header(message, parts));
}

/// Hands the frames before the payload to `sink`, and gives the flags that announce them.
fn route_and_topic(message: &Message, mut sink: impl FnMut(&[u8])) -> u8 {
    let mut parts = 0;
    if matches!(message.kind, Kind::Request { .. } | Kind::Response { .. }) {
        parts |= HAS_ROUTE;
        for hop in message.route.iter().rev() {
            sink(&hop.to_frame());
        }
        sink(&[]);
    }
    if !message.topic.is_empty() {
        parts |= HAS_TOPIC;
        sink(message.topic.as_bytes());
    }
    parts
}

fn header(message: &Message, parts: u8) -> [u8; HEADER_BYTES] {
    let mut flags = message.flags.0 | parts;
    let (kind, first, second) = match message.kind {
        Kind::Request {
            target: Target::Any,
            tag,
        } => (1, ANY_RANK, tag.0),
        Kind::Request {
            target: Target::Rank(rank),
            tag,
        } => (1, rank.0, tag.0),
        Kind::Request {
            target: Target::Upstream(rank),
            tag,
        } => {
            flags |= UPSTREAM;
            (1, rank.0, tag.0)
        }
        Kind::Response { error, tag } => (2, error.map_or(0, |errno| errno.0), tag.0),
        Kind::Event { sequence } => (4, sequence, 0),
        Kind::Control { signal, status } => (8, signal, status),
    };
    let mut header = [0; HEADER_BYTES];
    header[..4].copy_from_slice(&[HEADER_MAGIC, VERSION, kind, flags]);
    let words = [message.cred.userid.0, message.cred.roles.0, first, second];
    for (field, word) in header[4..].chunks_exact_mut(4).zip(words) {
        field.copy_from_slice(&word.to_be_bytes());
    }
    header
}

/// Reads a message from its frames.
pub fn from_frames(frames: &[Bytes]) -> Result<Message, CodecError> {
    use CodecError::Malformed;
    let (header, rest) = frames.split_last().ok_or(Malformed("it has no frames"))?;
    let (kind, flags, cred) = parse_header(header)?;
    let mut rest = rest.iter();
    let mut route = Route::new();
    if flags & HAS_ROUTE != 0 {
        loop {
            match rest.next().ok_or(Malformed("the route has no delimiter"))? {
                frame if frame.is_empty() => break,
                frame => route.push(Hop::parse(name(frame)?)),
            }
        }
        route.reverse();
    }
    let mut part = |flag, missing| {
        (flags & flag != 0)
            .then(|| rest.next().ok_or(Malformed(missing)))
            .transpose()
    };
    let topic = part(HAS_TOPIC, "the topic is missing")?.map_or(Ok(&[][..]), |frame| name(frame))?;
    let topic = str::from_utf8(topic)
        .map_err(|_| Malformed("the topic is not UTF-8"))?
        .to_owned()
        .into();
    let payload = part(HAS_PAYLOAD, "the payload is missing")?.cloned().into();
    if rest.next().is_some() {
        return Err(Malformed("it has more frames than its flags announce"));
    }
    let flags = Flags(flags & !(HAS_TOPIC | HAS_PAYLOAD | HAS_ROUTE | UPSTREAM));
    Ok(Message {
        kind,
        flags,
        cred,
        route,
        topic,
        payload,
    })
}

/// A topic or a hop, without the NUL that older senders end it with.
fn name(frame: &[u8]) -> Result<&[u8], CodecError> {
    match frame {
        _ if frame.len() > MAX_NAME_BYTES => Err(CodecError::Malformed("a topic or route frame is too long")),
        [0] => Err(CodecError::Malformed("a topic or route frame is empty")),
        _ => Ok(frame.strip_suffix(b"\0").unwrap_or(frame)),
    }
}

fn parse_header(mut header: &[u8]) -> Result<(Kind, u8, Cred), CodecError> {
    if header.len() != HEADER_BYTES || header.get_u8() != HEADER_MAGIC || header.get_u8() != VERSION {
        return Err(CodecError::Malformed("its last frame is not a version 1 header"));
    }
    let (kind, flags) = (header.get_u8(), header.get_u8());
    let cred = Cred {
        userid: UserId(header.get_u32()),
        roles: Roles(header.get_u32()),
    };
    let (first, second) = (header.get_u32(), header.get_u32());
    let tag = Matchtag(second);
    let kind = match kind {
        1 if first == ANY_RANK => Kind::Request {
            target: Target::Any,
            tag,
        },
        1 if flags & UPSTREAM != 0 => Kind::Request {
            target: Target::Upstream(Rank(first)),
            tag,
        },
        1 => Kind::Request {
            target: Target::Rank(Rank(first)),
            tag,
        },
        2 => Kind::Response {
            error: (first != 0).then_some(Errno(first)),
            tag,
        },
        4 => Kind::Event { sequence: first },
        8 => Kind::Control {
            signal: first,
            status: second,
        },
        _ => {
            return Err(CodecError::Malformed(
                "its type is not request, response, event or control",
            ));
        }
    };
    Ok((kind, flags, cred))
}

/// Appends a message to a byte stream. One that is too large leaves the stream as it was.
pub fn encode(message: &Message, out: &mut Vec<u8>) -> Result<(), CodecError> {
    let start = out.len();
    out.extend_from_slice(&STREAM_MAGIC.to_ne_bytes());
    out.extend_from_slice(&[0; 4]);
    let mut parts = route_and_topic(message, |frame| append_frame(frame, out));
    if append_payload(&message.payload, out) {
        parts |= HAS_PAYLOAD;
    }
    append_frame(&header(message, parts), out);
    let length = out.len() - start - PREFIX_BYTES;
    if length > MAX_MESSAGE_BYTES {
        out.truncate(start);
        return Err(CodecError::TooLarge(length));
    }
    out[start + 4..start + PREFIX_BYTES].copy_from_slice(&(length as u32).to_be_bytes());
    Ok(())
}

fn append_frame(frame: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&frame_prefix(frame.len()));
    out.extend_from_slice(frame);
}

/// Encodes a payload in place. Its length is known only afterwards, so a short one moves up.
fn append_payload(payload: &Payload, out: &mut Vec<u8>) -> bool {
    let prefix = out.len()..out.len() + LONG_FRAME_PREFIX_BYTES;
    out.resize(prefix.end, 0);
    let is_present = payload.append_to(out);
    let length = out.len() - prefix.end;
    out.splice(
        prefix,
        if is_present {
            frame_prefix(length)
        } else {
            SmallVec::new()
        },
    );
    is_present
}

fn frame_prefix(length: usize) -> SmallVec<[u8; LONG_FRAME_PREFIX_BYTES]> {
    match u8::try_from(length) {
        Ok(short) if short < 0xff => smallvec![short],
        _ => [0xff].into_iter().chain((length as u32).to_be_bytes()).collect(),
    }
}

/// A message that a [`Decoder`] has read.
#[derive(Debug, PartialEq)]
pub enum Decoded {
    /// A message.
    Whole(Message),
    /// A message that was too large, with its size. It has no payload, but it can be answered.
    Skipped(Message, usize),
}

/// The size of a message that is being skipped, and how much of it has yet to arrive.
#[derive(Debug)]
struct Skip {
    total: usize,
    left: usize,
}

/// Cuts a byte stream into messages. Its memory follows the bytes that arrived, never a length that was announced.
#[derive(Debug, Default)]
pub struct Decoder {
    /// The incomplete message. Of one that is skipped, this keeps only the start and the header.
    partial: BytesMut,
    skip: Option<Skip>,
}

impl Decoder {
    /// Takes the next bytes of the stream and hands each message that they complete to `sink`.
    ///
    /// Each message has an allocation of its own, so a service that keeps a payload keeps nothing else alive. After
    /// an error the stream is of no further use.
    pub fn feed(&mut self, bytes: &[u8], mut sink: impl FnMut(Message)) -> Result<(), CodecError> {
        self.feed_within(
            bytes,
            usize::MAX,
            |(Decoded::Whole(message) | Decoded::Skipped(message, _))| sink(message),
        )
    }

    /// Like [`Decoder::feed`], but skips a message that begins here and has over `room` and [`SMALL_BYTES`] bytes.
    pub fn feed_within(
        &mut self,
        mut bytes: &[u8],
        room: usize,
        mut sink: impl FnMut(Decoded),
    ) -> Result<(), CodecError> {
        let room = room.max(SMALL_BYTES);
        while !bytes.is_empty() {
            if self.skip.is_some() {
                if let Some(skipped) = self.skip_bytes(&mut bytes)? {
                    sink(skipped);
                }
                continue;
            }
            // The usual case: a whole message is at the start of the input, and needs no buffering.
            if self.partial.is_empty()
                && let Some(total) = announced_bytes(bytes)?.filter(|&total| total <= room)
                && let Some((whole, rest)) = bytes.split_at_checked(total)
            {
                sink(Decoded::Whole(decode_body(Bytes::copy_from_slice(
                    &whole[PREFIX_BYTES..],
                ))?));
                bytes = rest;
                continue;
            }
            // Otherwise the prefix is buffered first, and then exactly the bytes that it announces.
            let wanted = announced_bytes(&self.partial)?.unwrap_or(PREFIX_BYTES) - self.partial.len();
            let (taken, rest) = bytes.split_at(wanted.min(bytes.len()));
            self.partial.reserve(wanted.min(1 << 20));
            self.partial.extend_from_slice(taken);
            bytes = rest;
            match announced_bytes(&self.partial)? {
                Some(total) if total == self.partial.len() => {
                    sink(Decoded::Whole(decode_body(
                        std::mem::take(&mut self.partial).freeze().slice(PREFIX_BYTES..),
                    )?));
                }
                Some(total) if total > room && self.partial.len() == PREFIX_BYTES => {
                    self.skip = Some(Skip {
                        total,
                        left: total - PREFIX_BYTES,
                    });
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The size of the message that has begun to arrive, if it is being kept.
    pub fn expected(&self) -> usize {
        announced_bytes(&self.partial)
            .ok()
            .flatten()
            .filter(|_| self.skip.is_none())
            .unwrap_or(0)
    }

    /// Consumes bytes of the message that is being skipped, and at its end returns it without its payload. An error
    /// response needs the route and topic at its start and the header at its end, so only those are kept.
    fn skip_bytes(&mut self, bytes: &mut &[u8]) -> Result<Option<Decoded>, CodecError> {
        let Some(Skip { total, left }) = &mut self.skip else {
            return Ok(None);
        };
        let (count, is_kept) = match (SMALL_BYTES / 2).saturating_sub(self.partial.len()) {
            0 if *left > HEADER_BYTES => (*left - HEADER_BYTES, false),
            0 => (*left, true),
            start => (start, true),
        };
        let (taken, rest) = bytes.split_at(count.min(bytes.len()));
        self.partial.extend_from_slice(if is_kept { taken } else { &[] });
        *bytes = rest;
        *left -= taken.len();
        if *left > 0 {
            return Ok(None);
        }
        let total = *total;
        let mut start = std::mem::take(self).partial.split_off(PREFIX_BYTES);
        let mut header = start.split_off(start.len() - HEADER_BYTES);
        header[3] &= !HAS_PAYLOAD;
        // The frames before the payload, which is the first that is cut short.
        let (mut start, mut frames) = (start.freeze(), Vec::new());
        while let Ok(Some(frame)) = next_frame(&mut start) {
            frames.push(frame);
        }
        frames.push(header.freeze());
        Ok(Some(Decoded::Skipped(from_frames(&frames)?, total)))
    }
}

/// The size, with its prefix, of the message that starts here, once the prefix is whole.
fn announced_bytes(mut bytes: &[u8]) -> Result<Option<usize>, CodecError> {
    if bytes.len() < PREFIX_BYTES {
        return Ok(None);
    }
    let (magic, length) = (bytes.get_u32(), bytes.get_u32() as usize);
    if magic != STREAM_MAGIC && magic.swap_bytes() != STREAM_MAGIC {
        return Err(CodecError::Magic(magic));
    }
    if length > MAX_MESSAGE_BYTES {
        return Err(CodecError::TooLarge(length));
    }
    Ok(Some(PREFIX_BYTES + length))
}

fn next_frame(body: &mut Bytes) -> Result<Option<Bytes>, CodecError> {
    const CUT: CodecError = CodecError::Malformed("a frame is longer than the message");
    let Ok(short) = body.try_get_u8() else { return Ok(None) };
    let length = if short == 0xff {
        body.try_get_u32().map_err(|_| CUT)? as usize
    } else {
        short.into()
    };
    if length > body.len() {
        Err(CUT)
    } else {
        Ok(Some(body.split_to(length)))
    }
}

fn decode_body(mut body: Bytes) -> Result<Message, CodecError> {
    let mut frames = SmallVec::<[Bytes; 6]>::new();
    while let Some(frame) = next_frame(&mut body)? {
        if frames.len() == MAX_FRAMES {
            return Err(CodecError::Malformed("it has too many frames"));
        }
        frames.push(frame);
    }
    from_frames(&frames)
}
