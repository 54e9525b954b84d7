//! JSON with its lines and its numbers' exact digits, which serde_json's own tree would lose.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;
use serde::de::IgnoredAny;
use zeroize::Zeroizing;

use crate::tree::{self, Document, Entry, Item};
use crate::{cipher, number};
use kedge_base::problem::Problem;
use kedge_base::yaml::{Kind, Scalar};

const MAX_DEPTH: usize = 100;

/// Enough to split text that is known to be JSON. Commas and colons say nothing more.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#""(?:[^"\\]|\\.)*"|[\[\]{}\n]|[-+.0-9a-zE]+"#).expect("a constant pattern")
});

type Tokens<'a, 't> = &'a mut dyn Iterator<Item = (&'t str, u32)>;

pub fn read(text: &str) -> Result<Document, Problem> {
    serde_json::from_str::<IgnoredAny>(text).map_err(|error| invalid(error.line() as u32))?;
    let mut line = 1;
    let mut tokens = TOKEN.find_iter(text).filter_map(|token| {
        line += u32::from(token.as_str() == "\n");
        (token.as_str() != "\n").then_some((token.as_str(), line))
    });
    match tokens.next() {
        Some(("{", _)) => entries(&mut tokens, true, 0),
        _ => Err(Problem::new("is not a SOPS file: it is not a JSON object")),
    }
}

fn invalid(line: u32) -> Problem {
    Problem::new("is not valid JSON").at_line(line)
}

fn entries(tokens: Tokens, keyed: bool, depth: usize) -> Result<Vec<Entry>, Problem> {
    let mut found = Vec::new();
    let mut keys = HashSet::new();
    while let Some((token, line)) = tokens
        .next()
        .filter(|(token, _)| !matches!(*token, "]" | "}"))
    {
        if depth > MAX_DEPTH {
            return Err(
                Problem::new(format!("nests deeper than {MAX_DEPTH} levels")).at_line(line),
            );
        }
        let string = |token| serde_json::from_str::<String>(token).map_err(|_| invalid(line));
        let (key, token) = if keyed {
            (Some(string(token)?), tokens.next().ok_or(invalid(line))?.0)
        } else {
            (None, token)
        };
        if let Some(key) = key.as_ref().filter(|key| !keys.insert((*key).clone())) {
            return Err(
                Problem::new(format!("has the key `{}` twice", key.escape_debug())).at_line(line),
            );
        }
        let item = match token {
            "{" => Item::Map(entries(tokens, true, depth + 1)?),
            "[" => Item::List(entries(tokens, false, depth + 1)?),
            "true" | "false" | "null" => Item::Scalar(Scalar::plain(token)),
            _ if token.starts_with('"') => Item::text(string(token)?),
            _ if token.parse::<i64>().is_ok() => Item::Scalar(Scalar::plain(token)),
            _ => Item::Scalar(cipher::float(token.parse().map_err(|_| invalid(line))?)),
        };
        found.push(Entry { key, line, item });
    }
    Ok(found)
}

pub fn write(out: &mut String, document: &[Entry], indent: &str) -> Result<(), Problem> {
    write_entries(out, document, ["{", "}"], indent, 0)?;
    out.push('\n');
    Ok(())
}

fn write_entries(
    out: &mut String,
    entries: &[Entry],
    brackets: [&str; 2],
    indent: &str,
    depth: usize,
) -> Result<(), Problem> {
    out.push_str(brackets[0]);
    let mut separator = "\n";
    for entry in tree::values(entries) {
        out.extend([separator, &indent.repeat(depth + 1)]);
        separator = ",\n";
        if let Some(key) = &entry.key {
            write_string(out, key);
            out.push_str(": ");
        }
        match &entry.item {
            Item::Map(entries) => write_entries(out, entries, ["{", "}"], indent, depth + 1)?,
            Item::List(entries) => write_entries(out, entries, ["[", "]"], indent, depth + 1)?,
            Item::Scalar(scalar) | Item::Added(scalar) => {
                write_scalar(out, scalar).ok_or_else(|| {
                    Problem::new("holds an infinite or undefined number, which JSON cannot express")
                        .at_line(entry.line)
                })?
            }
            Item::Bytes(bytes) => write_bytes(out, bytes),
            Item::Comment { .. } => {}
        }
    }
    if separator != "\n" {
        out.extend(["\n", &indent.repeat(depth)]);
    }
    out.push_str(brackets[1]);
    Ok(())
}

fn write_scalar(out: &mut String, scalar: &Scalar) -> Option<()> {
    match scalar.kind() {
        Kind::Null => out.push_str("null"),
        Kind::Bool => out.push_str(&scalar.as_bool()?.to_string()),
        Kind::Int => out.push_str(&scalar.as_int()?.to_string()),
        Kind::Float => out.push_str(&number::json_float(scalar.as_float()?)?),
        Kind::Time => write_string(
            out,
            number::time(scalar.text())
                .as_deref()
                .unwrap_or(scalar.text()),
        ),
        Kind::Str => write_string(out, scalar.text()),
    }
    Some(())
}

/// As in Go, each byte that is not UTF-8 becomes one replacement character.
fn write_bytes(out: &mut String, bytes: &[u8]) {
    let mut text = Zeroizing::new(String::with_capacity(3 * bytes.len()));
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|_| char::REPLACEMENT_CHARACTER));
    }
    write_string(out, &text);
}

/// Escapes what Go escapes, so that a file from sops is rewritten unchanged.
fn write_string(out: &mut String, text: &str) {
    out.push('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => out.extend(['\\', character]),
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            '\u{8}' => out.push_str("\\b"),
            '\u{c}' => out.push_str("\\f"),
            ..' ' | '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => {
                out.push_str(&format!("\\u{:04x}", character as u32))
            }
            _ => out.push(character),
        }
    }
    out.push('"');
}
