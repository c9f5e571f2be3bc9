// SPDX-License-Identifier: MPL-2.0
//! Keeps the lines of one rank's stream whole among those of other ranks.

/// A longer line is passed on in pieces.
const LONGEST_LINE: usize = 1 << 20;

pub struct Lines {
    label: Option<String>,
    partial: Vec<u8>,
}

impl Lines {
    pub fn new(label: Option<String>) -> Lines {
        Lines {
            label,
            partial: Vec::new(),
        }
    }

    /// Takes a piece of the stream, and gives what can be printed.
    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> Vec<u8> {
        let held = self.partial.len();
        self.partial.extend_from_slice(bytes);
        let whole = match memchr::memrchr(b'\n', bytes) {
            _ if is_last => self.partial.len(),
            Some(at) => held + at + 1,
            None if self.partial.len() > LONGEST_LINE => self.partial.len(),
            None => 0,
        };
        let rest = self.partial.split_off(whole);
        let ready = std::mem::replace(&mut self.partial, rest);
        let Some(label) = &self.label else { return ready };
        let mut labelled = Vec::with_capacity(ready.len() * 2);
        for line in ready.split_inclusive(|byte| *byte == b'\n') {
            for part in [label.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"] {
                labelled.extend_from_slice(part);
            }
        }
        labelled
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_waits_for_its_end() {
        for (label, expected) in [
            (None, ["", "ab\n\n", "c"]),
            (Some("1: "), ["", "1: ab\n1: \n", "1: c\n"]),
        ] {
            let mut lines = Lines::new(label.map(String::from));
            let printed = [
                lines.push(b"a", false),
                lines.push(b"b\n\nc", false),
                lines.push(b"", true),
            ];
            assert_eq!(printed, expected.map(str::as_bytes));
        }
    }
}
