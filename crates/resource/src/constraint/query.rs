// SPDX-License-Identifier: MPL-2.0
//! The constraint query syntax of `--requires` (RFC 35).
//!
//! `not` binds tightest, then `and` (or a blank), then `or`. A term with no operator names properties.

use std::fmt;
use std::iter::Peekable;
use std::str::{Chars, FromStr};

use super::Constraint;
use super::read::Room;

/// Deeper nesting than this would make JSON that readers refuse.
const MAX_DEPTH: usize = 24;

/// Why a query could not be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueryError {
    /// The query stops, or goes on with something else, where a term belongs.
    #[error("expected a property or a term such as host:NAME, found {0}")]
    MissingTerm(&'static str),
    /// A quote or a parenthesis lacks its partner.
    #[error("unmatched {0}")]
    Unmatched(char),
    /// Parentheses and negations go too deep.
    #[error("nested more than {MAX_DEPTH} deep")]
    TooDeep,
    /// A minus sign stands before something other than a term.
    #[error("'-' negates one term; write 'not (...)' for more")]
    StrayMinus,
    /// The text before a colon is not an operator.
    #[error("unknown operator {0:?}; use properties, host or rank")]
    UnknownOperator(String),
    /// An operand is not a property name, a hostlist or an idset, as its operator needs.
    #[error("{0}")]
    Operand(String),
}

#[derive(PartialEq)]
enum Token {
    Open,
    Close,
    And,
    Or,
    Not,
    Term(Constraint),
}

impl FromStr for Constraint {
    type Err = QueryError;

    fn from_str(text: &str) -> Result<Self, QueryError> {
        let mut parser = Parser {
            tokens: tokenize(text)?.into_iter().peekable(),
        };
        let constraint = parser.disjunction(0)?;
        match parser.tokens.next() {
            None => Ok(constraint),
            Some(_) => Err(QueryError::Unmatched(')')),
        }
    }
}

fn tokenize(text: &str) -> Result<Vec<Token>, QueryError> {
    let (mut tokens, room) = (Vec::new(), Room::new());
    let mut characters = text.chars().peekable();
    while let Some(&first) = characters.peek() {
        if !ends_word(first) {
            tokens.push(word(&mut characters, &room)?);
            continue;
        }
        characters.next();
        match first {
            '(' => tokens.push(Token::Open),
            ')' => tokens.push(Token::Close),
            '&' | '|' => {
                characters.next_if_eq(&first);
                tokens.push(if first == '&' { Token::And } else { Token::Or });
            }
            _ => {}
        }
    }
    Ok(tokens)
}

fn ends_word(character: char) -> bool {
    character.is_whitespace() || "()&|".contains(character)
}

fn word(characters: &mut Peekable<Chars<'_>>, room: &Room) -> Result<Token, QueryError> {
    let negated = characters.next_if_eq(&'-').is_some();
    let (mut operator, mut operand, mut quoted) = (None, String::new(), false);
    while let Some(character) = characters.next_if(|&next| !ends_word(next)) {
        match character {
            '\'' | '"' => {
                quoted = true;
                operand.extend(std::iter::from_fn(|| characters.next_if(|&next| next != character)));
                characters.next().ok_or(QueryError::Unmatched(character))?;
            }
            ':' if operator.is_none() && !quoted => operator = Some(std::mem::take(&mut operand)),
            other => operand.push(other),
        }
    }
    let bare = operator.is_none() && !quoted;
    Ok(match (bare, negated, operand.as_str()) {
        (true, true, "") => return Err(QueryError::StrayMinus),
        (true, false, "and") => Token::And,
        (true, false, "or") => Token::Or,
        (true, false, "not") => Token::Not,
        (_, true, _) => Token::Term(Constraint::Not(vec![term(operator, &operand, room)?])),
        (_, false, _) => Token::Term(term(operator, &operand, room)?),
    })
}

