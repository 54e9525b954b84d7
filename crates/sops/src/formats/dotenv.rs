//! `KEY=value` lines. The metadata is flattened into names such as `sops_age__list_0__map_enc`.

use zeroize::Zeroizing;

use crate::tree::{self, Document, Entry, Item};
use kedge_base::problem::Problem;

pub const METADATA_PREFIX: &str = "sops_";
const MAX_METADATA_DEPTH: usize = 10;

pub fn read(text: &str) -> Result<Document, Problem> {
    // sops takes a carriage return for part of a value, but one after its own lines means the file
    // was converted.
    let converted = text
        .split('\n')
        .any(|line| line.starts_with("sops_mac=") && line.ends_with('\r'));
    let lines = text.split('\n').map(|line| {
        if converted {
            line.strip_suffix('\r').unwrap_or(line)
        } else {
            line
        }
    });
    let entry = |(line, text): (u32, &str)| match (text.strip_prefix('#'), text.split_once('=')) {
        (Some(comment), _) => Ok(Entry {
            key: None,
            line,
            item: Item::comment(comment, false),
        }),
        (_, Some((key, value))) => Ok(Entry {
            key: Some(key.into()),
            line,
            item: Item::text(value.replace("\\n", "\n")),
        }),
        _ => Err(Problem::new("has a line that is neither KEY=value nor a comment").at_line(line)),
    };
    (1..)
        .zip(lines)
        .filter(|(_, text)| !text.is_empty())
        .map(entry)
        .collect()
}

pub fn write(out: &mut String, document: &[Entry]) -> Result<(), Problem> {
    for entry in document {
        let key = entry.key.as_deref().unwrap_or_default();
        let value = match &entry.item {
            Item::Comment { text, .. } => {
                out.extend(["#", text, "\n"]);
                continue;
            }
            Item::Scalar(scalar) | Item::Added(scalar) => {
                Zeroizing::new(scalar.text().replace('\n', "\\n"))
            }
            Item::Bytes(_) => {
                return Err(
                    Problem::new("holds a value that is not UTF-8 text").at_line(entry.line)
                );
            }
            Item::List(_) | Item::Map(_) => {
                return Err(Problem::new(format!(
                    "is a dotenv file, so `{key}` cannot hold other keys"
                )));
            }
        };
        if key.starts_with('#') || key.contains(['=', '\n']) {
            return Err(Problem::new(format!(
                "is a dotenv file, so `{}` cannot be a key",
                key.escape_debug()
            )));
        }
        out.extend([key, "=", &value, "\n"]);
    }
    Ok(())
}

pub fn take_metadata(document: &mut Document) -> Result<Option<Item>, Problem> {
    let mut root = None;
    for entry in document.extract_if(.., |entry| {
        entry
            .key
            .as_ref()
            .is_some_and(|key| key.starts_with(METADATA_PREFIX))
    }) {
        let name = format!(
            "map_{}",
            &entry.key.as_deref().unwrap_or_default()[METADATA_PREFIX.len()..]
        );
        let steps: Vec<&str> = name.split("__").collect();
        let root = root.get_or_insert(Item::Map(Vec::new()));
        if steps.len() > MAX_METADATA_DEPTH || insert(root, &steps, &entry).is_none() {
            return Err(Problem::new("has damaged `sops_` metadata")
                .at_line(entry.line)
                .hint("restore it from Git"));
        }
    }
    Ok(root)
}

/// Lines come sorted as text, so item 10 may come before item 2: a list's entries keep their
/// positions as keys.
fn insert(item: &mut Item, steps: &[&str], leaf: &Entry) -> Option<()> {
    let Some((step, rest)) = steps.split_first() else {
        *item = leaf.item.clone();
        return Some(());
    };
    let (entries, key) = match (item, step.split_once('_')?) {
        (Item::Map(entries), ("map", key)) | (Item::List(entries), ("list", key)) => (entries, key),
        _ => return None,
    };
    let position = entries
        .iter()
        .position(|entry| entry.has_key(key))
        .unwrap_or_else(|| {
            let list = rest.first().is_some_and(|next| next.starts_with("list_"));
            let item = if list {
                Item::List(Vec::new())
            } else {
                Item::Map(Vec::new())
            };
            entries.push(Entry {
                key: Some(key.into()),
                line: leaf.line,
                item,
            });
            entries.len() - 1
        });
    insert(&mut entries[position].item, rest, leaf)
}

/// `separator` goes between `name` and the keys of a map.
pub fn flatten(name: &str, item: &Item, separator: &str, out: &mut Document) {
    let (entries, separator) = match item {
        Item::Map(entries) => (entries, separator),
        Item::List(entries) => (entries, "__list_"),
        leaf => return out.push(Entry::keyed(name, leaf.clone())),
    };
    for (position, entry) in tree::values(entries).enumerate() {
        let key = entry.key.clone().unwrap_or_else(|| position.to_string());
        flatten(
            &format!("{name}{separator}{key}"),
            &entry.item,
            "__map_",
            out,
        );
    }
}
