//! Reads YAML into Talos's types: `5` in a text field becomes `"5"`, and `90s` becomes `1m30s`.

use super::{Dialect, Record, Type, kind, kinds, record};
use crate::document::{self, HEADER, LEGACY};
use crate::{Feature, Origin};
use kedge_base::problem::Problem;
use kedge_base::yaml::{Kind, Map, Node, Scalar, Value, yaml11_boolean};

/// Keeps whatever it cannot read and lists it, so that each caller decides how strict to be. Nulls
/// are dropped.
pub struct Decoder {
    dialect: Dialect,
    origin: Origin,
    path: Vec<String>,
    /// Kinds and keys that this Talos release does not have.
    pub unknown: Vec<Problem>,
    pub invalid: Vec<Problem>,
}

impl Decoder {
    pub fn new(dialect: Dialect) -> Self {
        Self::for_origin(dialect, Origin::Plain)
    }

    pub fn for_origin(dialect: Dialect, origin: Origin) -> Self {
        Self {
            dialect,
            origin,
            path: Vec::new(),
            unknown: Vec::new(),
            invalid: Vec::new(),
        }
    }

    pub fn problems(self) -> Vec<Problem> {
        [self.invalid, self.unknown].concat()
    }

    pub fn document(&mut self, node: &Node) -> Node {
        let (Some(record), Some(map)) = (self.kind_of(node), node.as_map()) else {
            return node.clone();
        };
        let is_legacy = record.name == LEGACY;
        self.path = if is_legacy {
            Vec::new()
        } else {
            vec![record.name.to_owned()]
        };
        let header: &[&str] = if is_legacy { &[] } else { &HEADER };
        Node {
            value: Value::Map(self.fields(record, map, header)),
            line: node.line,
        }
    }

    fn kind_of(&mut self, node: &Node) -> Option<&'static Record> {
        if let Err(problem) = document::check_header(node) {
            self.invalid.push(problem);
            return None;
        }
        let name = document::kind_of(node);
        let talos = self.dialect.talos;
        let problem = match kind(name) {
            None => Problem::new(format!("unknown kind `{}`", self.origin.word(name)))
                .suggest(name, kinds().map(|kind| kind.name)),
            Some(kind) if kind.since > talos => {
                Problem::new(format!("Talos {talos} has no kind `{name}`"))
                    .hint(format!("it needs Talos {} or newer", kind.since))
            }
            Some(_)
                if name != LEGACY
                    && document::text_at(node, &["apiVersion"]) != Some("v1alpha1") =>
            {
                Problem::new(format!("`{name}` has no such apiVersion"))
                    .hint("use `apiVersion: v1alpha1`")
            }
            known => return known,
        };
        self.unknown.push(problem.at_line(node.line_of(&["kind"])));
        None
    }

    pub fn value(&mut self, of: &Type, node: &Node) -> Node {
        let value = match (of, &node.value) {
            (Type::Optional(inner), _) => return self.value(inner, node),
            (Type::Object, Value::Map(_)) => return node.clone(),
            (Type::Record(name), Value::Map(map)) => {
                Some(Value::Map(self.fields(record(name), map, &[])))
            }
            (Type::Map(_) | Type::Args, Value::Map(map)) => Some(Value::Map(self.entries(of, map))),
            (Type::List(inner), Value::List(items)) => Some(Value::List(
                items
                    .iter()
                    .filter(|item| !item.is_null())
                    .map(|item| self.value(inner, item))
                    .collect(),
            )),
            (Type::Formatted(format), Value::Scalar(scalar))
                if let Some(feature) = format.needs(scalar.text())
                    && !feature.is_in(self.dialect.talos) =>
            {
                let place = self.origin.path(&self.path, ".");
                let problem = Problem::new(format!("`{place}` must be a plain size such as 10GiB"));
                let hint = format!("this form needs Talos {} or newer", feature.since());
                self.invalid.push(problem.at_line(node.line).hint(hint));
                return node.clone();
            }
            (_, Value::Scalar(scalar)) => typed(of, scalar).map(|node| node.value),
            _ => None,
        };
        let value = value.unwrap_or_else(|| {
            let subject = if self.path.is_empty() {
                "the document".to_owned()
            } else {
                format!("`{}`", self.origin.path(&self.path, "."))
            };
            let mut problem = Problem::new(format!("{subject} must be {}", expected(of)));
            if node.as_text().is_some_and(|text| text.contains(":\u{a0}")) {
                problem = problem.hint("a colon here has a no-break space after it: type it again");
            }
            self.invalid.push(problem.at_line(node.line));
            node.value.clone()
        });
        Node {
            value,
            line: node.line,
        }
    }

    pub fn below(&mut self, key: &str, of: &Type, node: &Node) -> Node {
        self.path.push(key.to_owned());
        let node = self.value(of, node);
        self.path.pop();
        node
    }

    fn fields(&mut self, record: &Record, map: &Map, header: &[&str]) -> Map {
        let mut fields = Map::with_capacity(map.len());
        for (key, node) in map {
            let decoded = match record.field(key, self.dialect) {
                Some(_) if node.is_null() => continue,
                Some(field) => self.below(key, &field.of, node),
                None if header.contains(&key.as_str()) => node.clone(),
                None => {
                    self.unknown
                        .push(self.unknown_key(record, key).at_line(node.line));
                    node.clone()
                }
            };
            fields.insert(key.clone(), decoded);
        }
        fields
    }

    fn entries(&mut self, of: &Type, map: &Map) -> Map {
        let argument_list = Type::List(Box::new(Type::Text));
        let mut entries = Map::with_capacity(map.len());
        for (key, node) in map {
            let of = match of {
                Type::Map(inner) => inner,
                _ if node.as_list().is_some()
                    && Feature::ArgumentLists.is_in(self.dialect.talos) =>
                {
                    &argument_list
                }
                _ => &Type::Text,
            };
            let decoded = match of {
                Type::Text if node.is_null() => Node::string(""),
                Type::Bool if node.is_null() => Scalar::plain("false").into(),
                _ => self.below(key, of, node),
            };
            entries.insert(key.clone(), decoded);
        }
        entries
    }

    fn unknown_key(&self, record: &Record, key: &str) -> Problem {
        let path = self
            .origin
            .path(&[&self.path[..], &[key.to_owned()]].concat(), ".");
        let problem = Problem::new(format!("unknown key `{path}`"));
        match record
            .fields
            .iter()
            .find(|field| field.name == key)
            .map(|field| *field.releases.start())
        {
            Some(since) if since > self.dialect.talos => {
                problem.hint(format!("it needs Talos {since} or newer"))
            }
            Some(_) => problem.hint(format!("Talos {} no longer has it", self.dialect.talos)),
            None if key == "$patch" => {
                problem.hint("the only directive is `$patch: delete`, and only in a patch")
            }
            None => problem.suggest(key, record.fields(self.dialect).map(|field| field.name)),
        }
    }
}

