//! `$patch: delete`.

use crate::Origin;
use crate::document::{self, LEGACY};
use crate::schema::{self, Dialect, Format, Type};
use kedge_base::problem::Problem;
use kedge_base::yaml::{Map, Node, Value};

pub struct Deletion {
    path: Vec<String>,
    /// For an item of the list at `path`: the field that selects it, and its value.
    item: Option<(String, Node)>,
    pub line: u32,
    origin: Origin,
}

/// Takes the deletions out of a patch's document, and says whether that leaves nothing to merge.
pub fn extract(document: &mut Node, origin: Origin) -> Result<(Vec<Deletion>, bool), Problem> {
    let mut extraction = Extraction {
        origin,
        path: Vec::new(),
        deletions: Vec::new(),
    };
    let is_legacy = document::kind_of(document) == LEGACY;
    let is_emptied = extraction.visit(document, 0, false)?;
    match extraction
        .deletions
        .iter()
        .find(|deletion| is_legacy && deletion.is_whole_document())
    {
        Some(deletion) => {
            Err(Problem::new("the v1alpha1 document cannot be deleted").at_line(deletion.line))
        }
        None => Ok((extraction.deletions, is_emptied)),
    }
}

struct Extraction {
    origin: Origin,
    path: Vec<String>,
    deletions: Vec<Deletion>,
}

impl Extraction {
    /// Whether `node` held nothing but deletions. `lists` counts the lists around it.
    fn visit(&mut self, node: &mut Node, lists: usize, is_item: bool) -> Result<bool, Problem> {
        let mut outcome = Ok(());
        let mut keep = |emptied: Result<bool, Problem>| {
            !emptied.unwrap_or_else(|problem| {
                outcome = Err(problem);
                false
            })
        };
        let is_emptied = match &mut node.value {
            Value::Map(map) if map.get("$patch").and_then(Node::as_text) == Some("delete") => {
                self.deletions.push(self.deletion(map, lists, is_item)?);
                true
            }
            Value::Map(map) if !map.is_empty() => {
                map.retain(|key, node| {
                    self.path.push(key.clone());
                    let emptied = self.visit(node, lists, false);
                    self.path.pop();
                    keep(emptied)
                });
                map.is_empty()
            }
            Value::List(items) if !items.is_empty() => {
                items.retain_mut(|item| keep(self.visit(item, lists + 1, true)));
                items.is_empty()
            }
            _ => false,
        };
        outcome.map(|()| is_emptied)
    }

    fn deletion(&self, map: &Map, lists: usize, is_item: bool) -> Result<Deletion, Problem> {
        let line = map["$patch"].line;
        let place = self.origin.path(&self.path, ".");
        if lists > usize::from(is_item) {
            let problem = Problem::new(format!(
                "cannot delete `{place}`, which is inside a list item"
            ))
            .at_line(line);
            return Err(problem.hint("delete the whole item, and add it again as it should be"));
        }
        let item = map
            .iter()
            .find(|(key, _)| is_item && *key != "$patch")
            .map(|(key, node)| (key.clone(), node.clone()));
        if is_item && item.is_none() {
            let problem = Problem::new(format!("nothing says which item of `{place}` to delete"))
                .at_line(line);
            return Err(problem.hint("add a key that selects it, such as `name`"));
        }
        Ok(Deletion {
            path: self.path.clone(),
            item,
            line,
            origin: self.origin,
        })
    }
}

impl Deletion {
    pub fn is_whole_document(&self) -> bool {
        self.path.is_empty()
    }

    pub fn apply(&self, document: &mut Node, dialect: Dialect) -> Result<(), Problem> {
        self.remove(
            &document::type_of(document, dialect),
            document,
            &self.path,
            dialect,
        )
        .ok_or_else(|| {
            let (what, hint) = match &self.item {
                Some(_) => (
                    "an item of ",
                    "an item is selected by its first key, which must be a text field",
                ),
                None => (
                    "",
                    "if only one role has it, give the patch to that role alone",
                ),
            };
            let message = format!(
                "cannot delete {what}`{}`: it is not there",
                self.origin.path(&self.path, ".")
            );
            Problem::new(message).at_line(self.line).hint(hint)
        })
    }

    fn remove(&self, of: &Type, node: &mut Node, path: &[String], dialect: Dialect) -> Option<()> {
        let Some((key, rest)) = path.split_first() else {
            return self.remove_item(of, node, dialect);
        };
        let map = node.as_map_mut()?;
        let (inner, is_field) = match of.pointee() {
            // Talos reads a certificate and its key as one value.
            Type::Record("Certificate" | "Key" | "CertificateAndKey") => return None,
            Type::Record(name) => match schema::record(name).field(key, dialect) {
                Some(field) => (&field.of, true),
                None => (&Type::Object, false),
            },
            Type::Map(inner) => (&**inner, false),
            _ => (&Type::Object, false),
        };
        if rest.is_empty() && self.item.is_none() {
            // A field is always there to be emptied; a map's key is not.
            return (map.shift_remove(key).is_some() || is_field).then_some(());
        }
        match map.get_mut(key) {
            Some(child) => self.remove(inner, child, rest, dialect),
            None if is_field && matches!(inner, Type::Record(_)) => {
                self.remove(inner, &mut Value::Map(Map::new()).into(), rest, dialect)
            }
            None => None,
        }
    }

    fn remove_item(&self, of: &Type, list: &mut Node, dialect: Dialect) -> Option<()> {
        let (key, wanted) = self.item.as_ref()?;
        let (Type::List(inner), Value::List(items)) = (of, &mut list.value) else {
            return None;
        };
        let Type::Record(name) = **inner else {
            return None;
        };
        // talosctl compares what Go prints for the field, which for a number or a pointer is not
        // its value.
        let printable = match &schema::record(name).field(key, dialect)?.of {
            Type::Text | Type::Choice(..) => true,
            of => matches!(of.pointee(), Type::Formatted(format) if *format != Format::ByteCount),
        };
        if !printable {
            return None;
        }
        let wanted = wanted.as_scalar()?.text();
        let index = items
            .iter()
            .position(|item| document::text_at(item, &[key]).unwrap_or_default() == wanted)?;
        items.remove(index);
        Some(())
    }
}
