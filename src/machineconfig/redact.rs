//! Decides which values may be shown.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;
use secrecy::{ExposeSecret, SecretString};

use super::document::{self, HEADER};
use super::schema::{self, Dialect, Type};
use crate::terms::REDACTED;
use crate::yaml::{Kind, Node, Value};

/// A shorter secret is hidden only where it is the whole value: `a` is in most texts.
const SHORTEST_SOUGHT: usize = 6;

static TELLING_KEY: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i-u)(token|secret|password|passwd|passphrase|credentials?|authorization|(^|api|private|access|auth|[-_.])key)$")
        .expect("a constant pattern")
});
static TELLING_TEXT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i-u)(token|secret|password|passwd|key|sig|signature)=|://[!-.0-~]*@|PRIVATE KEY|bearer ")
        .expect("a constant pattern")
});

/// A kind, then the keys down to a value. It has no name or list position: a live config may differ in either.
pub type Place = Vec<String>;

/// What is secret in one config besides the fields that always are.
#[derive(Clone, Default)]
pub struct Secrecy {
    places: BTreeSet<Place>,
    values: Vec<SecretString>,
}

impl Secrecy {
    pub fn note_value(&mut self, value: &str) {
        if !value.is_empty() {
            self.values.push(value.into());
        }
    }

    /// Notes each scalar of `filled` whose twin in `written`, before variables were filled in, is secret.
    pub fn note(&mut self, place: &mut Place, written: &Node, filled: &Node, is_secret: &impl Fn(&Node) -> bool) {
        match (&written.value, &filled.value) {
            (Value::Map(written), Value::Map(filled)) => {
                for (written, (key, filled)) in written.values().zip(filled) {
                    place.push(key.clone());
                    if !is_header(place) && key != "$patch" {
                        self.note(place, written, filled, is_secret);
                    }
                    place.pop();
                }
            }
            (Value::List(written), Value::List(filled)) => {
                written.iter().zip(filled).for_each(|(written, filled)| self.note(place, written, filled, is_secret));
            }
            (_, Value::Scalar(scalar)) if is_secret(written) => {
                self.places.insert(place.clone());
                if scalar.kind() == Kind::Str {
                    self.note_value(scalar.text());
                }
            }
            _ => {}
        }
    }

    fn holds(&self, text: &str) -> bool {
        self.values.iter().any(|secret| reveals(text, secret.expose_secret()))
    }
}

pub fn reveals(text: &str, secret: &str) -> bool {
    if secret.len() < SHORTEST_SOUGHT { text == secret } else { text.contains(secret) }
}

fn is_header(place: &[String]) -> bool {
    matches!(place, [_, key] if HEADER.contains(&key.as_str()))
}

/// Hides what any of some configs holds secret: a place that is secret in Git is so in the live config too.
pub struct Redactor<'a>(pub &'a [&'a Secrecy]);

impl Redactor<'_> {
    fn hides(&self, text: &str) -> bool {
        self.0.iter().any(|secrecy| secrecy.holds(text)) || TELLING_TEXT.is_match(text)
    }

    /// A document of the same shape, to be shown.
    pub fn document(&self, document: &Node) -> Node {
        let of = document::type_of(document, Dialect::NEWEST);
        // Nothing says which parts of an unknown kind are harmless.
        let is_unknown = matches!(of, Type::Object);
        self.node(&of, document, &mut vec![document::kind_of(document).to_owned()], is_unknown)
    }

    fn node(&self, of: &Type, node: &Node, place: &mut Place, hidden: bool) -> Node {
        let hidden = hidden || self.0.iter().any(|secrecy| secrecy.places.contains(place));
        match &node.value {
            Value::List(items) => {
                let inner = if let Type::List(inner) = of { inner } else { &Type::Object };
                Value::List(items.iter().map(|item| self.node(inner, item, place, hidden)).collect()).into()
            }
            Value::Map(map) => {
                let entries = map.iter().map(|(key, node)| {
                    let (inner, is_secret) = child(of, key);
                    place.push(key.clone());
                    let shown = if is_header(place) {
                        node.clone()
                    } else {
                        self.node(inner, node, place, hidden || is_secret)
                    };
                    place.pop();
                    (key.clone(), shown)
                });
                Value::Map(entries.collect()).into()
            }
            Value::Scalar(scalar) if scalar.text().is_empty() => node.clone(),
            Value::Scalar(scalar) if hidden || self.hides(scalar.text()) => Node::string(REDACTED),
            Value::Scalar(_) => node.clone(),
        }
    }
}

/// The type under a key, and whether all of it is secret.
fn child<'a>(of: &'a Type, key: &str) -> (&'a Type, bool) {
    match of.pointee() {
        Type::Record(name) => match schema::record(name).field(key, Dialect::NEWEST) {
            Some(field) => (&field.of, field.secret),
            None => (&Type::Object, true),
        },
        Type::Map(inner) => (inner, TELLING_KEY.is_match(key)),
        _ => (&Type::Object, TELLING_KEY.is_match(key)),
    }
}
