//! Server-side apply: which manager owns which field. A list is owned whole, where Kubernetes owns
//! some by key.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// Each manager's fields, as the part of the object that it set.
pub type Owners = BTreeMap<Manager, Value>;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Manager {
    pub name: String,
    pub applies: bool,
}

pub struct Conflict {
    pub manager: String,
    pub field: String,
}

type Path = Vec<String>;

impl Manager {
    pub fn applying(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            applies: true,
        }
    }

    pub fn updating(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            applies: false,
        }
    }
}

/// Merges a manager's whole intent into an object, and drops what it alone owned and no longer
/// names.
pub fn apply(
    object: &mut Value,
    owners: &mut Owners,
    manager: Manager,
    intent: Value,
    force: bool,
) -> Result<(), Conflict> {
    let previous = owners.remove(&manager).unwrap_or_default();
    for path in leaves(&intent)
        .into_iter()
        .filter(|path| at(object, path) != at(&intent, path))
    {
        for (other, owned) in owners
            .iter_mut()
            .filter(|(_, owned)| at(owned, &path).is_some())
        {
            if !force {
                return Err(Conflict {
                    manager: other.name.clone(),
                    field: format!(".{}", path.join(".")),
                });
            }
            remove(owned, &path);
        }
    }
    for path in leaves(&previous) {
        if at(&intent, &path).is_none() && owners.values().all(|owned| at(owned, &path).is_none()) {
            remove(object, &path);
        }
    }
    json_patch::merge(object, &intent);
    owners.insert(manager, intent);
    Ok(())
}

/// Any other write takes the fields that it changed, from whoever had them.
pub fn update(old: &Value, new: &Value, owners: &mut Owners, manager: &Manager) {
    for path in leaves(old)
        .into_iter()
        .chain(leaves(new))
        .filter(|path| at(old, path) != at(new, path))
    {
        for owned in owners.values_mut() {
            remove(owned, &path);
        }
        if let Some(value) = at(new, &path) {
            let field = path
                .iter()
                .rev()
                .fold(value.clone(), |inner, key| json!({key: inner}));
            json_patch::merge(owners.entry(manager.clone()).or_default(), &field);
        }
    }
}

/// As `metadata.managedFields`.
pub fn managed(owners: &Owners, api_version: &Value) -> Value {
    fn names(owned: &Value) -> Value {
        owned
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, inner)| (format!("f:{key}"), names(inner)))
            .collect()
    }
    let entry = |(Manager { name, applies }, owned): (&Manager, &Value)| {
        let operation = if *applies { "Apply" } else { "Update" };
        json!({"manager": name, "operation": operation, "apiVersion": api_version, "fieldsType": "FieldsV1", "fieldsV1": names(owned)})
    };
    owners
        .iter()
        .filter(|(_, owned)| !leaves(owned).is_empty())
        .map(entry)
        .collect()
}

fn leaves(object: &Value) -> Vec<Path> {
    fn walk(value: &Value, path: &mut Path, found: &mut Vec<Path>) {
        let Some(map) = value.as_object() else {
            return found.push(path.clone());
        };
        for (key, value) in map {
            path.push(key.clone());
            walk(value, path, found);
            path.pop();
        }
    }
    let mut found = Vec::new();
    walk(object, &mut Vec::new(), &mut found);
    found.retain(|path| match &path[..] {
        [] => false,
        [top, key, ..] if top == "metadata" => {
            ["labels", "annotations", "finalizers"].contains(&key.as_str())
        }
        [top, ..] => !["apiVersion", "kind", "status"].contains(&top.as_str()),
    });
    found
}

fn at<'a>(object: &'a Value, path: &[String]) -> Option<&'a Value> {
    path.iter().try_fold(object, |value, key| value.get(key))
}

fn remove(object: &mut Value, path: &[String]) {
    if let Some((last, parents)) = path.split_last()
        && let Some(Value::Object(map)) = parents
            .iter()
            .try_fold(object, |value, key| value.get_mut(key))
    {
        map.shift_remove(last);
    }
}
