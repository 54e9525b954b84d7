//! RFC 6902 patches, applied to YAML nodes so that values keep their lines and are wiped when
//! dropped.

use crate::Origin;
use crate::document::{self, is_index};
use kedge_base::problem::Problem;
use kedge_base::yaml::{Node, Value};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verb {
    Add,
    Remove,
    Replace,
    Move,
    Copy,
    Test,
}

pub struct Operation<'a> {
    verb: Verb,
    pub path: Vec<String>,
    from: Vec<String>,
    pub value: Option<&'a Node>,
}

/// Each copy can double the config.
const MAX_COPIES: usize = 8;

pub fn apply(documents: &mut [Node], items: &[Node], origin: Origin) -> Result<(), Problem> {
    let [document] = documents else {
        let message = "JSON6902 patches do not work on a config of several documents, as every one is from contract 1.12";
        let hint = "rewrite it as a strategic-merge patch: the same keys as nested YAML, and `$patch: delete` to remove one";
        return Err(Problem::new(message)
            .at_line(items.first().map_or(0, |item| item.line))
            .hint(hint));
    };
    let mut copies = 0;
    for item in items {
        let operation = Operation::read(item)?;
        copies += usize::from(operation.verb == Verb::Copy);
        if copies > MAX_COPIES {
            return Err(
                Problem::new(format!("a patch may `copy` at most {MAX_COPIES} times"))
                    .at_line(item.line),
            );
        }
        operation
            .apply(document, origin)
            .map_err(|problem| problem.at_line(item.line))?;
    }
    Ok(())
}

impl<'a> Operation<'a> {
    pub fn read(item: &'a Node) -> Result<Self, Problem> {
        let wrong = |message: String| {
            Problem::new(format!("a JSON6902 operation needs {message}")).at_line(item.line)
        };
        let pointer = |key: &str| {
            let text = item
                .get(key)
                .and_then(Node::as_text)
                .and_then(|text| text.strip_prefix('/'));
            let text = text.ok_or_else(|| wrong(format!("a `{key}` that starts with `/`")))?;
            Ok::<_, Problem>(
                text.split('/')
                    .map(|key| key.replace("~1", "/").replace("~0", "~"))
                    .collect(),
            )
        };
        let verb = match item.get("op").and_then(Node::as_text) {
            Some("add") => Verb::Add,
            Some("remove") => Verb::Remove,
            Some("replace") => Verb::Replace,
            Some("move") => Verb::Move,
            Some("copy") => Verb::Copy,
            Some("test") => Verb::Test,
            _ => {
                return Err(wrong(
                    "an `op` of add, remove, replace, move, copy or test".into(),
                ));
            }
        };
        let from = if matches!(verb, Verb::Move | Verb::Copy) {
            pointer("from")?
        } else {
            Vec::new()
        };
        Ok(Self {
            verb,
            path: pointer("path")?,
            from,
            value: item.get("value"),
        })
    }

    /// Its value comes from elsewhere in the config.
    pub fn transfers(&self) -> bool {
        matches!(self.verb, Verb::Move | Verb::Copy)
    }

    pub fn removes(&self, path: &[&str]) -> bool {
        self.verb == Verb::Remove && self.path == path
    }

    pub fn writes(&self, path: &[&str]) -> bool {
        let own: Vec<_> = self.path.iter().filter(|key| !is_index(key)).collect();
        let shares_start = own.iter().zip(path).all(|(own, key)| own == key);
        let rest = path.get(own.len()..).unwrap_or_default();
        shares_start
            && self.verb != Verb::Test
            && self
                .value
                .is_none_or(|value| document::reach(value, rest).is_some())
    }

    fn apply(&self, document: &mut Node, origin: Origin) -> Result<(), Problem> {
        let missing = |path: &[String]| {
            Problem::new(format!(
                "the config has nothing at `/{}`",
                origin.path(path, "/")
            ))
        };
        let given = || self.value.cloned().unwrap_or_else(Node::null);
        let in_map = reach(document, &self.path[..self.path.len() - 1])
            .is_some_and(|node| node.as_map().is_some());
        let value = match self.verb {
            Verb::Add => given(),
            // Against the RFC, talosctl replaces a key that is not there.
            Verb::Replace if in_map => given(),
            Verb::Copy => reach(document, &self.from)
                .ok_or_else(|| missing(&self.from))?
                .clone(),
            Verb::Move => take(document, &self.from).ok_or_else(|| missing(&self.from))?,
            Verb::Remove => {
                return take(document, &self.path)
                    .map(drop)
                    .ok_or_else(|| missing(&self.path));
            }
            Verb::Replace => {
                return reach(document, &self.path)
                    .map(|node| *node = given())
                    .ok_or_else(|| missing(&self.path));
            }
            Verb::Test => {
                // To talosctl, null also equals an empty list or map.
                let is_empty = |node: &Node| {
                    node.as_list().is_some_and(<[Node]>::is_empty)
                        || node.as_map().is_some_and(|map| map.is_empty())
                };
                let holds = match reach(document, &self.path) {
                    Some(node) => *node == given() || (given().is_null() && is_empty(node)),
                    None => in_map && given().is_null(),
                };
                if holds {
                    return Ok(());
                }
                return Err(Problem::new(format!(
                    "the test of `/{}` failed",
                    origin.path(&self.path, "/")
                )));
            }
        };
        put(document, &self.path, value).ok_or_else(|| {
            Problem::new(format!(
                "cannot add `/{}`: its parent is missing or too short",
                origin.path(&self.path, "/")
            ))
            .hint("`add` creates no parents; add the parent, with this value inside it")
        })
    }
}

/// talosctl counts a negative index from the end.
fn index(key: &str, length: usize) -> Option<usize> {
    let index: isize = key.parse().ok()?;
    (if index < 0 {
        length.checked_add_signed(index)
    } else {
        Some(index as usize)
    })
    .filter(|index| *index < length)
}

fn reach<'a>(node: &'a mut Node, path: &[String]) -> Option<&'a mut Node> {
    path.iter()
        .try_fold(node, |node, key| match &mut node.value {
            Value::Map(map) => map.get_mut(key),
            Value::List(items) => index(key, items.len()).map(|index| &mut items[index]),
            Value::Scalar(_) => None,
        })
}

fn take(document: &mut Node, path: &[String]) -> Option<Node> {
    let (key, parent) = path.split_last()?;
    match &mut reach(document, parent)?.value {
        Value::Map(map) => map.shift_remove(key),
        Value::List(items) => index(key, items.len()).map(|index| items.remove(index)),
        Value::Scalar(_) => None,
    }
}

fn put(document: &mut Node, path: &[String], value: Node) -> Option<()> {
    let (key, parent) = path.split_last()?;
    match &mut reach(document, parent)?.value {
        Value::Map(map) => {
            map.insert(key.clone(), value);
        }
        Value::List(items) if key == "-" => items.push(value),
        Value::List(items) => {
            let position = index(key, items.len() + 1)?;
            items.insert(position, value);
        }
        Value::Scalar(_) => return None,
    }
    Some(())
}
