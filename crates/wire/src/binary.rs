// SPDX-License-Identifier: MPL-2.0
//! The building blocks of our binary payloads and of the store's files.
//!
//! A number is an unsigned LEB128. A string of bytes is its length, then the bytes. The store's format version
//! depends on these encodings, so they never change.

use crate::Error;

/// Writes to the end of a buffer.
pub trait Pack {
    /// Writes a number.
    fn pack_number(&mut self, number: u64);

    /// Writes a length, then that many bytes.
    fn pack_bytes(&mut self, bytes: &[u8]);

    /// Writes text as its bytes.
    fn pack_text(&mut self, text: &str) {
        self.pack_bytes(text.as_bytes());
    }

    /// Writes a length or a count.
    fn pack_count(&mut self, count: usize) {
        self.pack_number(count as u64);
    }
}

impl Pack for Vec<u8> {
    #[inline]
    fn pack_number(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.push(number as u8);
    }

    #[inline]
    fn pack_bytes(&mut self, bytes: &[u8]) {
        self.pack_count(bytes.len());
        self.extend_from_slice(bytes);
    }
}

/// Binary data that ends early or holds a value out of range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed binary data")]
pub struct Malformed;

impl From<Malformed> for Error {
    fn from(error: Malformed) -> Self {
        Error::protocol(format_args!("bad payload: {error}"))
    }
}

/// Reads what [`Pack`] wrote. No input makes it panic or allocate.
#[derive(Clone, Debug)]
pub struct Unpacker<'a> {
    rest: &'a [u8],
}

impl<'a> Unpacker<'a> {
    /// Starts at the first byte.
    pub fn new(bytes: &'a [u8]) -> Self {
        Unpacker { rest: bytes }
    }

    /// The bytes that have not been read.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// Reads one byte.
    #[inline]
    pub fn byte(&mut self) -> Result<u8, Malformed> {
        self.array().map(|[byte]| byte)
    }

    /// Reads a fixed number of bytes.
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (array, rest) = self.rest.split_first_chunk().ok_or(Malformed)?;
        self.rest = rest;
        Ok(*array)
    }

    /// Reads a number that must fit a `T`.
    pub fn number<T: TryFrom<u64>>(&mut self) -> Result<T, Malformed> {
        let mut number = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return T::try_from(number).map_err(|_| Malformed);
            }
        }
        Err(Malformed)
    }

    /// Reads a length, then that many bytes.
    #[inline]
    pub fn bytes(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.number()?;
        let (bytes, rest) = self.rest.split_at_checked(length).ok_or(Malformed)?;
        self.rest = rest;
        Ok(bytes)
    }

    /// Reads bytes that must be UTF-8.
    pub fn text(&mut self) -> Result<&'a str, Malformed> {
        str::from_utf8(self.bytes()?).map_err(|_| Malformed)
    }

    /// Reads a count, then that many items, each of which takes at least a byte.
    pub fn list<T, C: FromIterator<T>>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<C, Malformed> {
        let count: usize = self.number()?;
        (0..count).map(|_| item(self)).collect()
    }

    /// Checks that nothing is left.
    pub fn finish(self) -> Result<(), Malformed> {
        if self.rest.is_empty() { Ok(()) } else { Err(Malformed) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_text_round_trip() {
        for number in [0, 127, 128, 300, u64::from(u32::MAX) + 1, u64::MAX] {
            let mut buffer = Vec::new();
            buffer.pack_number(number);
            buffer.pack_text("ƒ");
            let mut input = Unpacker::new(&buffer);
            assert_eq!((input.number(), input.text()), (Ok(number), Ok("ƒ")));
            assert_eq!(input.finish(), Ok(()));
        }
    }

    #[test]
    fn short_and_oversized_input_is_refused() {
        assert_eq!(Unpacker::new(&[0x80]).number::<u64>(), Err(Malformed));
        assert_eq!(Unpacker::new(&[0xff; 11]).number::<u64>(), Err(Malformed));
        assert_eq!(Unpacker::new(&[0x80, 2]).number::<u8>(), Err(Malformed));
        assert_eq!(Unpacker::new(&[5, 1]).bytes(), Err(Malformed));
        assert_eq!(
            Unpacker::new(&[0xff, 0xff, 0xff, 0x7f]).list::<_, Vec<_>>(Unpacker::byte),
            Err(Malformed)
        );
    }
}
