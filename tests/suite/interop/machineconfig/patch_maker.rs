//! Makes patches at random, mostly well typed, from the fields that kedge's table lists for a Talos
//! release.
//!
//! It reads the table with its own few lines, and Talos judges what comes out, so a wrong entry
//! shows as well.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Map, Value, json};

/// What the table has for a whole minor, although the judges' patch releases lack it, and the first
/// minor whose judge has it.
const CAME_LATER: [(&str, u64); 4] = [
    ("strictCgroupClassOrdering", 13),
    ("external", 13),
    ("virtiofs", 13),
    ("btrfs", 14),
];

/// Whether a word of the table marks or names something that the judge of this minor lacks.
pub fn is_lacking(word: &str, talos: u64) -> bool {
    let minor = |flag| word.strip_prefix(flag)?.parse::<u64>().ok();
    minor("since=1.").is_some_and(|since| talos < since)
        || minor("until=1.").is_some_and(|until| talos > until)
        || CAME_LATER
            .iter()
            .any(|(name, since)| word == *name && talos < *since)
}

pub struct PatchMaker {
    random: Xoshiro256PlusPlus,
    /// Each kind's and type's fields, with their types.
    records: BTreeMap<String, Vec<(String, String)>>,
    choices: BTreeMap<String, Vec<String>>,
    has_argument_lists: bool,
    pub kinds: Vec<String>,
}

