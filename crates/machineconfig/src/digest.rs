//! A config's digest. Marks hold it, so it never changes for the same documents.

use std::fmt::{Display, Write};

use kedge_base::yaml::{Node, Value};
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

pub fn of(normalized: &[Node]) -> String {
    let mut hash = Hash(Sha256::new());
    for document in normalized {
        hash.node(document);
    }
    hex::encode(hash.0.finalize())
}

struct Hash(Sha256);

impl Write for Hash {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.0.update(text);
        Ok(())
    }
}

impl Hash {
    fn sized(&mut self, tag: impl Display, length: usize, text: &str) {
        write!(self, "{tag}{length}:{text}").expect("a hash takes any text");
    }

    fn node(&mut self, node: &Node) {
        match &node.value {
            Value::List(items) => {
                self.sized("list", items.len(), "");
                for item in items {
                    self.node(item);
                }
            }
            Value::Map(map) => {
                self.sized("map", map.len(), "");
                let mut entries = Vec::from_iter(map);
                entries.sort_unstable_by_key(|(key, _)| *key);
                for (key, node) in entries {
                    self.sized("key", key.len(), key);
                    self.node(node);
                }
            }
            Value::Scalar(scalar) => {
                let respelled = match (scalar.as_bool(), scalar.as_int(), scalar.as_float()) {
                    (Some(flag), ..) => Some(flag.to_string()),
                    (_, Some(int), _) => Some(int.to_string()),
                    (.., float) => float.map(|float| float.to_string()),
                };
                let respelled = Zeroizing::new(respelled);
                let text = respelled.as_deref().or(node.as_text()).unwrap_or_default();
                self.sized(format_args!("{:?}", scalar.kind()), text.len(), text);
            }
        }
    }
}