fn typed(of: &Type, scalar: &Scalar) -> Option<Node> {
    let text = scalar.text();
    match of {
        Type::Text => Some(Node::string(text)),
        Type::Bool => {
            // A field that is known to be a boolean takes YAML 1.1's words too.
            let flag = scalar.as_bool().or(yaml11_boolean(text))?;
            Some(Scalar::new(flag.to_string(), Kind::Bool).into())
        }
        Type::Int(range) => {
            let whole = || {
                scalar
                    .as_float()
                    .filter(|float| float.fract() == 0.0)
                    .map(|float| float as i128)
            };
            let int = scalar
                .as_int()
                .or_else(whole)
                .filter(|int| range.contains(int))?;
            Some(Scalar::new(int.to_string(), Kind::Int).into())
        }
        Type::Formatted(format) => format.normalise(scalar),
        Type::Choice(_, words) => words
            .iter()
            .find(|word| **word != "-" && word.eq_ignore_ascii_case(text))
            .map(|word| Node::string(*word)),
        _ => None,
    }
}

fn expected(of: &Type) -> String {
    match of {
        Type::Text => "text".into(),
        Type::Bool => "true or false".into(),
        Type::Int(range) if *range.start() < 0 => "a whole number, without quotes".into(),
        Type::Int(range) => format!("a whole number from 0 to {}, without quotes", range.end()),
        Type::Formatted(format) => format.expected().into(),
        Type::Choice(_, words) => format!(
            "one of: {}",
            words.strip_prefix(&["-"]).unwrap_or(words).join(", ")
        ),
        Type::Optional(inner) => expected(inner),
        Type::List(_) => "a list".into(),
        Type::Object | Type::Args | Type::Map(_) | Type::Record(_) => "a map".into(),
    }
}
