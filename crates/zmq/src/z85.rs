// SPDX-License-Identifier: MPL-2.0
//! Z85 (ZeroMQ RFC 32), the text form of keys: five characters for every four bytes.

const DIGITS: &[u8; 85] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#";

/// Encodes groups of four bytes.
pub fn encode(groups: &[[u8; 4]]) -> String {
    let digits = |group: &[u8; 4]| {
        let value = u32::from_be_bytes(*group);
        (0..5)
            .rev()
            .map(move |place| char::from(DIGITS[(value / 85u32.pow(place) % 85) as usize]))
    };
    groups.iter().flat_map(digits).collect()
}

/// Decodes `text`, if it is Z85.
pub fn decode(text: &str) -> Option<Vec<u8>> {
    let (groups, []) = text.as_bytes().as_chunks::<5>() else {
        return None;
    };
    let mut bytes = Vec::with_capacity(groups.len() * 4);
    for group in groups {
        let value = group.iter().try_fold(0u32, |value, digit| {
            value
                .checked_mul(85)?
                .checked_add(DIGITS.iter().position(|known| known == digit)? as u32)
        })?;
        bytes.extend(value.to_be_bytes());
    }
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_specification() {
        let groups = [[0x86, 0x4F, 0xD2, 0x6F], [0xB5, 0x59, 0xF7, 0x5B]];
        assert_eq!(encode(&groups), "HelloWorld");
        assert_eq!(decode("HelloWorld").unwrap(), groups.as_flattened());
    }

    #[test]
    fn refuses_other_text() {
        for text in ["Hell", "Hell\"", "#####", "Helƒ"] {
            assert_eq!(decode(text), None, "{text}");
        }
    }
}
