// SPDX-License-Identifier: MPL-2.0
//! Arguments with fields, such as `{cc}` and `{0.%}`, that each job of a sweep fills in its own way.
//!
//! Braces that can't be a field are left alone, so `{{id}}`, `${HOME}` and `{print $1}` reach the job as typed. All text
//! here is in the encoding of [`ByteString`], so any bytes pass.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::fmt::{Display, Write};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use ferroflux_jobspec::ByteString;

use super::InputRow;

/// A word of a command or the value of an option, as it was typed. Only a [`Fill`] can read it.
#[derive(Clone, Debug)]
pub struct Template(String);

impl From<OsString> for Template {
    fn from(typed: OsString) -> Template {
        Template(ByteString::from_os_str(typed).into_string())
    }
}

/// The options whose values the job's shell searches for tags, as it does the command.
const TAGGED_OPTIONS: [&str; 3] = ["--input", "--output", "--error"];

/// The second expansion that a text goes through after its fields are filled. An input must reach the job unchanged,
/// so it is escaped against that.
#[derive(Clone, Copy, PartialEq)]
enum LaterExpansion {
    None,
    /// The job's shell, which expands `{{tags}}`.
    Shell,
    /// `--env`, which expands `$NAME` after the `=`, and then the shell.
    Environment,
}

/// Escapes `text` so that the job's shell expands no tag in it.
pub fn without_tags(text: &str) -> Cow<'_, str> {
    if !text.split_once("{{").is_some_and(|(_, after)| after.contains("}}")) {
        return text.into();
    }
    text.replace('{', "{{lbrace}}").into()
}

/// The values of the fields for one job. The default fills in nothing.
#[derive(Default)]
pub struct Fill<'a> {
    is_sweep: bool,
    copy: Option<u32>,
    row: Option<&'a InputRow<'a>>,
    /// See [`Fill::with_marker`].
    marker: Option<&'a str>,
    used_copy: Cell<bool>,
    filled_options: RefCell<Vec<String>>,
}

