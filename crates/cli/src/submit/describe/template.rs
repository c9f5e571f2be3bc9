// SPDX-License-Identifier: MPL-2.0
//! Arguments with fields, such as `{cc}` and `{0.%}`, that each job of a sweep fills in its own way.
//!
//! Braces that can't be a field are left alone, so `{{id}}`, `${HOME}` and `{print $1}` reach the job as typed. All text
//! here is in the encoding of [`ByteString`], so any bytes pass.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail};
use ferroflux_jobspec::ByteString;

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

/// For the name of each `--define`, its value for each input.
pub type Definitions = BTreeMap<String, BTreeMap<String, String>>;

/// One combination of the inputs of `flux bulksubmit`.
#[derive(Clone)]
pub struct InputRow<'a> {
    /// Its position among the combinations, from 0.
    pub sequence: u64,
    /// One input from each list.
    pub inputs: Vec<&'a str>,
    pub definitions: &'a Definitions,
    /// For each list, whether any job has had a field that depends on it. All rows share this.
    pub used_lists: &'a [Cell<bool>],
}

/// The values of the fields for one job. The default fills in nothing.
#[derive(Default)]
pub struct Fill<'a> {
    is_sweep: bool,
    copy: Option<u32>,
    row: Option<&'a InputRow<'a>>,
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
        words
            .iter()
            .map(|word| {
                self.expand(&word.0, LaterExpansion::Shell)
                    .map(ByteString::from_encoded)
            })
            .collect()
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
        let value = match (name, self.row) {
            ("cc", _) => {
                self.used_copy.set(true);
                self.copy.map_or(Ok("".into()), |copy| padded(copy.into(), layout))
            }
            (_, None) => return Ok(None),
            ("seq", Some(row)) => padded(row.use_sequence(), layout),
            ("seq1", Some(row)) => padded(row.use_sequence() + 1, layout),
            ("lbrace", _) => Ok("{".into()),
            ("rbrace", _) => Ok("}".into()),
            _ if field.contains("..")
                || !field
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "_.:/%<>".contains(c)) =>
            {
                return Ok(None);
            }
            (_, Some(row)) => row.input(field, next_input).map(Cow::from),
        };
        if after_dollar { Ok(value.ok()) } else { value.map(Some) }
    }
}

/// A number in a layout such as `3`, `03` or `03d`.
fn padded(number: u64, layout: &str) -> Result<Cow<'static, str>> {
    let digits = layout.strip_suffix('d').unwrap_or(layout).replacen('>', "", 1);
    let width = if digits.is_empty() {
        Ok(0)
    } else {
        digits.parse::<u8>().map(usize::from)
    };
    let width =
        width.map_err(|_| anyhow!("cannot lay out a number as {layout:?}: write a width, as in {{seq:03d}}"))?;
    Ok(if digits.starts_with('0') {
        format!("{number:0width$}")
    } else {
        format!("{number:width$}")
    }
    .into())
}

impl<'a> InputRow<'a> {
    /// The first list, from 0, that has made no difference to any job so far.
    pub fn unused_list(&self) -> Option<usize> {
        self.used_lists.iter().position(|used| !used.get())
    }

    /// The row's number, which stands for all its inputs.
    fn use_sequence(&self) -> u64 {
        for used in self.used_lists {
            used.set(true);
        }
        self.sequence
    }

    /// The value of `[INDEX][.PART]`.
    fn input(&self, field: &str, next_input: &mut usize) -> Result<&'a str> {
        let unknown = || {
            anyhow!(
                "{{{field}}} is not a field: write {{}}, {{0}}, {{.%}}, {{./}}, {{./%}}, {{.//}}, {{seq}}, {{seq1}} or \
                 {{cc}}; or {{lbrace}}{field}}} to keep the braces"
            )
        };
        let (index, part) = field.split_once('.').unwrap_or((field, ""));
        let position = match index {
            "" => std::mem::replace(next_input, *next_input + 1),
            number => number.parse().map_err(|_| unknown())?,
        };
        let (count, last) = (self.inputs.len(), self.inputs.len().saturating_sub(1));
        let Some(&input) = self.inputs.get(position) else {
            let lists = if count == 1 {
                "is only 1 list".to_owned()
            } else {
                format!("are only {count} lists")
            };
            bail!(
                "{{{field}}} stands for list {} of inputs, but there {lists}: write {{{last}}} to use an input again, \
                 or {{lbrace}}{field}}} to keep the braces",
                position as u128 + 1
            );
        };
        self.used_lists[position].set(true);
        let (directory, base) = input.split_at(input.rfind('/').map_or(0, |slash| slash + 1));
        let stem = |path: &'a str| {
            let extension = base
                .trim_start_matches('.')
                .rsplit_once('.')
                .map_or(0, |(_, extension)| extension.len() + 1);
            &path[..path.len() - extension]
        };
        Ok(match part {
            "" => input,
            "%" => stem(input),
            "/" => base,
            "/%" => stem(base),
            "//" if directory.bytes().all(|byte| byte == b'/') => directory,
            "//" => directory.trim_end_matches('/'),
            name => self
                .definitions
                .get(name)
                .and_then(|values| values.get(input))
                .ok_or_else(unknown)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bulk(text: &str, inputs: &[&str]) -> Result<String> {
        let used_lists = &vec![Cell::new(false); inputs.len()];
        let row = InputRow {
            sequence: 4,
            inputs: inputs.to_vec(),
            definitions: &Definitions::new(),
            used_lists,
        };
        Fill::new(Some(&row), Some(7))
            .expand(text, LaterExpansion::None)
            .map(Cow::into_owned)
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
            ("{} {}", "write {0} to use"),
            ("{print}", "{lbrace}print}"),
            ("{seq:x}", "{seq:03d}"),
        ] {
            let error = bulk(text, &["x"]).unwrap_err().to_string();
            assert!(error.contains(advice), "{error}");
        }
    }
}
