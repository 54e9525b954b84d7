//! Merges one decoded document into another, by the rule of each field's type.

use std::sync::LazyLock;

use regex::Regex;

use crate::config::INSTALL_KIND;
use crate::document::{self, HEADER, LEGACY};
use crate::schema::{self, Dialect, Field, Format, Record, Type, is_zero};
use crate::{Feature, Origin};
use kedge_base::problem::Problem;
use kedge_base::yaml::{Kind, Map, Node, Value};

/// Gives a warning for each setting that Talos's rules of merging lose.
pub fn document(
    old: &mut Node,
    new: Node,
    dialect: Dialect,
    origin: Origin,
) -> Result<Vec<Problem>, Problem> {
    let path = Some(document::kind_of(old))
        .filter(|kind| *kind != LEGACY)
        .map(str::to_owned)
        .into_iter()
        .collect();
    let mut merger = Merger {
        dialect,
        origin,
        path,
        warnings: Vec::new(),
    };
    let line = new.line;
    merger.value(&document::type_of(old, dialect), old, new)?;
    Ok(merger
        .warnings
        .into_iter()
        .map(|warning| warning.at_line(line))
        .collect())
}

struct Merger {
    dialect: Dialect,
    origin: Origin,
    path: Vec<String>,
    warnings: Vec<Problem>,
}

impl Merger {
    fn value(&mut self, of: &Type, old: &mut Node, new: Node) -> Result<(), Problem> {
        let Node { value, line } = new;
        match (of.pointee(), &mut old.value, value) {
            (Type::Object, _, value) => return self.free_form(old, Node { value, line }),
            (Type::Record(name), Value::Map(old), Value::Map(new)) => {
                return self.fields(schema::record(name), old, new);
            }
            (Type::Map(inner), Value::Map(old), Value::Map(new)) => {
                return self.entries(inner, old, new);
            }
            (Type::Args, Value::Map(old), Value::Map(new))
                if !Feature::EmptyArgumentsOverwrite.is_in(self.dialect.tools) =>
            {
                return self.entries(&Type::Text, old, new);
            }
            (Type::Args, Value::Map(old), Value::Map(new)) => old.extend(new),
            (Type::List(_), Value::List(old), Value::List(new)) => old.extend(new),
            (.., value) => self.scalar(of, old, Node { value, line }),
        }
        Ok(())
    }

    fn shown_path(&self) -> String {
        self.origin.path(&self.path, ".")
    }

    fn warn_ignored(&mut self, what: &str, line: u32) {
        let message = format!(
            "`{}` keeps its earlier value, since Talos's merge ignores {what}",
            self.shown_path()
        );
        let hint = "remove the earlier value first, with `$patch: delete`";
        self.warnings
            .push(Problem::new(message).at_line(line).hint(hint));
    }

    fn scalar(&mut self, of: &Type, old: &mut Node, new: Node) {
        let old_text = old.as_text().unwrap_or_default();
        let new_text = new.as_text().unwrap_or_default();
        match of.pointee() {
            Type::Formatted(Format::Url) => *old = Node::string(merge_urls(old_text, new_text)),
            // Talos keeps a size and a percentage side by side, and the size wins.
            Type::Formatted(Format::Share)
                if new_text.ends_with('%') && !old_text.is_empty() && !old_text.ends_with('%') =>
            {
                self.warn_ignored("a percentage after a size", new.line);
            }
            // To Go, empty bytes differ from none.
            Type::Formatted(Format::Base64) => *old = new,
            _ if is_zero(of, &new, self.dialect) && !is_overwritten_by_zero(of) => {
                if !is_zero(of, old, self.dialect) {
                    self.warn_ignored("an empty or zero one", new.line);
                }
            }
            _ => *old = new,
        }
    }

    fn fields(&mut self, record: &Record, old: &mut Map, mut new: Map) -> Result<(), Problem> {
        for field in record.fields(self.dialect) {
            self.path.push(field.name.to_owned());
            match new.swap_remove(field.name) {
                Some(node) => self.field(field, old, node)?,
                None => self.omitted(field, old),
            }
            self.path.pop();
        }
        new.retain(|key, _| !(record.is_kind && HEADER.contains(&key.as_str())));
        self.entries(&Type::Object, old, new)
    }

    /// To Go, a field that the patch leaves out holds its zero value, and some types let that
    /// overwrite.
    fn omitted(&mut self, field: &Field, old: &mut Map) {
        match &field.of {
            Type::Record(name) => {
                let Some(inner) = old.get_mut(field.name).and_then(Node::as_map_mut) else {
                    return;
                };
                for field in schema::record(name).fields(self.dialect) {
                    self.path.push(field.name.to_owned());
                    self.omitted(field, inner);
                    self.path.pop();
                }
            }
            of if is_overwritten_by_zero(of) => {
                let is_lost = old
                    .swap_remove(field.name)
                    .is_some_and(|old| !is_zero(of, &old, self.dialect));
                // Rendering puts the install disk's selector back.
                if is_lost && self.path[0] != INSTALL_KIND {
                    let message = format!(
                        "Talos's merge clears `{}`, since this patch omits it",
                        self.shown_path()
                    );
                    self.warnings
                        .push(Problem::new(message).hint("repeat it in this patch"));
                }
            }
            _ => {}
        }
    }

