// SPDX-License-Identifier: MPL-2.0
//! Python's slices, by which `flux job last` chooses among a user's jobs.

/// A start, a stop and a step that is not zero.
pub(super) type Slice = (Option<i64>, Option<i64>, i64);

pub(super) fn parse_slice(slice: &str) -> Option<Slice> {
    let number = |part: &str| {
        if part.is_empty() {
            Some(None)
        } else {
            part.parse::<i64>().ok().map(Some)
        }
    };
    let parts: Vec<_> = slice
        .strip_prefix('[')?
        .strip_suffix(']')?
        .split(':')
        .map(number)
        .collect::<Option<_>>()?;
    match parts[..] {
        [start, stop] | [start, stop, None] => Some((start, stop, 1)),
        [start, stop, Some(step)] if step != 0 => Some((start, stop, step)),
        _ => None,
    }
}

/// The items that Python would select.
pub(super) fn take_slice<T: Copy>(items: &[T], (start, stop, step): Slice) -> Vec<T> {
    let (length, stride) = (
        items.len() as i64,
        usize::try_from(step.unsigned_abs()).unwrap_or(usize::MAX),
    );
    // Going backwards, an index names the gap after its item rather than the one before.
    let gap = |index: i64| {
        (if index < 0 { index + length } else { index })
            .saturating_add((step < 0).into())
            .clamp(0, length) as usize
    };
    let (low, high) = if step > 0 { (start, stop) } else { (stop, start) };
    let range = items
        .get(low.map_or(0, gap)..high.map_or(items.len(), gap))
        .unwrap_or_default()
        .iter()
        .copied();
    if step > 0 {
        range.step_by(stride).collect()
    } else {
        range.rev().step_by(stride).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_are_those_of_python() {
        let cases: [(&str, &[u8]); 10] = [
            ("[:1]", &[0]),
            ("[:]", &[0, 1, 2, 3, 4]),
            ("[-1:]", &[4]),
            ("[1:99:2]", &[1, 3]),
            ("[3:1]", &[]),
            ("[::-1]", &[4, 3, 2, 1, 0]),
            ("[3:0:-2]", &[3, 1]),
            ("[-2:-99:-1]", &[3, 2, 1, 0]),
            ("[9223372036854775807::-9223372036854775808]", &[4]),
            ("[-99::-1]", &[]),
        ];
        for (slice, expected) in cases {
            assert_eq!(
                take_slice(&[0, 1, 2, 3, 4], parse_slice(slice).unwrap()),
                expected,
                "{slice}"
            );
        }
        for bad in ["", "[1]", "[::0]", "[a:]", ":1", "[1:2:3:4]"] {
            assert_eq!(parse_slice(bad), None, "{bad}");
        }
    }
}