impl PatchMaker {
    pub fn new(seed: u64, talos: u64) -> Self {
        let random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut maker = Self {
            random,
            records: BTreeMap::new(),
            choices: BTreeMap::new(),
            has_argument_lists: talos >= 13,
            kinds: Vec::new(),
        };
        let files = fs::read_dir(
            Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/machineconfig/src/schema"),
        )
        .unwrap();
        for file in files
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.extension().is_some_and(|end| end == "txt"))
        {
            let mut record = String::new();
            for line in fs::read_to_string(file).unwrap().lines() {
                let is_absent = line.starts_with([' ', 'k'])
                    && line.split(' ').any(|word| is_lacking(word, talos));
                match (
                    line.starts_with(' '),
                    &line
                        .split_whitespace()
                        .map(str::to_owned)
                        .collect::<Vec<_>>()[..],
                ) {
                    (false, [word, name, words @ ..]) if word == "choice" => {
                        maker.choices.insert(
                            name.clone(),
                            words
                                .iter()
                                .filter(|word| *word != "-" && !is_lacking(word, talos))
                                .cloned()
                                .collect(),
                        );
                    }
                    (false, [word, name, ..]) if word != "#" => {
                        record = name.clone();
                        maker.records.insert(name.clone(), Vec::new());
                        maker
                            .kinds
                            .extend((word == "kind" && !is_absent).then(|| name.clone()));
                    }
                    (true, [name, of, ..]) if name != "!" && !is_absent => {
                        maker
                            .records
                            .get_mut(&record)
                            .unwrap()
                            .push((name.clone(), of.clone()));
                    }
                    _ => {}
                }
            }
        }
        maker.kinds.sort();
        maker
    }

    fn pick(&mut self, values: Value) -> Value {
        values
            .as_array()
            .unwrap()
            .choose(&mut self.random)
            .unwrap()
            .clone()
    }

    /// A document that sets about `density` of its fields. Few names and values, so that two of
    /// them overlap.
    pub fn document(&mut self, kind: &str, density: f64) -> Value {
        let mut document = self.value(kind, density);
        if !document.is_object() {
            return self.document(kind, density);
        }
        if kind == "v1alpha1" {
            document["machine"] = self.value("v1alpha1.MachineConfig", density);
        } else {
            (document["apiVersion"], document["kind"]) = (json!("v1alpha1"), json!(kind));
            if self.records[kind].iter().any(|(field, _)| field == "name") {
                document["name"] = json!("one");
            }
        }
        document
    }

    fn value(&mut self, of: &str, density: f64) -> Value {
        if let Some(inner) = of.strip_prefix('*') {
            return self.value(inner, density);
        }
        if let Some(inner) = of.strip_prefix("[]") {
            return (0..self.random.random_range(0..3))
                .map(|_| self.value(inner, density))
                .collect();
        }
        if of == "args" && self.has_argument_lists && self.random.random_bool(0.3) {
            return json!({"a": self.value("[]text", density)});
        }
        if let Some(inner) = of.strip_prefix("{}").or((of == "args").then_some("text")) {
            return ["a", "b/c"]
                .iter()
                .take(self.random.random_range(0..3))
                .map(|key| (*key, self.value(inner, density)))
                .collect();
        }
        if let Some(fields) = self.records.get(of).cloned() {
            let mut map = Map::new();
            for (name, of) in fields {
                // talosctl fails, by accident, to merge two conditions on a disk's size.
                if self.random.random_bool(density) && !(name == "size" && of == "*text") {
                    let is_null = self.random.random_bool(0.03);
                    map.insert(
                        name,
                        if is_null {
                            Value::Null
                        } else {
                            self.value(&of, density)
                        },
                    );
                }
            }
            return map.into();
        }
        let values = match of {
            "text" => json!(["a", "a", "b", "", 7, true, "no", "two\nlines\n", "0644"]),
            "bool" => json!([true, false, true, false, "yes", "off"]),
            "int" | "u8" | "u16" | "u32" | "u64" => json!([0, 1, 1, 200, 3.0]),
            "object" => {
                json!([{}, {"a": 1, "m": {"l": [1]}}, {"a": 0, "s": "", "m": {"l": ["x"], "f": false}}, {"s": "t", "n": null, "d": 2.0}])
            }
            "address" => json!(["192.0.2.1", "2001:DB8:0::1"]),
            "prefix" => json!(["192.0.2.1/24", "2001:db8:0:0::/64"]),
            "socket" => json!(["192.0.2.1:80", "[2001:db8::1]:80"]),
            "base64" => json!(["YQ==", "Yg==", ""]),
            "bytecount" => json!(["1GB", "1500 MB", "1 GiB", 123000, 0, "25GB"]),
            "duration" => json!(["90s", "1.5h", "0s", "250ms", "1500us", "2m0.5s"]),
            "expression" => json!(["system_disk", "true", ""]),
            "mac" => json!(["2E:3C:4D:5E:6F:70", "2e3c4d5e6f71"]),
            "manifest" => json!(["\n\nkind: A\n", "kind: B"]),
            "table" => json!([100, "main", "unspec"]),
            "mode" => json!([0, 420, 493]),
            "ports" => json!([80, "80-80", "2379-2380"]),
            "share" => json!(["10GiB", "50%", "1.5 TB", 4096, ""]),
            "size" => json!(["10GiB", "1g", 4096, ""]),
            "url" => json!([
                "https://a.example:6443/path?q=1",
                "tcp://b.example",
                "udp://192.0.2.1:514/"
            ]),
            choice => json!(self.choices[choice]),
        };
        self.pick(values)
    }

    /// The keys and list positions down to some value of a document, and that value.
    fn somewhere<'a>(&mut self, document: &'a Value) -> (Vec<Value>, &'a Value) {
        let (mut path, mut value) = (Vec::new(), document);
        loop {
            let children: Vec<_> = match value {
                Value::Object(map) => map.iter().map(|(key, child)| (json!(key), child)).collect(),
                Value::Array(items) => items
                    .iter()
                    .enumerate()
                    .map(|(index, child)| (json!(index), child))
                    .collect(),
                _ => Vec::new(),
            };
            let is_header = |step: &Value| {
                path.is_empty() && ["apiVersion", "kind", "name"].iter().any(|key| step == key)
            };
            let children: Vec<_> = children
                .into_iter()
                .filter(|(step, _)| !is_header(step))
                .collect();
            match children.choose(&mut self.random) {
                Some((step, child)) if path.len() < 2 || self.random.random_bool(0.8) => {
                    path.push(step.clone());
                    value = child;
                }
                _ => return (path, value),
            }
        }
    }

    /// Deletes something that `document` has, or now and then something that it lacks.
    pub fn deletion(&mut self, document: &Value) -> Value {
        let (mut path, value) = self.somewhere(document);
        let mut patch = json!({"$patch": "delete"});
        if let (Some(Value::Number(_)), Some(item)) = (path.last(), value.as_object()) {
            patch
                .as_object_mut()
                .unwrap()
                .extend(item.clone().into_iter().take(1));
        } else if self.random.random_bool(0.1) {
            path.push(json!("a"));
        }
        let mut patch = path.iter().rev().fold(patch, |inner, step| {
            step.as_str()
                .map_or(json!([inner]), |key| json!({key: inner}))
        });
        for key in ["apiVersion", "kind", "name"]
            .into_iter()
            .filter(|key| document.get(key).is_some())
        {
            patch[key] = document[key].clone();
        }
        patch
    }

    pub fn operation(&mut self, document: &Value) -> Value {
        let pointer = |path: &[Value]| -> String {
            path.iter()
                .map(|step| {
                    format!(
                        "/{}",
                        step.as_str()
                            .map_or(step.to_string(), |key| key.replace('/', "~1"))
                    )
                })
                .collect()
        };
        let ((path, value), (from, _)) = (self.somewhere(document), self.somewhere(document));
        let end = self.pick(json!(["", "", "", "", "/-", "/0", "/-1", "/new"]));
        let op = self.pick(json!([
            "add", "add", "remove", "replace", "replace", "move", "copy", "test"
        ]));
        let value = self.pick(json!([value, value, "new", {"a": [1]}, null]));
        json!({"op": op, "path": pointer(&path) + end.as_str().unwrap(), "from": pointer(&from), "value": value})
    }

    /// Puts a value of some other type, or an unknown key, somewhere in a document.
    pub fn spoil(&mut self, document: &mut Value) {
        let (path, _) = self.somewhere(document);
        let place = path
            .iter()
            .fold(document, |value, step| match step.as_str() {
                Some(key) => &mut value[key],
                None => &mut value[step.as_u64().unwrap() as usize],
            });
        *place = self.pick(json!([{"unknown": 1}, ["a"], "a", -1, 70000, 1.5, true, "5"]));
    }
}