impl<'a> Fill<'a> {
    /// The fields of a job of a sweep.
    pub fn new(row: Option<&'a InputRow<'a>>, copy: Option<u32>) -> Fill<'a> {
        Fill {
            is_sweep: true,
            copy,
            row,
            ..Fill::default()
        }
    }

    /// Fields in which `{cc:LAYOUT}` becomes the layout between two markers, for the number to be put in later. It is an
    /// error wherever the number could be more than text: in a program's name, and in most options.
    pub fn with_marker(marker: &'a str) -> Fill<'a> {
        Fill {
            marker: Some(marker),
            ..Fill::new(None, None)
        }
    }

    /// Whether anything so far had `{cc}`, and so differs from one copy to the next.
    pub fn used_copy(&self) -> bool {
        self.used_copy.get()
    }

    /// The options that had a field, as they would be typed for this job. The counts come first.
    pub fn into_filled_options(self) -> Vec<String> {
        let (mut options, counts) = (self.filled_options.into_inner(), ["-n", "-N", "-c", "-g"]);
        options.sort_by_key(|option| counts.iter().take_while(|count| !option.starts_with(**count)).count());
        options
    }

    /// The words of a command.
    pub fn command(&self, words: &[Template]) -> Result<Vec<ByteString>> {
        let mut command = Vec::with_capacity(words.len());
        for word in words {
            let text = self.expand(&word.0, LaterExpansion::Shell)?;
            if command.is_empty() {
                self.refuse_marker(&text)?;
            }
            command.push(ByteString::from_encoded(text));
        }
        Ok(command)
    }

    /// Like [`Fill::command`], for words that have not been parsed as templates.
    pub fn arguments(&self, words: &[OsString]) -> Result<Vec<ByteString>> {
        self.command(&words.iter().cloned().map(Template::from).collect::<Vec<_>>())
    }

    /// Reads the value of an option with `read`, whose error is given the option's name.
    pub fn read<T>(&self, option: &str, value: &Template, read: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        let later = match option {
            "--env" => LaterExpansion::Environment,
            _ if TAGGED_OPTIONS.contains(&option) => LaterExpansion::Shell,
            _ => LaterExpansion::None,
        };
        let text = self.expand(&value.0, later).with_context(|| option.to_owned())?;
        if text != value.0 {
            if later != LaterExpansion::Shell && option != "--job-name" {
                self.refuse_marker(&text)?;
            }
            let joint = if option.starts_with("--") { "=" } else { "" };
            self.filled_options.borrow_mut().push(format!("{option}{joint}{text}"));
        }
        read(&text).with_context(|| option.to_owned())
    }

    /// Like [`Fill::read`], for an option that may be absent.
    pub fn optional<T>(
        &self,
        option: &str,
        value: &Option<Template>,
        read: impl FnOnce(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        value.as_ref().map(|value| self.read(option, value, read)).transpose()
    }

    /// Parses an option that may be absent.
    pub fn parse<T: FromStr<Err: Display>>(&self, option: &str, value: &Option<Template>) -> Result<Option<T>> {
        self.optional(option, value, |text| text.parse().map_err(|error| anyhow!("{error}")))
    }

    fn refuse_marker(&self, text: &str) -> Result<()> {
        ensure!(
            !self.marker.is_some_and(|marker| text.contains(marker)),
            "the number of the copy is needed here"
        );
        Ok(())
    }

    fn expand<'t>(&self, text: &'t str, later: LaterExpansion) -> Result<Cow<'t, str>> {
        if !self.is_sweep || !text.contains('{') {
            return Ok(text.into());
        }
        let (mut filled, mut rest, mut next_input) = (String::new(), text, 0);
        // Whether the last brace was left as it was typed. The second brace of `{{id}}` begins no field.
        let mut kept_brace = false;
        while let Some((before, after)) = rest.split_once('{') {
            filled.push_str(before);
            let is_second_brace = kept_brace && before.is_empty();
            let value = match after.split_once('}') {
                Some((field, beyond)) if !field.contains('{') && !is_second_brace => self
                    .value(field, before.ends_with('$'), &mut next_input)?
                    .zip(Some(beyond)),
                _ => None,
            };
            kept_brace = value.is_none();
            let (value, beyond) = value.unwrap_or(("{".into(), after));
            match later {
                LaterExpansion::Shell => filled.push_str(&without_tags(&value)),
                LaterExpansion::Environment if filled.contains('=') => {
                    filled.push_str(&without_tags(&value).replace('$', "$$"))
                }
                LaterExpansion::Environment | LaterExpansion::None => filled.push_str(&value),
            }
            rest = beyond;
        }
        Ok((filled + rest).into())
    }

    /// The value of what stands between two braces, or `None` if it is not a field. After `$`, the shell's own
    /// expansions such as `${HOME}` are expected, so an unknown name is no error.
    fn value(&self, field: &str, after_dollar: bool, next_input: &mut usize) -> Result<Option<Cow<'a, str>>> {
        let (name, layout) = field.split_once(':').unwrap_or((field, ""));
        // A column hides a built-in field of its name. `${HOME}` stays the shell's, even if there is a column `home`.
        if let Some(row) = self.row.filter(|_| !after_dollar) {
            if let Some(cell) = row.cell(field)? {
                ensure!(
                    field != "cc" || self.copy.is_none(),
                    "{{cc}} is both a column of the table and the number of the copy: write {{CC}} for the column, and \
                     {{cc:d}} for the number"
                );
                return Ok(Some(cell));
            }
            let is_copy_number = name == "cc" && self.copy.is_some();
            ensure!(
                layout.is_empty() || is_copy_number || row.cell(name)?.is_none(),
                "{{{field}}} cannot be laid out, since the cells of a table are text: write {{{name}}}"
            );
        }
        let value = match (name, self.row) {
            ("cc", _) => {
                self.used_copy.set(true);
                match (self.marker, self.copy) {
                    (Some(marker), _) => Ok(format!("{marker}{layout}{marker}").into()),
                    (None, Some(copy)) => padded(copy.into(), layout),
                    (None, None) => Ok("".into()),
                }
            }
            (_, None) => return Ok(None),
            ("seq", Some(row)) => padded(row.use_sequence(), layout),
            ("seq1", Some(row)) => padded(row.use_sequence() + 1, layout),
            ("lbrace", _) => Ok("{".into()),
            ("rbrace", _) => Ok("}".into()),
            (_, Some(row)) if !could_be_field(field, row.has_table()) => return Ok(None),
            (_, Some(row)) => row.input(field, next_input).map(Cow::from),
        };
        if after_dollar { Ok(value.ok()) } else { value.map(Some) }
    }
}

/// Whether text between braces is meant as a field, so that it is an error if there is no such field.
fn could_be_field(text: &str, has_table: bool) -> bool {
    let fits_a_column = |character: char| has_table && (character.is_alphanumeric() || character == '-');
    let fits = |character: char| character.is_ascii_alphanumeric() || "_.:/%<>".contains(character);
    !text.contains("..")
        && text
            .chars()
            .all(|character| fits(character) || fits_a_column(character))
}

/// How a number is padded: a layout such as `3`, `03` or `03d`.
pub struct NumberLayout {
    width: usize,
    has_zeros: bool,
}

impl FromStr for NumberLayout {
    type Err = anyhow::Error;

    fn from_str(layout: &str) -> Result<NumberLayout> {
        let digits = layout.strip_suffix('d').unwrap_or(layout).replacen('>', "", 1);
        let width = if digits.is_empty() { Ok(0) } else { digits.parse::<u8>() };
        let width =
            width.map_err(|_| anyhow!("cannot lay out a number as {layout:?}: write a width, as in {{seq:03d}}"))?;
        Ok(NumberLayout {
            width: width.into(),
            has_zeros: digits.starts_with('0'),
        })
    }
}

