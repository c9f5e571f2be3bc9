// SPDX-License-Identifier: MPL-2.0
//! Real numbers as Python prints them, which is what scripts that read listings expect.

/// Python's `repr`: the shortest digits that read back the same, with `.0` on whole numbers.
pub(super) fn shortest(number: f64) -> String {
    if number.is_nan() {
        "nan".to_owned()
    } else {
        with_signed_exponent(format!("{number:?}"))
    }
}

/// Presentation type `e`.
pub(super) fn scientific(number: f64, decimals: usize) -> String {
    with_signed_exponent(format!("{number:.decimals$e}"))
}

/// Presentation type `g`: `digits` significant digits, without trailing zeros.
pub(super) fn general(number: f64, digits: usize) -> String {
    let decimals = digits.saturating_sub(1);
    let rounded = format!("{number:.decimals$e}");
    let Some((mantissa, exponent)) = split_exponent(&rounded) else {
        return shortest(number);
    };
    if (-4..=decimals as i32).contains(&exponent) {
        let decimals = (decimals as i32 - exponent) as usize;
        without_trailing_zeros(&format!("{number:.decimals$}")).to_owned()
    } else {
        format!("{}e{exponent:+03}", without_trailing_zeros(mantissa))
    }
}

/// Puts `separator` between the thousands of the digits that `number` starts with.
pub(super) fn grouped(number: &str, separator: char) -> String {
    let whole = number.bytes().take_while(u8::is_ascii_digit).count();
    let mut text = String::with_capacity(number.len() + whole / 3);
    for (index, character) in number.chars().enumerate() {
        if index > 0 && index < whole && (whole - index) % 3 == 0 {
            text.push(separator);
        }
        text.push(character);
    }
    text
}

fn split_exponent(number: &str) -> Option<(&str, i32)> {
    let (mantissa, exponent) = number.split_once('e')?;
    Some((mantissa, exponent.parse().ok()?))
}

fn with_signed_exponent(number: String) -> String {
    match split_exponent(&number) {
        Some((mantissa, exponent)) => format!("{mantissa}e{exponent:+03}"),
        None => number,
    }
}

fn without_trailing_zeros(number: &str) -> &str {
    if number.contains('.') {
        number.trim_end_matches('0').trim_end_matches('.')
    } else {
        number
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_print_as_in_python() {
        assert_eq!(
            [0.0, 5400.0, 0.25, 1e16, 1e-5, f64::INFINITY].map(shortest),
            ["0.0", "5400.0", "0.25", "1e+16", "1e-05", "inf"]
        );
        assert_eq!(
            [0.0, 59.999, 1.025, 12345.0, 0.00001234, 1000.0].map(|number| general(number, 4)),
            ["0", "60", "1.025", "1.234e+04", "1.234e-05", "1000"]
        );
        assert_eq!(scientific(1500.0, 2), "1.50e+03");
        assert_eq!(grouped("1234567.8912", ','), "1,234,567.8912");
    }
}
