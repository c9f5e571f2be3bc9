// SPDX-License-Identifier: MPL-2.0
//! Writing a task's output as a JSON string. All output passes through here in the loop of rank 0, so it looks at eight
//! bytes at a time where serde looks at one.

const ONES: u64 = u64::MAX / 255;

/// Appends `text` between quotes, exactly as serde would.
pub(super) fn quote(text: &str, out: &mut Vec<u8>) {
    let mut rest = text.as_bytes();
    out.push(b'"');
    loop {
        let (plain, after) = rest.split_at(plain_length(rest));
        out.extend_from_slice(plain);
        let Some((&special, after)) = after.split_first() else {
            break;
        };
        match special {
            b'\n' => out.extend_from_slice(br"\n"),
            b'\t' => out.extend_from_slice(br"\t"),
            b'\r' => out.extend_from_slice(br"\r"),
            0x08 => out.extend_from_slice(br"\b"),
            0x0c => out.extend_from_slice(br"\f"),
            b'"' | b'\\' => out.extend_from_slice(&[b'\\', special]),
            _ => {
                let digit = |value: u8| b"0123456789abcdef"[usize::from(value)];
                out.extend_from_slice(&[b'\\', b'u', b'0', b'0', digit(special >> 4), digit(special & 15)]);
            }
        }
        rest = after;
    }
    out.push(b'"');
}

/// How many bytes at the start need no escape.
fn plain_length(bytes: &[u8]) -> usize {
    // Sets the top bit of the first byte that is below `bound`. The bits of later bytes may be wrong, and are not used.
    let below = |word: u64, bound: u8| word.wrapping_sub(ONES * u64::from(bound)) & !word & (ONES << 7);
    let equal = |word: u64, byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
    let (words, tail) = bytes.as_chunks::<8>();
    for (index, word) in words.iter().map(|word| u64::from_le_bytes(*word)).enumerate() {
        let found = below(word, b' ') | equal(word, b'"') | equal(word, b'\\');
        if found != 0 {
            return 8 * index + found.trailing_zeros() as usize / 8;
        }
    }
    8 * words.len()
        + tail
            .iter()
            .take_while(|&&byte| byte >= b' ' && byte != b'"' && byte != b'\\')
            .count()
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_character_at_every_place_is_written_as_serde_does() {
        for special in ('\0'..='\u{ff}').chain(['ƒ', '€', '🦀']) {
            for place in 0..20 {
                let text = format!("{}{special} !#[]é\"\n{special}", "x".repeat(place));
                let mut out = Vec::new();
                super::quote(&text, &mut out);
                assert_eq!(out, serde_json::to_vec(&text).unwrap(), "{text:?}");
            }
        }
    }
}
