//! How two CRDs differ, told by the fields of their objects rather than leaf by leaf.

use std::collections::BTreeSet;

use serde_json::Value;

use kedge_model::{Field, FieldPath, Mismatch};

const MOST_NAMES: usize = 5;

#[derive(Default)]
pub struct SchemaDiff {
    versions: Option<(String, String)>,
    added: BTreeSet<FieldPath>,
    removed: BTreeSet<FieldPath>,
    changed: BTreeSet<FieldPath>,
    /// The mismatches outside any schema.
    pub others: Vec<Mismatch>,
}

impl SchemaDiff {
    pub fn of(mismatches: &[Mismatch]) -> Self {
        let mut diff = Self::default();
        for mismatch in mismatches {
            match (&mismatch.live, &mismatch.wanted) {
                (Some(live), Some(wanted)) if mismatch.path.0 == ["spec", "versions"] => {
                    diff.add_versions(&mismatch.path, live, wanted);
                }
                _ => diff.add(mismatch.clone()),
            }
        }
        diff
    }

    /// Lists of different lengths come whole, so those of one name are compared here.
    fn add_versions(&mut self, path: &FieldPath, live: &Value, wanted: &Value) {
        let [live, wanted] = [live, wanted].map(|it| it.as_array().map_or(&[][..], Vec::as_slice));
        let names = |versions: &[Value]| {
            let names = versions.iter().filter_map(|it| it["name"].as_str());
            names.collect::<Vec<_>>().join(", ")
        };
        self.versions = Some((names(live), names(wanted)));
        for (position, new) in wanted.iter().enumerate() {
            let old = live.iter().find(|old| old["name"] == new["name"]);
            for mut mismatch in old.map_or(Vec::new(), |old| Mismatch::between(old, new)) {
                mismatch.path.0.splice(..0, path.join(position).0);
                self.add(mismatch);
            }
        }
    }

    fn add(&mut self, mismatch: Mismatch) {
        let path = &mismatch.path.0;
        let Some(start) = path.iter().position(|key| key == "openAPIV3Schema") else {
            return self.others.push(mismatch);
        };
        let mut field = FieldPath::default();
        let mut keys = path[start + 1..].iter();
        let mut is_type = false;
        while let Some(key) = keys.next() {
            is_type = key == "type";
            if key == "properties" {
                field.0.extend(keys.next().cloned());
            }
        }
        // Every field has a type, so one that comes or goes is the field's own.
        match (&mismatch.live, &mismatch.wanted) {
            (None, _) if is_type => self.added.insert(field),
            (_, None) if is_type => self.removed.insert(field),
            _ => self.changed.insert(field),
        };
    }

    /// `show` may hide a name.
    pub fn fields(&self, crd: &str, show: impl Fn(&FieldPath) -> String) -> Vec<Field> {
        let came_or_went = &self.added | &self.removed;
        let list = |paths: &BTreeSet<FieldPath>, is_told: &dyn Fn(&FieldPath) -> bool| {
            let names: Vec<_> = paths.iter().filter(|it| !is_told(it)).map(&show).collect();
            let more = match names.len().saturating_sub(MOST_NAMES) {
                0 => String::new(),
                more => format!(" and {more} more"),
            };
            let first = &names[..names.len().min(MOST_NAMES)];
            (!names.is_empty()).then(|| first.join(", ") + &more)
        };
        let is_inside = |path: &FieldPath| {
            (0..path.0.len()).any(|end| came_or_went.contains(&FieldPath(path.0[..end].to_vec())))
        };
        let mut fields = Vec::new();
        if let Some((old, new)) = &self.versions {
            fields.push(Field::new(format!("{crd} versions"), Some(old), new));
        }
        if let Some(names) = list(&self.added, &is_inside) {
            fields.push(Field::added(format!("{crd} fields to add"), names));
        }
        if let Some(names) = list(&self.removed, &is_inside) {
            fields.push(Field::removed(format!("{crd} fields to drop"), names));
        }
        if let Some(names) = list(&self.changed, &|it| {
            is_inside(it) || came_or_went.contains(it)
        }) {
            let old = format!("different at {names}");
            fields.push(Field::new(format!("{crd} schema"), Some(old), "as in Git"));
        }
        fields
    }
}
