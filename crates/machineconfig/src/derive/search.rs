//! Finds the edits from a generated config to another. Each is tried out, so the merge rules are
//! written only once.

use std::slice;

use indexmap::{IndexMap, IndexSet};

use super::edit::{Edit, Patches, Path};
use crate::config::remove_installer_image;
use crate::document::{self, HEADER, Id, LEGACY};
use crate::patch::Draft;
use crate::redact::Redactor;
use crate::schema::Dialect;
use crate::{Bundle, Config, Inputs, Patch, generate};
use kedge_base::problem::Problems;
use kedge_base::yaml::{Node, Value};

/// Leaves out a document that no patch can give.
pub fn edits(inputs: &Inputs, bundle: &Bundle, target: &Config) -> Result<Vec<Edit>, Problems> {
    let dialect = inputs.dialect();
    let mut generated = document::encode_all(&generate::decoded(inputs, bundle)?, dialect);
    let mut wanted = target.documents().to_vec();
    // kedge sets the installer itself, and refuses a patch that names another.
    remove_installer_image(&mut generated);
    remove_installer_image(&mut wanted);
    let mut pairs: IndexMap<Id, [Option<&Node>; 2]> = IndexMap::new();
    for (side, documents) in [&generated, &wanted].into_iter().enumerate() {
        for document in documents {
            pairs.entry(Id::of(document)).or_default()[side] = Some(document);
        }
    }
    let redactor = Redactor(&[target.redactions()]);
    let of_document = |(id, [old, new]): (Id, [Option<&Node>; 2])| {
        let is_legacy = id.kind() == LEGACY;
        let names = |(key, _): &(&String, &Node)| {
            !is_legacy && (HEADER.contains(&key.as_str()) || *key == "name")
        };
        let header = new
            .or(old)?
            .as_map()?
            .iter()
            .filter(names)
            .map(|(key, node)| (key.clone(), node.clone()));
        let header = Value::Map(header.collect()).into();
        let shown = new.map(|new| redactor.document(new));
        let edits = Search {
            old,
            new,
            shown,
            header,
            dialect,
        }
        .at(&Path::new())?;
        // A patch to such a document clears some of the fields that it leaves out, so its edits
        // stay together.
        Some(if is_legacy {
            edits
        } else {
            Vec::from_iter(edits.into_iter().reduce(joined))
        })
    };
    Ok(pairs
        .into_iter()
        .filter_map(of_document)
        .flatten()
        .collect())
}

fn joined(mut first: Edit, second: Edit) -> Edit {
    first.removed.extend(second.removed);
    first.added.extend(second.added);
    Edit {
        is_secret: first.is_secret || second.is_secret,
        ..first
    }
}

/// One document.
struct Search<'a> {
    old: Option<&'a Node>,
    new: Option<&'a Node>,
    /// The new one, redacted.
    shown: Option<Node>,
    header: Node,
    dialect: Dialect,
}

fn below<'a>(document: Option<&'a Node>, path: &Path) -> Option<&'a Node> {
    path.iter().try_fold(document?, |node, key| node.get(key))
}

impl Search<'_> {
    /// The first that works of: editing what is below, appending, setting, deleting, and deleting
    /// and then setting.
    fn at(&self, path: &Path) -> Option<Vec<Edit>> {
        let old = below(self.old, path);
        let new = below(self.new, path);
        if old == new {
            return Some(Vec::new());
        }
        let edit = |removes: bool, value: Option<Node>| {
            vec![Edit {
                header: self.header.clone(),
                removed: if removes {
                    vec![path.clone()]
                } else {
                    Vec::new()
                },
                is_secret: value.is_some() && below(self.shown.as_ref(), path) != new,
                added: Vec::from_iter(value.map(|value| (path.clone(), value))),
            }]
        };
        let lists = old.and_then(Node::as_list).zip(new.and_then(Node::as_list));
        let tail = lists
            .and_then(|(old, new)| new.strip_prefix(old))
            .map(|tail| Value::List(tail.to_vec().into()).into());
        let candidates = [
            self.piecewise(path),
            tail.map(|tail| edit(false, Some(tail))),
            new.map(|new| edit(false, Some(new.clone()))),
            old.map(|_| edit(true, None)),
            old.and(new).map(|new| edit(true, Some(new.clone()))),
        ];
        candidates.into_iter().flatten().find(|edits| {
            self.outcome(edits)
                .is_some_and(|it| below(it.first(), path) == new)
        })
    }

    fn piecewise(&self, path: &Path) -> Option<Vec<Edit>> {
        self.old?;
        let old = below(self.old, path).and_then(Node::as_map);
        let new = below(self.new, path)?.as_map()?;
        let keys: IndexSet<_> = new
            .keys()
            .chain(old.into_iter().flat_map(|map| map.keys()))
            .collect();
        let parts = keys
            .into_iter()
            .map(|key| self.at(&[path, slice::from_ref(key)].concat()));
        Some(parts.collect::<Option<Vec<_>>>()?.concat())
    }

    fn outcome(&self, edits: &[Edit]) -> Option<Vec<Node>> {
        let mut draft = Draft::new(self.old.map_or(&[], slice::from_ref), self.dialect).ok()?;
        for documents in Patches::of(edits).in_order() {
            draft.apply(&Patch::verbatim("", documents).ok()?).ok()?;
        }
        Some(draft.encoded())
    }
}
