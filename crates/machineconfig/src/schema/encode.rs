//! Writes decoded values as talosctl does: fields in order, maps sorted, empty fields left out or
//! filled in.

use super::{Dialect, Record, Type, record};
use crate::document::HEADER;
use kedge_base::yaml::{Kind, Map, Node, Scalar, Value};

pub fn encode(of: &Type, node: &Node, dialect: Dialect) -> Node {
    let value = match (of.pointee(), &node.value) {
        (Type::Record(name), Value::Map(map)) => Value::Map(fields(record(name), map, dialect)),
        (Type::List(inner), Value::List(items)) => Value::List(
            items
                .iter()
                .map(|item| encode(inner, item, dialect))
                .collect(),
        ),
        (_, Value::List(items)) => Value::List(
            items
                .iter()
                .map(|item| encode(&Type::Object, item, dialect))
                .collect(),
        ),
        (of, Value::Map(map)) => {
            let inner = if let Type::Map(inner) = of {
                inner
            } else {
                &Type::Object
            };
            let mut map: Map = map
                .iter()
                .map(|(key, node)| (key.clone(), encode(inner, node, dialect)))
                .collect();
            map.sort_keys();
            Value::Map(map)
        }
        (_, Value::Scalar(scalar)) => Value::Scalar(match scalar.as_float() {
            // Go writes 2.0 as 2.
            Some(float)
                if scalar.kind() == Kind::Float && float.fract() == 0.0 && float.abs() < 1e6 =>
            {
                Scalar::plain(float.to_string())
            }
            _ => scalar.clone(),
        }),
    };
    Node {
        value,
        line: node.line,
    }
}

fn fields(record: &Record, map: &Map, dialect: Dialect) -> Map {
    let header_keys: &[&str] = if record.is_kind { &HEADER } else { &[] };
    let header = header_keys.iter().filter_map(|key| map.get_key_value(*key));
    let mut encoded: Map = header
        .map(|(key, node)| (key.clone(), node.clone()))
        .collect();
    let mut known = encoded.len();
    for field in record.fields(dialect) {
        let node = map.get(field.name);
        known += usize::from(node.is_some());
        let node = match node {
            Some(node) if field.always || !is_zero(&field.of, node, dialect) => {
                encode(&field.of, node, dialect)
            }
            None if field.always => zero(&field.of, dialect),
            _ => continue,
        };
        encoded.insert(field.name.to_owned(), node);
    }
    if known < map.len() {
        for (key, node) in map
            .iter()
            .filter(|(key, _)| record.field(key, dialect).is_none())
        {
            encoded.insert(key.clone(), encode(&Type::Object, node, dialect));
        }
    }
    encoded
}

/// Whether Go holds this value to be the same as an absent one.
pub fn is_zero(of: &Type, node: &Node, dialect: Dialect) -> bool {
    match (of, &node.value) {
        (Type::Optional(_), _) => false,
        (Type::Record(name), Value::Map(map)) => {
            let record = record(name);
            map.iter()
                .filter(|(key, _)| record.needs.is_empty() || record.needs.contains(&key.as_str()))
                .all(|(key, node)| {
                    record
                        .field(key, dialect)
                        .is_some_and(|field| is_zero(&field.of, node, dialect))
                })
        }
        (_, Value::Map(map)) => map.is_empty(),
        (_, Value::List(items)) => items.is_empty(),
        (_, Value::Scalar(_)) => *node == zero(of, dialect),
    }
}

fn zero(of: &Type, dialect: Dialect) -> Node {
    match of {
        Type::Text => Node::string(""),
        Type::Bool => Scalar::new("false", Kind::Bool).into(),
        Type::Int(_) => Scalar::new("0", Kind::Int).into(),
        Type::Formatted(format) => format.zero(),
        Type::Choice(name, words) => match words.first() {
            None | Some(&"-") => Node::string(format!("{name}(0)")),
            Some(word) => Node::string(*word),
        },
        Type::Optional(_) => Node::null(),
        Type::List(_) => Value::List(Default::default()).into(),
        Type::Object | Type::Args | Type::Map(_) => Value::Map(Map::new()).into(),
        Type::Record(name) => Value::Map(fields(record(name), &Map::new(), dialect)).into(),
    }
}
