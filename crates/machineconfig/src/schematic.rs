//! Image Factory schematics. An id is the hash of the factory's own encoding, so this writes YAML
//! byte for byte as Go does.

use std::sync::LazyLock;

use regex::Regex;
use sha2::{Digest, Sha256};

use super::schema::{self, Decoder, Dialect, Type};
use kedge_base::problem::Problem;
use kedge_base::yaml::{Kind, Map, Node, Scalar, Value};

const SCHEMATIC: Type = Type::Record("factory.Schematic");
const INDENT: usize = 4;

#[derive(Clone, PartialEq, Eq)]
pub struct Schematic {
    canonical: String,
}

impl Schematic {
    pub fn parse(node: &Node) -> Result<Self, Problem> {
        let mut decoder = Decoder::new(Dialect::NEWEST);
        let decoded = decoder.value(&SCHEMATIC, node);
        match decoder.problems().into_iter().next() {
            Some(problem) => Err(problem),
            None => Ok(Self::of(&decoded)),
        }
    }

    fn of(decoded: &Node) -> Self {
        let mut canonical = String::new();
        write_block(
            &mut canonical,
            &schema::encode(&SCHEMATIC, decoded, Dialect::NEWEST),
            0,
            false,
        );
        Self { canonical }
    }

    pub fn id(&self) -> String {
        hex::encode(Sha256::digest(&self.canonical))
    }

    /// The text to send to the factory.
    pub fn canonical(&self) -> String {
        self.canonical.clone()
    }
}

impl Default for Schematic {
    fn default() -> Self {
        Self::of(&Value::Map(Map::new()).into())
    }
}

/// A schematic may embed a machine config, so only its id is shown.
impl std::fmt::Debug for Schematic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Schematic({})", self.id())
    }
}

/// Writes a map or list that has entries. `continues` says that its first line is begun, by a
/// list's dash.
fn write_block(out: &mut String, node: &Node, indent: usize, continues: bool) {
    let entries: Vec<_> = match &node.value {
        Value::Map(map) => map.iter().map(|(key, node)| (Some(key), node)).collect(),
        Value::List(items) => items.iter().map(|item| (None, item)).collect(),
        Value::Scalar(_) => Vec::new(),
    };
    for (index, (key, node)) in entries.into_iter().enumerate() {
        if index > 0 || !continues {
            out.push_str(&" ".repeat(indent));
        }
        out.push_str(&key.map_or("-".to_owned(), |key| format!("{}:", one_line(key))));
        let inner = if key.is_some() {
            (indent / INDENT + 1) * INDENT
        } else {
            indent + 2
        };
        match &node.value {
            Value::Scalar(scalar) => out.push_str(&format!(" {}\n", scalar_text(scalar, inner))),
            Value::Map(map) if map.is_empty() => out.push_str(" {}\n"),
            Value::List(items) if items.is_empty() => out.push_str(" []\n"),
            _ => {
                out.push(if key.is_some() { '\n' } else { ' ' });
                write_block(out, node, inner, key.is_none());
            }
        }
    }
}

fn scalar_text(scalar: &Scalar, indent: usize) -> String {
    let text = scalar.text();
    match scalar.kind() {
        Kind::Str if text.contains('\n') && fits_a_block(text) => {
            let width = if text.starts_with([' ', '\n']) {
                INDENT.to_string()
            } else {
                String::new()
            };
            let (body, chomping) = match text.strip_suffix('\n') {
                None => (text, "-"),
                Some(body) => (
                    body,
                    if body.is_empty() || body.ends_with('\n') {
                        "+"
                    } else {
                        ""
                    },
                ),
            };
            let line = |line: &str| {
                if line.is_empty() {
                    "\n".to_owned()
                } else {
                    format!("\n{:indent$}{line}", "")
                }
            };
            format!(
                "|{width}{chomping}{}",
                body.split('\n').map(line).collect::<String>()
            )
        }
        Kind::Str => one_line(text),
        Kind::Time => text.to_owned(),
        _ => Node::from(scalar.clone()).expose_json().to_string(),
    }
}

fn fits_a_block(text: &str) -> bool {
    !text.ends_with(' ')
        && !text.contains(" \n")
        && !text.contains(|c: char| c.is_control() && !"\n\t".contains(c))
}

/// Booleans and base-60 numbers of YAML 1.1, which Go quotes for the sake of old readers.
static OLD_SCALAR: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^([yYnN]|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF|[-+]?[0-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?)$")
        .expect("a constant pattern")
});
static SYNTAX: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"^([ #,\[\]{}&*!|>'"%@`]|[-?]( |$)|---|\.\.\.)|:( |$)| #| $"#)
        .expect("a constant pattern")
});

fn one_line(text: &str) -> String {
    if Scalar::plain(text).kind() != Kind::Str
        || OLD_SCALAR.is_match(text)
        || text.contains(char::is_control)
    {
        serde_json::Value::from(text).to_string()
    } else if SYNTAX.is_match(text) {
        format!("'{}'", text.replace('\'', "''"))
    } else {
        text.to_owned()
    }
}
