//! A VM's keys, which may be set in several places: a cluster's defaults, and a node's or pool's
//! own.

use std::fmt::Display;

use crate::{Source, format};
use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Node, Value};

pub struct Layers<'a> {
    source: &'a Source<'a>,
    /// The last wins.
    keys: Vec<Vec<&'a str>>,
}

impl<'a> Layers<'a> {
    pub fn new(source: &'a Source<'a>, keys: Vec<Vec<&'a str>>) -> Self {
        Self { source, keys }
    }

    pub fn merged(&self) -> Result<format::Vm, Problem> {
        let layers = self
            .keys
            .iter()
            .filter_map(|key| self.source.at(key))
            .filter(|layer| layer.as_map().is_some());
        let merged = layers.fold(Node::null(), |below, layer| overlay("", below, layer));
        yaml::typed(&merged).map_err(|problem| problem.in_file(&self.source.path))
    }

    pub fn is_encrypted(&self) -> bool {
        self.source.is_encrypted
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys
            .iter()
            .any(|layer| self.source.at(&[layer, &[key][..]].concat()).is_some())
    }

    /// At the last place that has the key, or else where it is missed.
    pub fn problem(&self, key: &[&str], message: impl Display) -> Problem {
        let mut places = self.keys.iter().map(|layer| [layer, key].concat());
        let place = places
            .clone()
            .rfind(|place| self.source.at(place).is_some())
            .or_else(|| places.next());
        self.source.problem(&place.unwrap_or_default(), message)
    }
}

/// Maps merge key by key, tags add up, and anything else is replaced.
fn overlay(key: &str, below: Node, above: &Node) -> Node {
    let in_full = |short: &Node| {
        let field = if key == "startup" { "order" } else { "size" };
        [(field.to_owned(), short.clone())]
            .into_iter()
            .collect::<yaml::Map>()
    };
    let (mut map, entries) = match (below.value.clone(), &above.value) {
        _ if above.is_null() && !below.is_null() => return below,
        _ if below.is_null() => return above.clone(),
        (Value::List(tags), Value::List(more)) if key == "tags" => {
            return Node {
                value: Value::List(tags.into_iter().chain(more.clone()).collect()),
                line: above.line,
            };
        }
        (Value::Map(map), Value::Map(entries)) => (map, entries.clone()),
        (Value::Map(map), Value::Scalar(_)) => (map, in_full(above)),
        (Value::Scalar(_), Value::Map(entries)) => (in_full(&below), entries.clone()),
        _ => return above.clone(),
    };
    for (key, value) in entries {
        let below = map.shift_remove(&key).unwrap_or_else(Node::null);
        map.insert(key.clone(), overlay(&key, below, &value));
    }
    Node {
        value: Value::Map(map),
        line: above.line,
    }
}
