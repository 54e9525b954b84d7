//! Where a config's values and keys came from, which decides whether they may be shown.

use std::collections::{BTreeSet, HashSet};
use std::sync::LazyLock;

use secrecy::{ExposeSecret, SecretString};

use super::document::{self, HEADER};
use super::schema::RECORDS;
use kedge_base::REDACTED;
use kedge_base::yaml::{Kind, Node, Value};

/// A shorter secret is hidden only where it is the whole value: `a` is in most texts.
const SHORTEST_SUBSTRING: usize = 6;

/// The kinds and field names of Talos, which are public wherever they appear.
static SCHEMA_WORDS: LazyLock<HashSet<&str>> = LazyLock::new(|| {
    let fields = RECORDS
        .values()
        .flat_map(|record| &record.fields)
        .map(|field| field.name);
    fields
        .chain(RECORDS.keys().copied())
        .chain(["$patch", "-"])
        .collect()
});

/// The sort of file that a patch or a ready-made config came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Plain,
    Encrypted,
}

impl Origin {
    /// A key or a kind, for a message.
    pub fn word(self, word: &str) -> &str {
        if self == Self::Plain || SCHEMA_WORDS.contains(word) {
            word
        } else {
            REDACTED
        }
    }

    pub fn path(self, keys: &[String], separator: &str) -> String {
        keys.iter()
            .map(|key| self.word(key))
            .collect::<Vec<_>>()
            .join(separator)
    }
}

/// A kind, then the keys down to a value. It has no name or list position: a live config may differ
/// in either.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(Vec<String>);

impl Place {
    pub fn of_kind(kind: &str) -> Self {
        Self(vec![kind.to_owned()])
    }

    /// A JSON6902 path cannot tell a list position from a key that looks like one, so neither
    /// counts.
    pub fn below(&self, key: &str) -> Self {
        let mut below = self.clone();
        if !document::is_index(key) {
            below.0.push(key.to_owned());
        }
        below
    }

    pub fn is_header(&self) -> bool {
        matches!(&self.0[..], [_, key] if HEADER.contains(&key.as_str()))
    }
}

/// What is secret in one config besides the fields that always are.
#[derive(Clone, Default)]
pub struct Redactions {
    /// Everything at or below one of these is secret.
    places: BTreeSet<Place>,
    /// The last key of each is secret, unless it is a field's name.
    keys: BTreeSet<Place>,
    /// For a secret that someone has also written in the clear.
    values: Vec<SecretString>,
}

impl Redactions {
    pub fn note_value(&mut self, value: &str) {
        if !value.is_empty() {
            self.values.push(value.into());
        }
    }

    pub fn note_place(&mut self, place: Place) {
        self.places.insert(place);
    }

    pub fn note_key(&mut self, place: Place) {
        self.keys.insert(place);
    }

    /// Notes what is secret in `filled`, going by `written`, which is from before variables were
    /// filled in.
    pub fn note(&mut self, place: &Place, written: &Node, filled: &Node, origin: Origin) {
        match (&written.value, &filled.value) {
            (Value::Map(written), Value::Map(filled)) => {
                for (written, (key, filled)) in written.values().zip(filled) {
                    let place = place.below(key);
                    if place.is_header() || key == "$patch" {
                        continue;
                    }
                    self.note(&place, written, filled, origin);
                    if origin == Origin::Encrypted {
                        self.note_key(place);
                    }
                }
            }
            (Value::List(written), Value::List(filled)) => {
                for (written, filled) in written.iter().zip(filled) {
                    self.note(place, written, filled, origin);
                }
            }
            (_, Value::Scalar(scalar))
                if origin == Origin::Encrypted || super::patch::uses_secret(written) =>
            {
                self.note_place(place.clone());
                if scalar.kind() == Kind::Str {
                    self.note_value(scalar.text());
                }
            }
            _ => {}
        }
    }

    pub fn covers(&self, place: &Place) -> bool {
        self.places.contains(place)
    }

    pub fn covers_key(&self, place: &Place) -> bool {
        self.keys.contains(place)
    }

    pub fn is_revealed_by(&self, text: &str) -> bool {
        self.values
            .iter()
            .any(|secret| reveals(text, secret.expose_secret()))
    }
}

pub fn reveals(text: &str, secret: &str) -> bool {
    if secret.len() < SHORTEST_SUBSTRING {
        text == secret
    } else {
        text.contains(secret)
    }
}