    fn field(&mut self, field: &Field, old: &mut Map, new: Node) -> Result<(), Problem> {
        if let Type::List(inner) = &field.of
            && !field.keys.is_empty()
        {
            let list = old
                .entry(field.name.to_owned())
                .or_insert_with(|| Value::List(Default::default()).into());
            if let (Value::List(old), Value::List(new)) = (&mut list.value, new.value) {
                let earlier = old.len();
                for item in new {
                    self.item(field, inner, old, earlier, item)?;
                }
            }
            return Ok(());
        }
        match old.get_mut(field.name) {
            Some(_)
                if matches!(field.of, Type::Object) && is_zero(&field.of, &new, self.dialect) => {}
            Some(old) if !field.replace => return self.value(&field.of, old, new),
            _ => {
                old.insert(field.name.to_owned(), new);
            }
        }
        Ok(())
    }

    /// The first `earlier` items were there before this patch.
    fn item(
        &mut self,
        field: &Field,
        of: &Type,
        items: &mut Vec<Node>,
        earlier: usize,
        new: Node,
    ) -> Result<(), Problem> {
        let key_of = |item: &Node, key: &str| {
            let Type::Record(name) = of else { return None };
            let of = &schema::record(name).field(key, self.dialect)?.of;
            item.get(key)
                .filter(|node| !is_zero(of, node, self.dialect))
                .map(|node| schema::encode(of, node, self.dialect))
        };
        let key = match &field.keys[..] {
            [only] => Some(only),
            keys => keys.iter().find(|key| key_of(&new, key).is_some()),
        };
        // Go compares a selector's `physical` by address, so no two selectors that set it are
        // equal.
        let key = key.filter(|key| new.at(&[key, "physical"]).is_none());
        let index = key.and_then(|key| {
            let is_same = |item: &Node| key_of(item, key) == key_of(&new, key);
            if field.replace {
                // Such items never replace others of the same patch.
                items[..earlier].iter().rposition(is_same)
            } else {
                items.iter().position(is_same)
            }
        });
        match index {
            Some(index) if field.replace => items[index] = new,
            Some(index) => return self.value(of, &mut items[index], new),
            None => items.push(new),
        }
        Ok(())
    }

    fn entries(&mut self, of: &Type, old: &mut Map, new: Map) -> Result<(), Problem> {
        for (key, node) in new {
            match old.get_mut(&key).filter(|old| !old.is_null()) {
                Some(old) => {
                    self.path.push(key);
                    self.value(of, old, node)?;
                    self.path.pop();
                }
                None => {
                    old.insert(key, node);
                }
            }
        }
        Ok(())
    }

    fn free_form(&mut self, old: &mut Node, new: Node) -> Result<(), Problem> {
        let was = old.describe();
        let is = new.describe();
        let line = new.line;
        match (&mut old.value, new.value) {
            (Value::Map(old), Value::Map(new)) => return self.entries(&Type::Object, old, new),
            (Value::List(old), Value::List(new)) => old.extend(new),
            (Value::Scalar(old), Value::Scalar(new)) if old.kind() == new.kind() => {
                let is_zero = new.as_float() == Some(0.0)
                    || (new.kind() == Kind::Str && new.text().is_empty());
                if !is_zero {
                    *old = new;
                } else if *old != new {
                    self.warn_ignored("an empty or zero one", line);
                }
            }
            _ => {
                let message = format!(
                    "type mismatch: `{}` is {was}, and a patch cannot make it {is}",
                    self.shown_path()
                );
                return Err(Problem::new(message)
                    .at_line(line)
                    .hint("remove it first, with `$patch: delete`"));
            }
        }
        Ok(())
    }
}

fn is_overwritten_by_zero(of: &Type) -> bool {
    matches!(
        of,
        Type::Bool | Type::Formatted(Format::Size | Format::Expression)
    )
}

static URL: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"(?s)^([A-Za-z][A-Za-z0-9+.-]*:)?(?:(//)([^/?#]*@)?([^/?#]*))?([^?#]*)(\?[^#]*)?(#.*)?$",
    )
    .expect("a constant pattern")
});

/// Go merges a URL part by part, so a path or query that the new one lacks stays.
fn merge_urls(old: &str, new: &str) -> String {
    let (Some(old_parts), Some(new_parts)) = (URL.captures(old), URL.captures(new)) else {
        return new.to_owned();
    };
    let part = |index| {
        new_parts
            .get(index)
            .filter(|part| !part.is_empty())
            .or(old_parts.get(index))
            .map_or("", |part| part.as_str())
    };
    let [scheme, slashes, user, host, path, query, fragment] = [1, 2, 3, 4, 5, 6, 7].map(part);
    let root = if host.is_empty() || path.is_empty() || path.starts_with('/') {
        ""
    } else {
        "/"
    };
    [scheme, slashes, user, host, root, path, query, fragment].concat()
}
