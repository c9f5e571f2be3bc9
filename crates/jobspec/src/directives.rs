// SPDX-License-Identifier: MPL-2.0
//! Submission directives (RFC 36): options of `flux batch` that are written inside the script, as in `#flux: -N4`.

/// The options on one line, or on several if a triple quote joins them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Directive {
    /// The line that it starts on, from 1.
    pub line: usize,
    /// Its words, with quotes removed. The first is an option.
    pub words: Vec<Vec<u8>>,
}

/// A directive that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {fault}")]
pub struct DirectiveError {
    /// The line, from 1.
    pub line: usize,
    /// The cause.
    pub fault: DirectiveFault,
}

/// The ways in which a directive can be wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DirectiveFault {
    /// It does not begin as the first one did.
    #[error("every directive must begin with {0:?}, as the first does; to disable one, put # after that")]
    Sentinel(String),
    /// It comes after the line that ended the directives.
    #[error("this directive comes after line {0}, which ended the directives; move it up")]
    Stray(usize),
    /// A quote is left open.
    #[error("a quote is not closed")]
    OpenQuote,
    /// Its first word is not an option.
    #[error("a directive must begin with an option, such as -N4, not {0:?}")]
    NotAnOption(String),
}

const TRIPLE_QUOTES: [&[u8]; 2] = [b"\"\"\"", b"'''"];
const TAG_LENGTH: usize = "flux:".len();

/// The prefix and tag with which a line begins, if it is a directive.
fn sentinel_of(line: &[u8]) -> Option<&[u8]> {
    let tag = line
        .utf8_chunks()
        .next()?
        .valid()
        .find(|letter: char| letter.is_alphanumeric() || letter == '_')?;
    matches!(line.get(tag..tag + TAG_LENGTH)?, b"flux:" | b"FLUX:").then(|| &line[..tag + TAG_LENGTH])
}

/// Reads the directives of a script whose lines end in LF.
pub fn parse(script: &[u8]) -> Result<Vec<Directive>, DirectiveError> {
    let mut lines = directive_lines(script)?.into_iter();
    let mut directives = Vec::new();
    while let Some((line, text)) = lines.next() {
        let fail = |fault| DirectiveError { line, fault };
        let words = split_words(text, &mut lines).ok_or(fail(DirectiveFault::OpenQuote))?;
        match words.first() {
            Some(word) if word.starts_with(b"-") => directives.push(Directive { line, words }),
            Some(word) => {
                return Err(fail(DirectiveFault::NotAnOption(
                    String::from_utf8_lossy(word).into_owned(),
                )));
            }
            None => {}
        }
    }
    Ok(directives)
}

/// The number of each line that has the sentinel, and what follows the sentinel there.
fn directive_lines(script: &[u8]) -> Result<Vec<(usize, &[u8])>, DirectiveError> {
    let mut found = Vec::new();
    let (mut first, mut ended_at): (Option<&[u8]>, _) = (None, None);
    for (line, text) in (1..).zip(script.split(|&byte| byte == b'\n')) {
        let fail = |fault| Err(DirectiveError { line, fault });
        match (sentinel_of(text), first, ended_at) {
            (Some(_), _, Some(end)) => return fail(DirectiveFault::Stray(end)),
            (Some(sentinel), Some(first), _) if sentinel != first => {
                return fail(DirectiveFault::Sentinel(String::from_utf8_lossy(first).into_owned()));
            }
            (Some(sentinel), ..) => {
                first = Some(sentinel);
                found.push((line, &text[sentinel.len()..]));
            }
            (None, Some(first), None) => {
                let prefix = first[..first.len() - TAG_LENGTH].trim_ascii_end();
                ended_at = (!text.trim_ascii().is_empty() && !text.starts_with(prefix)).then_some(line);
            }
            (None, ..) => {}
        }
    }
    Ok(found)
}

/// Splits a line as a POSIX shell would, with no expansion. `None` if a quote is left open.
fn split_words<'a>(mut text: &[u8], later: &mut impl Iterator<Item = (usize, &'a [u8])>) -> Option<Vec<Vec<u8>>> {
    let (mut words, mut word) = (Vec::new(), None::<Vec<u8>>);
    while let Some((&byte, mut rest)) = text.split_first() {
        if let Some(quote) = TRIPLE_QUOTES.into_iter().find(|quote| text.starts_with(quote)) {
            let inside = &text[quote.len()..];
            if inside.trim_ascii().is_empty() {
                word.get_or_insert_default().extend(block(quote, later)?);
                break;
            }
            let end = inside.windows(quote.len()).position(|window| window == quote)?;
            word.get_or_insert_default().extend(&inside[..end]);
            text = &inside[end + quote.len()..];
            continue;
        }
        match byte {
            b'#' if word.is_none() => break,
            b' ' | b'\t' => words.extend(word.take()),
            b'\'' | b'"' => rest = quoted(byte, rest, word.get_or_insert_default())?,
            b'\\' => word.get_or_insert_default().push(*rest.split_off_first()?),
            _ => word.get_or_insert_default().push(byte),
        }
        text = rest;
    }
    words.extend(word);
    Some(words)
}

