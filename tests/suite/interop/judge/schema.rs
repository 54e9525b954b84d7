//! kedge's tables of kinds and fields, against Talos's Go types.

use std::collections::{BTreeMap, BTreeSet};

use kedge_base::yaml;
use kedge_machineconfig::schema::{self, Dialect, Field, Record, Type};
use kedge_machineconfig::{Config, Inputs, Patch, merge_like_talosctl, render_overriding};
use kedge_model::{Minor, Role};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Judge, MINORS, NEWEST, assert_none};
use crate::interop::machineconfig::differential::file;
use crate::interop::machineconfig::patch_maker::{PatchMaker, is_lacking};
use crate::support::configs::{inputs, parsed};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Shape {
    form: String,
    name: String,
    inner: Option<Box<Shape>>,
    #[serde(default)]
    fields: Vec<GoField>,
    #[serde(default)]
    words: Vec<String>,
    control_plane_only: bool,
}

#[derive(Deserialize)]
struct GoField {
    name: String,
    shape: Shape,
    always: bool,
    replace: bool,
}

struct Comparison {
    talos: u64,
    found: BTreeSet<String>,
}

impl Comparison {
    fn note(&mut self, place: &str, what: String) {
        self.found
            .insert(format!("1.{} {place}: {what}", self.talos));
    }

    fn record(&mut self, ours: &Record, theirs: &Shape) {
        let dialect = Dialect::of(Minor::v1(self.talos));
        let is_header = |name: &str| ours.is_kind && ["apiVersion", "kind"].contains(&name);
        let their_fields = Vec::from_iter(theirs.fields.iter().filter(|it| !is_header(&it.name)));
        let our_fields = ours.fields(dialect);
        let our_fields = Vec::from_iter(our_fields.filter(|it| !is_lacking(it.name, self.talos)));
        let our_names = Vec::from_iter(our_fields.iter().map(|field| field.name));
        let their_names = Vec::from_iter(their_fields.iter().map(|field| field.name.as_str()));
        if our_names != their_names {
            return self.note(ours.name, format!("{our_names:?}, Talos {their_names:?}"));
        }
        for (our, their) in our_fields.into_iter().zip(their_fields) {
            self.field(&format!("{}.{}", ours.name, our.name), our, their);
        }
    }

    fn field(&mut self, place: &str, ours: &Field, theirs: &GoField) {
        // Such a type has its own rules for writing and merging, which the random patches try.
        let mut shape = &theirs.shape;
        while let Some(inner) = &shape.inner {
            shape = inner;
        }
        let has_own_merge = shape.form == "custom" || !ours.keys.is_empty();
        if ours.always != theirs.always {
            self.note(place, format!("`always` is {} in Talos", theirs.always));
        }
        if self.talos >= 12 && ours.replace != theirs.replace && (theirs.replace || !has_own_merge)
        {
            self.note(place, format!("`replace` is {} in Talos", theirs.replace));
        }
        self.shape(place, &ours.of, &theirs.shape);
    }

    fn shape(&mut self, place: &str, ours: &Type, theirs: &Shape) {
        let is_equal = match (ours, theirs.form.as_str()) {
            (Type::Optional(inner), "ptr")
            | (Type::List(inner), "slice")
            | (Type::Map(inner), "map") => {
                return self.shape(place, inner, theirs.inner.as_ref().unwrap());
            }
            // It tells empty from absent, as a pointer would.
            (Type::Optional(inner), "slice") if theirs.name == "network.SearchDomainList" => {
                return self.shape(place, inner, theirs);
            }
            (Type::Record(name), "struct") => return self.record(schema::record(name), theirs),
            // An item of a list or a map is never absent.
            (Type::Record(_), "ptr") => {
                return self.shape(place, ours, theirs.inner.as_ref().unwrap());
            }
            (Type::Choice(_, words), "custom") => {
                // No document may name the file system `swap`, which 1.13 misspells.
                let mut known = theirs.words.iter().filter(|word| !word.starts_with("swap"));
                !theirs.words.is_empty() && known.all(|word| words.contains(&word.as_str()))
            }
            (Type::Int(range), form) => {
                let is_signed = *range.start() < 0;
                let bits = range.end().count_ones();
                form == format!("uint{bits}")
                    || (is_signed && form.starts_with("int"))
                    || (bits == 64 && form == "uint")
            }
            (Type::Text, form) => form == "string" || form == "custom",
            (Type::Bool, form) => form == "bool",
            (Type::Formatted(_), form) => matches!(form, "custom" | "int64" | "uint32"),
            (Type::Object, "struct") => theirs.name.ends_with(".Unstructured"),
            (Type::Object | Type::Args, form) => matches!(form, "custom" | "map"),
            (Type::Record(_) | Type::List(_), form) => form == "custom",
            _ => false,
        };
        if !is_equal {
            let Shape { name, words, .. } = theirs;
            self.note(place, format!("{ours:?}, Talos {name} {words:?}"));
        }
    }
}