impl NumberLayout {
    pub fn append(&self, number: u64, text: &mut String) {
        let width = self.width;
        // Writing to a string cannot fail.
        let _ = if self.has_zeros {
            write!(text, "{number:0width$}")
        } else {
            write!(text, "{number:width$}")
        };
    }
}

fn padded(number: u64, layout: &str) -> Result<Cow<'static, str>> {
    let mut text = String::new();
    layout.parse::<NumberLayout>()?.append(number, &mut text);
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use ferroflux_client::Table;

    use super::*;
    use crate::submit::describe::{Definitions, InputList, Inputs};

    /// Fills `text` for copy 7 of the fifth row.
    fn fill(text: &str, table: Option<Table>, inputs: &[&str]) -> Result<String> {
        let list = |input: &&str| InputList {
            inputs: vec![(*input).to_owned(); 5],
            is_linked: false,
        };
        let inputs = Inputs::new(table, inputs.iter().map(list).collect(), Definitions::new())?;
        let row = inputs.rows().nth(4).unwrap();
        Fill::new(Some(&row), Some(7))
            .expand(text, LaterExpansion::None)
            .map(Cow::into_owned)
    }

    fn bulk(text: &str, inputs: &[&str]) -> Result<String> {
        fill(text, None, inputs)
    }

    fn with_table(text: &str) -> Result<String> {
        let file = format!(
            "Seq,cc,home,step size,a.b,id\n{}",
            "ACGT,gcc,{seq},0.10,d/e.f,9\n".repeat(5)
        );
        fill(text, Some(Table::parse(file.as_bytes())?), &[])
    }

    #[test]
    fn columns_hide_built_in_fields_but_not_variables_or_tags() {
        assert_eq!(
            with_table("{seq} {seq1} {CC} {cc:d} {Home} ${HOME} {Step Size} {a.b} {a.b./%} {{id}} {print $1}").unwrap(),
            "ACGT 5 gcc 7 {seq} ${HOME} 0.10 d/e.f e {{id}} {print $1}"
        );
        for (text, advice) in [
            ("{cc}", "{CC} for the column"),
            ("{seq:03d}", "cells of a table are text"),
            ("{step-size}", "\"step size\""),
            ("{0}", "no column \"0\""),
            ("{home.x}", "may be followed by"),
        ] {
            let error = with_table(text).unwrap_err().to_string();
            assert!(error.contains(advice), "{error}");
        }
    }

    #[test]
    fn fields_take_inputs_their_parts_and_numbers() {
        assert_eq!(
            bulk("{}{}-{1}{0} {seq}/{seq1:03d}/{cc:2}", &["a", "b"]).unwrap(),
            "ab-ba 4/005/ 7"
        );
        for (input, parts) in [
            ("x/y.tar.gz", "x/y.tar|y.tar.gz|y.tar|x"),
            ("d.e/f", "d.e/f|f|f|d.e"),
            (".rc", ".rc|.rc|.rc|"),
            ("/g", "/g|g|g|/"),
        ] {
            assert_eq!(bulk("{0.%}|{0./}|{0./%}|{0.//}", &[input]).unwrap(), parts);
        }
    }

    #[test]
    fn other_braces_and_the_inputs_themselves_stay_as_they_are() {
        for text in [
            "{{id}}.out",
            "{{}}",
            "${HOME} ${1}",
            "{print $1}",
            r#"{"a": 1}"#,
            "{1..3}",
            "{a,b}",
            "{",
            "}{",
        ] {
            assert_eq!(bulk(text, &["x"]).unwrap(), text);
        }
        assert_eq!(bulk("{} {.%} {}", &["x.y"]).unwrap(), "x.y x x.y");
        assert_eq!(bulk("{lbrace}print} {}", &["{seq}"]).unwrap(), "{print} {seq}");
        assert_eq!(
            Fill::new(None, Some(2))
                .expand("{} {seq} {cc}", LaterExpansion::None)
                .unwrap(),
            "{} {seq} 2"
        );
        assert_eq!(
            bulk("{lbrace}{rbrace} {lbrace}{}{rbrace} {0}{1}", &["x{", "y"]).unwrap(),
            "{} {x{} x{y"
        );
        assert_eq!(Fill::default().expand("{cc}", LaterExpansion::None).unwrap(), "{cc}");
    }

    #[test]
    fn a_stray_field_is_told_what_to_write() {
        for (text, advice) in [
            ("{} {1}", "write {0} to use"),
            ("{print}", "{lbrace}print}"),
            ("{seq:x}", "{seq:03d}"),
        ] {
            let error = bulk(text, &["x"]).unwrap_err().to_string();
            assert!(error.contains(advice), "{error}");
        }
    }
}
