use serde::{Serialize, Serializer};
use serde_saphyr::DoubleQuoted;
use zeroize::Zeroizing;

use super::scalar::resolve;
use super::{Kind, Node, Value};

const WIDTH: usize = 120;

/// The documents as YAML text, secrets included.
pub fn to_text(documents: &[Node]) -> Zeroizing<String> {
    let mut text = Zeroizing::new(String::with_capacity(16 << 10));
    for (index, document) in documents.iter().enumerate() {
        if index > 0 {
            text.push_str("---\n");
        }
        let options = serde_saphyr::ser_options! { folded_wrap_chars: usize::MAX, compact_list_indent: false };
        serde_saphyr::to_fmt_writer_with_options(&mut *text, &Exposed(document), options)
            .expect("every node has a YAML form, and a string takes any text");
    }
    text
}

/// A map as a person would type it: what fits on a line goes on one, except at the top.
pub fn to_short_text(document: &Node) -> String {
    short_block(document, 0)
}

fn short_block(map: &Node, indent: usize) -> String {
    let mut text = String::new();
    for (key, node) in map.as_map().into_iter().flatten() {
        let head = format!("{:indent$}{}:", "", flow(&Node::string(key)));
        let line = flow(node);
        let has_entries = node.as_map().is_some_and(|map| !map.is_empty());
        if has_entries && (indent == 0 || head.len() + line.len() >= WIDTH) {
            text += &format!("{head}\n{}", short_block(node, indent + 2));
        } else {
            text += &format!("{head} {line}\n");
        }
    }
    text
}

fn flow(node: &Node) -> String {
    let is_plain = |text: &str| {
        let is_harmless = text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"/_.-=:".contains(&byte));
        is_harmless
            && resolve(text) == Kind::Str
            && !text.starts_with(['-', ':'])
            && !text.ends_with(':')
    };
    let entry =
        |(key, node): (&String, &Node)| format!("{}: {}", flow(&Node::string(key)), flow(node));
    match &node.value {
        Value::List(items) => format!("[{}]", Vec::from_iter(items.iter().map(flow)).join(", ")),
        Value::Map(map) => format!("{{{}}}", Vec::from_iter(map.iter().map(entry)).join(", ")),
        Value::Scalar(scalar) if scalar.kind() == Kind::Str && is_plain(scalar.text()) => {
            scalar.text().into()
        }
        Value::Scalar(_) => node.expose_json().to_string(),
    }
}

/// `Node` itself is not `Serialize`, so that no secret is written out by accident.
struct Exposed<'a>(&'a Node);

/// Text, quoted wherever Go would read it as another type.
struct Text<'a>(&'a str);

impl Serialize for Exposed<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match &self.0.value {
            Value::List(items) => out.collect_seq(items.iter().map(Exposed)),
            Value::Map(map) => {
                out.collect_map(map.iter().map(|(key, node)| (Text(key), Exposed(node))))
            }
            Value::Scalar(scalar) => match (scalar.as_bool(), scalar.as_int(), scalar.as_float()) {
                (Some(flag), ..) => out.serialize_bool(flag),
                (_, Some(int), _) => out.serialize_i128(int),
                (.., Some(float)) => out.serialize_f64(float),
                _ if scalar.kind() == Kind::Null => out.serialize_unit(),
                _ if scalar.kind() == Kind::Time => out.serialize_str(scalar.text()),
                _ => Text(scalar.text()).serialize(out),
            },
        }
    }
}

impl Serialize for Text<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if resolve(self.0) == Kind::Str {
            out.serialize_str(self.0)
        } else {
            DoubleQuoted(self.0).serialize(out)
        }
    }
}
