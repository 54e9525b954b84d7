//! The least part of a patch that can stand alone, and the patches that such parts add up to.

use std::collections::BTreeSet;

use serde_json::json;

use crate::Inputs;
use crate::document;
use crate::kube_binary::split_image;
use kedge_base::yaml::{Node, Value};

pub type Path = Vec<String>;

#[derive(Clone, PartialEq)]
pub struct Edit {
    /// The keys that name its document.
    pub header: Node,
    /// These go first. An empty path is the whole document.
    pub removed: Vec<Path>,
    pub added: Vec<(Path, Node)>,
    pub is_secret: bool,
}

/// The documents of up to four patches, which apply in this order.
#[derive(Default)]
pub struct Patches {
    /// One patch cannot both delete a value and set it anew.
    pub removals: Vec<Node>,
    pub plain: Vec<Node>,
    /// It names secrets by `${kedge:secret:…}`, and so cannot be checked without the key.
    pub with_variables: Vec<Node>,
    pub secret: Vec<Node>,
    /// The parts of the secret v1alpha1 document. Each can go into another patch, but only whole.
    pub(super) secret_parts: Vec<Path>,
}

impl Edit {
    pub fn size(&self) -> usize {
        self.removed.len() + self.added.len()
    }

    /// With variables where a value is the node's name or address, or starts with it.
    pub fn general(&self, inputs: &Inputs) -> Self {
        let address = inputs
            .node_address
            .map(|address| (address.to_string(), "${kedge:node.address}", '/'));
        let known: Vec<_> = address
            .into_iter()
            .chain([(inputs.node_name.clone(), "${kedge:node.name}", '.')])
            .collect();
        let mut edit = self.clone();
        for (_, value) in &mut edit.added {
            value.each_scalar(&mut |node| {
                for (own, variable, separator) in &known {
                    let rest = node.as_text().and_then(|text| text.strip_prefix(own));
                    if let Some(rest) =
                        rest.filter(|rest| rest.is_empty() || rest.starts_with(*separator))
                    {
                        *node = Node::string(format!("{variable}{rest}"));
                    }
                }
            });
        }
        edit
    }

    /// With a variable for the tag of each of these images, so that the patch holds through an
    /// upgrade.
    pub fn unpin(&mut self, images: &BTreeSet<String>) {
        for (_, value) in &mut self.added {
            value.each_scalar(&mut |node| {
                if let Some(image) = node
                    .as_text()
                    .filter(|text| images.contains(*text) && !text.contains('@'))
                {
                    let (repository, _, flavour) = split_image(image);
                    *node = Node::string(format!(
                        "{repository}:${{kedge:kubernetes.version}}{flavour}"
                    ));
                }
            });
        }
    }
}

impl Patches {
    pub(super) fn of(edits: &[Edit]) -> Self {
        let mut patches = Self::default();
        for Edit {
            header,
            removed,
            added,
            is_secret,
        } in edits
        {
            let removals = if added.is_empty() {
                &mut patches.plain
            } else {
                &mut patches.removals
            };
            for path in removed {
                put(removals, header, path, json!({"$patch": "delete"}).into());
            }
            if *is_secret && document::kind_of(header) == document::LEGACY {
                let paths = added.iter().map(|(path, _)| path.clone());
                patches.secret_parts.extend(paths);
            }
            let additions = if *is_secret {
                &mut patches.secret
            } else {
                &mut patches.plain
            };
            for (path, value) in added {
                put(additions, header, path, value.clone());
            }
        }
        patches
    }

    pub(super) fn in_order(self) -> impl Iterator<Item = Vec<Node>> {
        [self.removals, self.plain, self.with_variables, self.secret]
            .into_iter()
            .filter(|documents| !documents.is_empty())
    }
}

pub(super) fn put(documents: &mut Vec<Node>, header: &Node, path: &Path, value: Node) {
    let id = document::Id::of(header);
    let place = documents
        .iter()
        .position(|other| document::Id::of(other) == id)
        .unwrap_or_else(|| {
            documents.push(header.clone());
            documents.len() - 1
        });
    match (documents[place].as_map_mut(), value.value.clone()) {
        (Some(document), Value::Map(entries)) if path.is_empty() => document.extend(entries),
        _ => document::set(
            &mut documents[place],
            &Vec::from_iter(path.iter().map(String::as_str)),
            value,
        ),
    }
}