#[test]
#[ignore = "interop"]
fn the_tables_have_each_releases_kinds_and_fields() {
    let mut found = Vec::new();
    for talos in MINORS {
        let candidates = Vec::from_iter(schema::kinds().map(|kind| kind.name));
        let mut theirs: BTreeMap<String, Shape> =
            Judge::of(talos).ask("schema", json!(candidates)).unwrap();
        let mut comparison = Comparison {
            talos,
            found: BTreeSet::new(),
        };
        for kind in schema::kinds().filter(|kind| kind.since <= Minor::v1(talos)) {
            match theirs.remove(kind.name) {
                Some(shape) if shape.control_plane_only != kind.control_plane_only => {
                    comparison.note(kind.name, "`controlplane` differs".into());
                }
                Some(shape) => comparison.record(kind, &shape),
                None => comparison.note(kind.name, "only kedge has it".into()),
            }
        }
        for name in theirs.keys() {
            comparison.note(name, "only Talos has it".into());
        }
        found.extend(comparison.found);
    }
    assert_none(&found);
}

/// For each value down to `depth`, a document that sets nothing else.
fn single_settings(value: &Value, depth: usize) -> Vec<Value> {
    let mut settings = Vec::new();
    for (key, child) in value.as_object().into_iter().flatten() {
        settings.push(json!({key: child}));
        if depth > 1 {
            let inner = single_settings(child, depth - 1);
            settings.extend(inner.into_iter().map(|setting| json!({key: setting})));
        }
    }
    settings
}

#[test]
#[ignore = "interop"]
fn a_kind_conflicts_with_the_same_legacy_fields_as_in_talos() {
    let mut found = BTreeSet::new();
    let mut conflicts = 0;
    for talos in 12..=NEWEST {
        let mut judge = Judge::of(talos);
        let mut maker = PatchMaker::new(1, talos);
        let mut others = Vec::new();
        for kind in maker.kinds.clone().iter().filter(|it| *it != "v1alpha1") {
            let mut document = maker.document(kind, 0.0);
            if document.get("name").is_some() {
                document["name"] = json!(kind);
            }
            if kind == "ResolverConfig" && talos >= 14 {
                document["hostDNS"] = json!({"enabled": true});
            }
            others.push(document);
        }
        let others = file(&others);
        let mut samples = [(); 3].map(|()| maker.document("v1alpha1", 1.0));
        for sample in &mut samples {
            // Talos passes over any that is not an address.
            sample["machine"]["network"]["nameservers"] = json!(["192.0.2.1"]);
        }
        for setting in samples.iter().flat_map(|it| single_settings(it, 3)) {
            let mut legacy = json!({"version": "v1alpha1", "machine": {}, "cluster": {}});
            json_patch::merge(&mut legacy, &setting);
            // As a node would get it, without empty maps and lists.
            let tidy = [Patch::verbatim("", parsed("machine: {}")).unwrap()];
            let release = Some(Minor::v1(talos));
            let tidied = merge_like_talosctl("", vec![legacy.into()], &tidy, release);
            let config = yaml::to_text(&tidied.unwrap().0).to_string() + &others;
            let theirs: BTreeSet<String> = judge.ask("conflicts", json!(config)).unwrap();
            let base = Config::from_documents(parsed(&config));
            let inputs = Inputs {
                vip: None,
                ..inputs(talos, Role::ControlPlane)
            };
            let rendered =
                render_overriding(&inputs, &judge.bundle, Some(&base), &[], &BTreeMap::new());
            let problems = rendered.err().unwrap_or_default().0;
            let ours = problems.iter().filter_map(|problem| {
                let kind = problem.message.split_once("conflicts with the `")?.1;
                Some(kind.split_once('`')?.0.to_owned())
            });
            let ours = BTreeSet::from_iter(ours);
            conflicts += theirs.len();
            for kind in ours.symmetric_difference(&theirs) {
                let who = if ours.contains(kind) {
                    "kedge"
                } else {
                    "Talos"
                };
                let setting = setting.to_string();
                found.insert(format!("1.{talos} {kind}, only in {who}: {setting:.200}"));
            }
        }
    }
    assert_none(&Vec::from_iter(found));
    assert!(conflicts > 100, "only {conflicts} conflicts");
}