/// Copies up to the closing quote, and returns what follows it.
fn quoted<'a>(quote: u8, mut text: &'a [u8], word: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        match *text.split_off_first()? {
            byte if byte == quote => return Some(text),
            b'\\' if quote == b'"' && text.first().is_some_and(|next| b"\"\\$`".contains(next)) => {
                word.push(*text.split_off_first()?);
            }
            byte => word.push(byte),
        }
    }
}

/// The lines up to the one that ends in `quote`, without the indentation that they share.
fn block<'a>(quote: &[u8], later: &mut impl Iterator<Item = (usize, &'a [u8])>) -> Option<Vec<u8>> {
    let mut lines = Vec::new();
    loop {
        let (_, line) = later.next()?;
        if let Some(last) = line.trim_ascii_end().strip_suffix(quote) {
            lines.push(last);
            break;
        }
        lines.push(line);
    }
    let filled = lines.iter().filter(|line| !line.trim_ascii().is_empty());
    let indent = filled
        .map(|line| line.len() - line.trim_ascii_start().len())
        .min()
        .unwrap_or(0);
    let unindented = |line: &'a [u8]| {
        if line.trim_ascii().is_empty() {
            &[][..]
        } else {
            &line[indent..]
        }
    };
    Some(lines.into_iter().map(unindented).collect::<Vec<_>>().join(&b'\n'))
}

/// The first line that is a directive to another batch system, with its number and that system's name.
pub fn foreign(script: &[u8]) -> Option<(usize, &'static str)> {
    const SYSTEMS: [(&[u8], &str); 4] = [
        (b"#SBATCH", "Slurm"),
        (b"#PBS ", "PBS"),
        (b"#BSUB ", "LSF"),
        (b"#$ -", "Grid Engine"),
    ];
    (1..).zip(script.split(|&byte| byte == b'\n')).find_map(|(line, text)| {
        SYSTEMS
            .iter()
            .find(|(sentinel, _)| text.starts_with(sentinel))
            .map(|&(_, system)| (line, system))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(script: &str) -> Vec<String> {
        let words = parse(script.as_bytes())
            .unwrap()
            .into_iter()
            .flat_map(|directive| directive.words);
        words.map(|word| String::from_utf8(word).unwrap()).collect()
    }

    fn fault(script: &str) -> (usize, DirectiveFault) {
        parse(script.as_bytes())
            .map_err(|error| (error.line, error.fault))
            .unwrap_err()
    }

    #[test]
    fn any_comment_syntax_is_a_prefix() {
        assert_eq!(
            words("#!/bin/sh\n#FLUX: -N4  # four\n\n# why:\n#FLUX: -c 2\nls"),
            ["-N4", "-c", "2"]
        );
        assert_eq!(words("--\n-- flux: -N1 -x\n--\n-- flux: # -n2\nrun()"), ["-N1", "-x"]);
        assert_eq!(words("\"\"\"\nflux: -N1\nprose\nflux: -n2\n\"\"\""), ["-N1", "-n2"]);
        assert_eq!(words("#\u{a0}flux: -N1\n"), ["-N1"]);
        assert!(words("echo flux: -N1\n_flux: x\n# éflux: x").is_empty());
    }

    #[test]
    fn quotes_are_those_of_a_shell_and_triple() {
        let script = r#"#flux: -a="b \"c\" \d" -e='"' -f=\ g#h '' -i='''It's a "job"''' -j"#;
        assert_eq!(
            words(script),
            [r#"-a=b "c" \d"#, "-e=\"", "-f= g#h", "", r#"-i=It's a "job""#, "-j"]
        );
    }

    #[test]
    fn a_block_loses_its_common_indentation() {
        let script = "# flux: --conf=\"\"\"\n# flux: [a]\n# flux:\n# flux:   b = \"#\"\n# flux: \"\"\"\n# flux: -x";
        assert_eq!(words(script), ["--conf=[a]\n\n  b = \"#\"\n", "-x"]);
    }

    #[test]
    fn a_fault_has_its_line() {
        assert_eq!(fault("#flux: -N1\nls\n#flux: -n1"), (3, DirectiveFault::Stray(2)));
        assert_eq!(
            fault("#flux: -N1\n##flux: -n1"),
            (2, DirectiveFault::Sentinel("#flux:".into()))
        );
        assert_eq!(fault("\n#flux: -a='b"), (2, DirectiveFault::OpenQuote));
        assert_eq!(fault("#flux: -a='''\n#flux: b"), (1, DirectiveFault::OpenQuote));
        assert_eq!(
            fault("#flux: nodes=4"),
            (1, DirectiveFault::NotAnOption("nodes=4".into()))
        );
    }

    #[test]
    fn other_systems_are_recognized() {
        assert_eq!(foreign(b"#!/bin/sh\n#SBATCH -N1\n"), Some((2, "Slurm")));
        assert_eq!(foreign(b"#!/bin/sh\n##SBATCH -N1\n"), None);
    }
}
