use indexmap::IndexMap;

use super::shared::Shared;
use super::{Kind, Scalar};

pub type Map = Shared<IndexMap<String, Node>>;
pub type List = Shared<Vec<Node>>;

/// Cheap to clone. A value and its line: its key's line inside a map, and 0 when it was generated.
#[derive(Debug, Clone)]
pub struct Node {
    pub value: Value,
    pub line: u32,
}

/// Equality ignores lines and the order of keys.
#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Scalar(Scalar),
    List(List),
    Map(Map),
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl Node {
    pub fn null() -> Self {
        Scalar::new("", Kind::Null).into()
    }

    pub fn string(text: impl Into<String>) -> Self {
        Scalar::new(text, Kind::Str).into()
    }

    pub fn is_null(&self) -> bool {
        self.as_scalar()
            .is_some_and(|scalar| scalar.kind() == Kind::Null)
    }

    pub fn as_scalar(&self) -> Option<&Scalar> {
        match &self.value {
            Value::Scalar(scalar) => Some(scalar),
            _ => None,
        }
    }

    /// The text of any scalar but null.
    pub fn as_text(&self) -> Option<&str> {
        self.as_scalar()
            .filter(|scalar| scalar.kind() != Kind::Null)
            .map(Scalar::text)
    }

    pub fn as_list(&self) -> Option<&[Node]> {
        match &self.value {
            Value::List(items) => Some(items),
            _ => None,
        }
    }

    /// None unless this is a list.
    pub fn items_mut(&mut self) -> impl Iterator<Item = &mut Node> {
        if let Value::List(items) = &mut self.value {
            items.iter_mut()
        } else {
            [].iter_mut()
        }
    }

    pub fn as_map(&self) -> Option<&Map> {
        match &self.value {
            Value::Map(map) => Some(map),
            _ => None,
        }
    }

    pub fn as_map_mut(&mut self) -> Option<&mut Map> {
        match &mut self.value {
            Value::Map(map) => Some(map),
            _ => None,
        }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        self.as_map()?.get(key)
    }

    pub fn at(&self, path: &[&str]) -> Option<&Node> {
        path.iter().try_fold(self, |node, key| node.get(key))
    }

    /// The line of `path`, or of as much of it as exists.
    pub fn line_of(&self, path: &[&str]) -> u32 {
        path.split_first()
            .and_then(|(key, rest)| Some(self.get(key)?.line_of(rest)))
            .unwrap_or(self.line)
    }

    pub fn each_scalar(&mut self, visit: &mut impl FnMut(&mut Node)) {
        match &mut self.value {
            Value::List(items) => {
                for item in items.iter_mut() {
                    item.each_scalar(visit);
                }
            }
            Value::Map(map) => {
                for node in map.values_mut() {
                    node.each_scalar(visit);
                }
            }
            Value::Scalar(_) => visit(self),
        }
    }

    /// Renumbers the lines, for a document that is embedded in another file, or in none.
    pub fn each_line(&mut self, renumber: &impl Fn(u32) -> u32) {
        self.line = renumber(self.line);
        match &mut self.value {
            Value::List(items) => {
                for item in items.iter_mut() {
                    item.each_line(renumber);
                }
            }
            Value::Map(map) => {
                for node in map.values_mut() {
                    node.each_line(renumber);
                }
            }
            Value::Scalar(_) => {}
        }
    }

    /// Stricter than equality: `1.0` and `1.00` differ in a field that holds text, and the order of
    /// keys counts.
    pub fn is_verbatim(&self, other: &Self) -> bool {
        let pair = |(one, other): (&Self, &Self)| one.is_verbatim(other);
        match (&self.value, &other.value) {
            (Value::List(a), Value::List(b)) => {
                a.is(b) || (a.len() == b.len() && a.iter().zip(b).all(pair))
            }
            (Value::Map(a), Value::Map(b)) => {
                a.is(b) || (a.keys().eq(b.keys()) && a.values().zip(b.values()).all(pair))
            }
            (Value::Scalar(a), Value::Scalar(b)) => a == b && self.as_text() == other.as_text(),
            _ => false,
        }
    }

    /// Gives up its own copy of each part that `other` has verbatim in the same place. Those parts
    /// take `other`'s lines.
    pub fn share_with(&mut self, other: &Self) {
        if self.is_verbatim(other) {
            self.value = other.value.clone();
            return;
        }
        match (&mut self.value, &other.value) {
            (Value::List(own), Value::List(others)) => {
                for (own, other) in own.iter_mut().zip(others) {
                    own.share_with(other);
                }
            }
            (Value::Map(own), Value::Map(others)) => {
                for (key, own) in own.iter_mut() {
                    if let Some(other) = others.get(key) {
                        own.share_with(other);
                    }
                }
            }
            _ => {}
        }
    }

    /// What this is, in words for a message that must not show the value.
    pub fn describe(&self) -> &'static str {
        match &self.value {
            Value::List(_) => "a list",
            Value::Map(_) => "a map",
            Value::Scalar(scalar) => match scalar.kind() {
                Kind::Null => "nothing",
                Kind::Bool => "a boolean",
                Kind::Int => "a whole number",
                Kind::Float => "a decimal number",
                Kind::Time => "a date",
                Kind::Str => "text",
            },
        }
    }

    /// Shows every value, secret or not.
    pub fn expose_json(&self) -> serde_json::Value {
        match &self.value {
            Value::List(items) => items.iter().map(Node::expose_json).collect(),
            Value::Map(map) => map
                .iter()
                .map(|(key, node)| (key.clone(), node.expose_json()))
                .collect(),
            Value::Scalar(scalar) => match scalar.kind() {
                Kind::Null => serde_json::Value::Null,
                Kind::Bool => scalar.as_bool().into(),
                Kind::Int => scalar
                    .as_int()
                    .and_then(serde_json::Number::from_i128)
                    .into(),
                Kind::Float => scalar.as_float().into(),
                Kind::Time | Kind::Str => scalar.text().into(),
            },
        }
    }
}

impl From<Value> for Node {
    fn from(value: Value) -> Self {
        Self { value, line: 0 }
    }
}

impl From<Scalar> for Node {
    fn from(scalar: Scalar) -> Self {
        Value::Scalar(scalar).into()
    }
}

impl From<serde_json::Value> for Node {
    fn from(json: serde_json::Value) -> Self {
        use serde_json::Value as Json;
        match json {
            Json::Null => Node::null(),
            Json::Bool(_) | Json::Number(_) => Scalar::plain(json.to_string()).into(),
            Json::String(text) => Node::string(text),
            Json::Array(items) => Value::List(items.into_iter().map(Node::from).collect()).into(),
            Json::Object(map) => Value::Map(
                map.into_iter()
                    .map(|(key, json)| (key, json.into()))
                    .collect(),
            )
            .into(),
        }
    }
}
