// SPDX-License-Identifier: MPL-2.0
//! The manual page of one command.

use std::io;

use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

/// The name of the page, such as `flux-job-attach`. The command must be part of a tree that has been built.
pub fn title(command: &clap::Command) -> &str {
    command.get_display_name().unwrap_or(command.get_name())
}

/// The page, in roff.
pub fn page(command: &clap::Command) -> io::Result<Vec<u8>> {
    let man = Man::new(command.clone().after_help(None).after_long_help(None))
        .title(title(command).to_uppercase())
        .date("\"\"")
        .source(concat!("Ferroflux ", env!("CARGO_PKG_VERSION")))
        .manual("Ferroflux Manual");
    let mut page = Vec::new();
    man.render(&mut page)?;

    // The text after the options in `--help` is laid out already, so roff must not fill it.
    let mut roff = Roff::new();
    let text = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let (notes, examples) = text.split_at(text.rfind("Example").unwrap_or(text.len()));
    let examples: Vec<_> = examples
        .lines()
        .skip(1)
        .map(|line| line.strip_prefix("  ").unwrap_or(line))
        .collect();
    for (heading, lines) in [("NOTES", notes.trim_end().lines().collect()), ("EXAMPLES", examples)] {
        if !lines.is_empty() {
            roff.control("SH", [heading]).control("nf", []);
            for line in lines {
                roff.text([roman(line)]);
            }
            roff.control("fi", []);
        }
    }
    if let Some((group, _)) = command.get_bin_name().and_then(|name| name.rsplit_once(' ')) {
        roff.control("SH", ["SEE ALSO"])
            .text([bold(group.replace(' ', "-")), roman("(1)")]);
    }
    roff.to_writer(&mut page)?;
    Ok(page)
}
