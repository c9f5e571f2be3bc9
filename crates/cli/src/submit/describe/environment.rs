// SPDX-License-Identifier: MPL-2.0
//! A job's environment: the submitter's, changed by the rules of `--env`, `--env-remove` and `--env-file` in order.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use ferroflux_format::text;
use ferroflux_jobspec::{ByteString, Environment};

use super::files::FileReader;
use super::{Fill, Template};

const MAX_FILE_DEPTH: usize = 16;

/// An option, the mark that makes its value a rule, its value's name and its help.
const OPTIONS: [(&str, &str, &str, &str); 3] = [
    (
        "--env",
        "",
        "RULE",
        "NAME=VALUE sets a variable, -PATTERN removes some, PATTERN adds them back",
    ),
    (
        "--env-remove",
        "-",
        "PATTERN",
        "Remove the variables that match a glob or a /regex/",
    ),
    (
        "--env-file",
        "^",
        "FILE",
        "Read rules for --env from a file, one on each line",
    ),
];

/// The rules in the order in which they were typed, each with its index in [`OPTIONS`].
pub struct EnvironmentRules(Vec<(usize, Template)>);

impl clap::Args for EnvironmentRules {
    fn augment_args(command: Command) -> Command {
        command.args(OPTIONS.map(|(option, _, value_name, help)| {
            let argument = Arg::new(option)
                .long(&option["--".len()..])
                .value_name(value_name)
                .help(help);
            let argument = argument.action(ArgAction::Append).value_parser(value_parser!(Template));
            argument.allow_hyphen_values(true).help_heading("Environment")
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for EnvironmentRules {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut by_position = BTreeMap::new();
        for (index, (option, ..)) in OPTIONS.into_iter().enumerate() {
            let values = matches
                .get_many::<Template>(option)
                .into_iter()
                .flatten()
                .map(|value| (index, value.clone()));
            by_position.extend(matches.indices_of(option).into_iter().flatten().zip(values));
        }
        Ok(EnvironmentRules(by_position.into_values().collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}

impl EnvironmentRules {
    /// The rules for one job, all in the form that `--env` takes.
    pub fn filled(&self, fill: &Fill) -> Result<Vec<String>> {
        let rule = |(index, value): &(usize, Template)| {
            let (option, mark, ..) = OPTIONS[*index];
            fill.read(option, value, |text| Ok(format!("{mark}{text}")))
        };
        self.0.iter().map(rule).collect()
    }
}

/// The variables of this process.
pub fn inherited() -> Environment {
    let variables = std::env::vars_os().map(|(name, value)| [name, value].map(ByteString::from_os_str).into());
    variables
        .filter(|(name, _): &(ByteString, _)| !name.as_str().contains('='))
        .collect()
}

/// An environment that rules are being applied to.
pub struct Editor<'a> {
    inherited: &'a Environment,
    files: &'a FileReader,
    variables: Environment,
    /// The variables that a rule has set, or has passed on by their whole name.
    named: BTreeSet<ByteString>,
}

/// An environment after its rules.
#[derive(Debug, Default)]
pub struct EditedEnvironment {
    pub variables: Environment,
    /// The variables that a rule gave a `{{tag}}`, for the shell to expand.
    pub templates: Environment,
    /// Those of `variables` that a rule has named.
    pub explicit: Environment,
}

impl<'a> Editor<'a> {
    pub fn new(inherited: &'a Environment, files: &'a FileReader) -> Editor<'a> {
        Editor {
            inherited,
            files,
            variables: inherited.clone(),
            named: BTreeSet::new(),
        }
    }

    /// Applies the rules to a part of the inherited variables. A pattern can add the others.
    pub fn starting_with(self, variables: Environment) -> Editor<'a> {
        Editor { variables, ..self }
    }

    /// Applies the rules.
    pub fn finish(mut self, rules: &[String]) -> Result<EditedEnvironment> {
        for rule in rules {
            self.apply(rule, 0).with_context(|| format!("--env={rule}"))?;
        }
        let has_tags = |name: &ByteString, value: &mut Option<ByteString>| {
            value.as_ref().is_some_and(|value| value.as_str().contains("{{")) && self.inherited.get(name) != Some(value)
        };
        let mut templates = Environment::default();
        templates.extend(self.variables.extract_if(.., has_tags));
        let mut explicit = Environment::default();
        for name in self.named {
            explicit.extend(self.variables.get(&name).cloned().map(|value| (name, value)));
        }
        Ok(EditedEnvironment {
            variables: self.variables,
            templates,
            explicit,
        })
    }

    fn apply(&mut self, rule: &str, depth: usize) -> Result<()> {
        if let Some(pattern) = rule.strip_prefix('-') {
            let matches = matcher(pattern)?;
            self.variables.retain(|name, _| !matches(name.as_str()));
        } else if let Some(path) = rule.strip_prefix('^') {
            ensure!(depth < MAX_FILE_DEPTH, "files of rules include each other without end");
            let contents = ByteString::from_bytes(&text::normalize(&self.files.read(path)?)?);
            let lines = (1..).zip(contents.as_str().lines().map(str::trim));
            for (number, line) in lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
                self.apply(line, depth + 1)
                    .with_context(|| format!("{path}, line {number}"))?;
            }
        } else if let Some((name, value)) = rule.split_once('=') {
            ensure!(
                !name.is_empty() && !name.contains(char::is_whitespace),
                "expected NAME=VALUE, with no blank in NAME"
            );
            let value = ByteString::from_encoded(self.substitute(value)?);
            self.variables.set(ByteString::from_encoded(name), value);
            self.named.insert(ByteString::from_encoded(name));
        } else {
            self.named.insert(ByteString::from_encoded(rule));
            let matches = matcher(rule)?;
            for (name, value) in self.inherited.iter().filter(|(name, _)| matches(name.as_str())) {
                self.variables.entry(name.clone()).or_insert_with(|| value.clone());
            }
        }
        Ok(())
    }

    /// Replaces `$NAME`, `${NAME}` and `$$`.
    fn substitute(&self, mut rest: &str) -> Result<String> {
        let mut value = String::new();
        while let Some((before, after)) = rest.split_once('$') {
            value.push_str(before);
            if let Some(after) = after.strip_prefix('$') {
                value.push('$');
                rest = after;
                continue;
            }
            let is_other = |letter: char| !letter.is_ascii_alphanumeric() && letter != '_';
            let braced = after.strip_prefix('{').and_then(|inside| inside.split_once('}'));
            let (name, beyond) = braced.unwrap_or_else(|| after.split_at(after.find(is_other).unwrap_or(after.len())));
            rest = beyond;
            if name.is_empty() || name.contains(is_other) {
                bail!("only $NAME and ${{NAME}} are replaced; write $$ for a dollar sign");
            }
            let known = self.variables.value(name).or_else(|| self.inherited.value(name));
            let text = known.with_context(|| format!("${name} is not set"))?.as_str();
            // An inherited value is plain text, so the job's shell must not find tags in it.
            value.push_str(&if known == self.inherited.value(name) {
                super::template::without_tags(text)
            } else {
                text.into()
            });
        }
        Ok(value + rest)
    }
}

type NameMatcher = Box<dyn Fn(&str) -> bool>;

/// A glob, or after `/` a regular expression that must match the start of a name.
fn matcher(pattern: &str) -> Result<NameMatcher> {
    if let Some(expression) = pattern.strip_prefix('/') {
        let regex = regex_lite::Regex::new(expression.strip_suffix('/').unwrap_or(expression))?;
        return Ok(Box::new(move |name| {
            regex.find(name).is_some_and(|found| found.start() == 0)
        }));
    }
    let glob = glob::Pattern::new(pattern)?;
    Ok(Box::new(move |name| glob.matches(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn apply(rules: &[&str]) -> Result<String> {
        let pairs = [("PATH", "/bin"), ("OMP_A", "1"), ("MY_OMP", "{{x}}")];
        let inherited = pairs
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        let rules: Vec<_> = rules.iter().map(|&rule| rule.to_owned()).collect();
        let edited = Editor::new(&inherited, &FileReader::default()).finish(&rules)?;
        let both = (edited.variables, edited.templates);
        Ok(serde_json::to_string(&both)?.replace('"', ""))
    }

    #[test]
    fn rules_apply_in_order() {
        assert_eq!(apply(&["-/OMP/", "-P*"]).unwrap(), "[{MY_OMP:{{x}}},{}]");
        assert_eq!(
            apply(&["-*", "OMP_A=2", "OMP*", "PATH"]).unwrap(),
            "[{OMP_A:2,PATH:/bin},{}]"
        );
        assert_eq!(
            apply(&["-*", "A=$PATH:x", "A=${A}y$$", "B=$A/{{id}}"]).unwrap(),
            "[{A:/bin:xy$},{B:/bin:xy$/{{id}}}]"
        );
    }

    #[test]
    fn a_bad_rule_is_named() {
        for (rule, cause) in [
            ("A=$NONE", "$NONE is not set"),
            ("A=${B:-c}", "$$"),
            ("export A=1", "blank"),
            ("-/(", "("),
        ] {
            let error = format!("{:#}", apply(&[rule]).unwrap_err());
            assert!(error.contains(rule) && error.contains(cause), "{error}");
        }
    }
}
