//! A file as sops sees it: ordered values with comments among them.

use zeroize::Zeroizing;

use super::cipher;
use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Flavor, Kind, Map, Node, Scalar, Value};

/// A document is always a map.
pub type Document = Vec<Entry>;

/// Only a map's values have keys.
#[derive(Clone)]
pub struct Entry {
    pub key: Option<String>,
    pub line: u32,
    pub item: Item,
}

#[derive(Clone)]
pub enum Item {
    Scalar(Scalar),
    /// Decrypted data that is not UTF-8.
    Bytes(Zeroizing<Vec<u8>>),
    /// A value added to a draft, which sealing will encrypt.
    Added(Scalar),
    /// The text after `#`. An inline comment belongs at the end of the next entry's line.
    Comment {
        text: Zeroizing<String>,
        inline: bool,
    },
    List(Vec<Entry>),
    Map(Vec<Entry>),
}

impl Item {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Scalar(Scalar::new(text, Kind::Str))
    }

    pub fn comment(text: impl Into<String>, inline: bool) -> Self {
        Self::Comment {
            text: Zeroizing::new(text.into()),
            inline,
        }
    }

    pub fn is_comment(&self) -> bool {
        matches!(self, Self::Comment { .. })
    }

    /// `leaf` says whether the scalars are final or still to be encrypted.
    pub fn from_node(node: &Node, leaf: fn(Scalar) -> Item) -> Self {
        let entry = |key: Option<&String>, node: &Node| Entry {
            key: key.cloned(),
            line: node.line,
            item: Self::from_node(node, leaf),
        };
        match &node.value {
            Value::Scalar(scalar) => leaf(scalar.clone()),
            Value::List(items) => Self::List(items.iter().map(|node| entry(None, node)).collect()),
            Value::Map(map) => Self::Map(
                map.iter()
                    .map(|(key, node)| entry(Some(key), node))
                    .collect(),
            ),
        }
    }
}

impl Entry {
    pub fn keyed(key: impl Into<String>, item: Item) -> Self {
        Self {
            key: Some(key.into()),
            line: 0,
            item,
        }
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.key.as_deref() == Some(key)
    }

    pub fn holds_ciphertext(&self) -> bool {
        match &self.item {
            Item::Scalar(scalar) => scalar.text().starts_with(cipher::PREFIX),
            Item::List(entries) | Item::Map(entries) => entries.iter().any(Self::holds_ciphertext),
            _ => false,
        }
    }
}

pub fn values(entries: &[Entry]) -> impl Iterator<Item = &Entry> {
    entries.iter().filter(|entry| !entry.item.is_comment())
}

/// Drops comments and documents that hold nothing, and resolves `<<`, which sops keeps as an
/// ordinary key.
pub fn to_nodes(documents: &[Document], flavor: Flavor) -> Result<Vec<Node>, Problem> {
    let only = documents.len() == 1;
    let filled = documents
        .iter()
        .filter(|document| only || values(document).next().is_some());
    filled
        .map(|document| {
            map_node(
                document,
                values(document).next().map_or(1, |first| first.line),
                flavor,
            )
        })
        .collect()
}

pub fn map_node(entries: &[Entry], line: u32, flavor: Flavor) -> Result<Node, Problem> {
    let keyed = entries
        .iter()
        .filter_map(|entry| Some((entry.key.clone()?, entry)));
    let map = keyed
        .map(|(key, entry)| Ok((key, node(entry, flavor)?)))
        .collect::<Result<Map, Problem>>()?;
    Ok(Node {
        value: Value::Map(yaml::merged(map, flavor)?),
        line,
    })
}

fn node(entry: &Entry, flavor: Flavor) -> Result<Node, Problem> {
    let value = match &entry.item {
        Item::Map(entries) => return map_node(entries, entry.line, flavor),
        Item::List(entries) => {
            let items = values(entries).map(|item| node(item, flavor));
            Value::List(items.collect::<Result<_, _>>()?)
        }
        Item::Scalar(scalar) | Item::Added(scalar) => Value::Scalar(scalar.clone()),
        Item::Bytes(_) | Item::Comment { .. } => {
            return Err(Problem::new("holds a value that is not UTF-8 text").at_line(entry.line));
        }
    };
    Ok(Node {
        value,
        line: entry.line,
    })
}
