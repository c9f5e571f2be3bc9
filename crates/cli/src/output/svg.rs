// SPDX-License-Identifier: MPL-2.0
//! The pieces of SVG that every picture has.

use std::fmt::{self, Formatter};

use ferroflux_format::text;

/// Opens a document with a white background. The caller closes it.
pub fn begin(f: &mut Formatter, (width, height): (f64, f64), font_size: u8) -> fmt::Result {
    write!(
        f,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" "#
    )?;
    writeln!(
        f,
        r#"viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="{font_size}">"#
    )?;
    writeln!(f, r#"<rect width="100%" height="100%" fill="white"/>"#)
}

/// Writes text at a point, which `anchor` makes its `start`, `middle` or `end`.
pub fn label(f: &mut Formatter, (x, y): (f64, f64), anchor: &str, text: &str) -> fmt::Result {
    writeln!(
        f,
        r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{}</text>"#,
        markup(text)
    )
}

/// Escapes text for use as the content of an element.
pub fn markup(text: &str) -> String {
    let text = text::escape(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