fn term(operator: Option<String>, operand: &str, room: &Room) -> Result<Constraint, QueryError> {
    let invalid = |error: &dyn fmt::Display| QueryError::Operand(error.to_string());
    let operator = operator.as_deref().unwrap_or("properties");
    match operator {
        "properties" | "property" => {
            Constraint::properties(operand.split(',').map(String::from).collect()).map_err(|error| invalid(&error))
        }
        "hostlist" | "hosts" | "host" | "ranks" | "rank" if operand.is_empty() => {
            Err(QueryError::Operand(format!("nothing follows '{operator}:'")))
        }
        "hostlist" | "hosts" | "host" => Ok(Constraint::Hostlist(vec![
            room.hosts(operand).map_err(QueryError::Operand)?,
        ])),
        "ranks" | "rank" => Ok(Constraint::Ranks(vec![
            room.ranks(operand).map_err(QueryError::Operand)?,
        ])),
        _ => Err(QueryError::UnknownOperator(operator.to_owned())),
    }
}

struct Parser {
    tokens: Peekable<std::vec::IntoIter<Token>>,
}

impl Parser {
    fn disjunction(&mut self, depth: usize) -> Result<Constraint, QueryError> {
        let first = self.conjunction(depth)?;
        if self.tokens.peek() != Some(&Token::Or) {
            return Ok(first);
        }
        let mut choices = vec![first];
        while self.tokens.next_if_eq(&Token::Or).is_some() {
            choices.push(self.conjunction(depth)?);
        }
        Ok(Constraint::Or(choices))
    }

    fn conjunction(&mut self, depth: usize) -> Result<Constraint, QueryError> {
        let mut all = self.operand(depth)?;
        while !matches!(self.tokens.peek(), None | Some(Token::Or | Token::Close)) {
            self.tokens.next_if_eq(&Token::And);
            all = all.and(self.operand(depth)?);
        }
        Ok(all)
    }

    fn operand(&mut self, depth: usize) -> Result<Constraint, QueryError> {
        if depth > MAX_DEPTH {
            return Err(QueryError::TooDeep);
        }
        match self.tokens.next() {
            Some(Token::Term(term)) => Ok(term),
            Some(Token::Not) => Ok(Constraint::Not(vec![self.operand(depth + 1)?])),
            Some(Token::Open) => {
                let inner = self.disjunction(depth + 1)?;
                self.tokens
                    .next_if_eq(&Token::Close)
                    .ok_or(QueryError::Unmatched('('))?;
                Ok(inner)
            }
            Some(Token::Close) => Err(QueryError::MissingTerm("')'")),
            Some(Token::And) => Err(QueryError::MissingTerm("'and'")),
            Some(Token::Or) => Err(QueryError::MissingTerm("'or'")),
            None => Err(QueryError::MissingTerm("the end")),
        }
    }
}

/// Writes the constraint for people, in the query syntax. One that has no terms is written as `any`.
impl fmt::Display for Constraint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn joined<T>(items: &[T], separator: &str, show: impl Fn(&T) -> String) -> String {
            if items.is_empty() {
                "any".to_owned()
            } else {
                items.iter().map(show).collect::<Vec<_>>().join(separator)
            }
        }
        fn grouped(term: &Constraint) -> String {
            let text = term.to_string();
            if text.contains(' ') && !matches!(term, Constraint::Not(_)) {
                format!("({text})")
            } else {
                text
            }
        }
        formatter.write_str(&match self {
            Self::Any => "any".to_owned(),
            Self::Properties(names) => joined(names, ",", String::clone),
            Self::Hostlist(lists) if lists.is_empty() => "not any".to_owned(),
            Self::Ranks(sets) if sets.is_empty() => "not any".to_owned(),
            Self::Hostlist(lists) => joined(lists, " or ", |list| format!("host:{list}")),
            Self::Ranks(sets) => joined(sets, " or ", |set| format!("rank:{set}")),
            Self::And(terms) => joined(terms, " and ", grouped),
            Self::Or(terms) => joined(terms, " or ", grouped),
            Self::Not(terms) if terms.len() > 1 => format!("not ({})", joined(terms, " and ", grouped)),
            Self::Not(terms) => format!("not {}", joined(terms, "", grouped)),
        })
    }
}
