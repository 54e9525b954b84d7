//! `${kedge:NAME}` in a patch's keys and values. Any other `${…}` is the user's own text.

use std::collections::{BTreeMap, BTreeSet};

use secrecy::{ExposeSecret, SecretString};
use zeroize::Zeroizing;

use crate::Inputs;
use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Flavor, Map, Node, Value};

const OPENING: &str = "${kedge:";
pub const SECRET: &str = "secret:";
const NAMES: [&str; 6] = [
    "node.name",
    "node.address",
    "node.role",
    "cluster.name",
    "cluster.vip",
    "kubernetes.version",
];

pub struct Variables<'a> {
    pub inputs: &'a Inputs,
    pub secrets: &'a BTreeMap<String, SecretString>,
}

/// The name of each variable in a text, or `None` for one that is never closed.
fn names(text: &str) -> impl Iterator<Item = Option<&str>> {
    text.split(OPENING)
        .skip(1)
        .map(|rest| rest.split_once('}').map(|(name, _)| name))
}

fn secrets_in(text: &str) -> impl Iterator<Item = &str> {
    names(text).filter_map(|name| name?.strip_prefix(SECRET))
}

/// Calls `visit` with every text, whether it is a key, and its line.
fn each_text(node: &Node, visit: &mut impl FnMut(&str, bool, u32)) {
    match &node.value {
        Value::Scalar(scalar) => visit(scalar.text(), false, node.line),
        Value::List(items) => {
            for item in items {
                each_text(item, visit);
            }
        }
        Value::Map(map) => {
            for (key, node) in map {
                visit(key, true, node.line);
                each_text(node, visit);
            }
        }
    }
}

pub fn check(document: &Node, problems: &mut Vec<Problem>) {
    // Messages show keys, kinds and the paths of operations, so none of them may hold a secret.
    let misplaced = |line| Problem::new("a secret can only be used in a value").at_line(line);
    let operations = document.as_list().unwrap_or_default().iter();
    let shown = operations
        .flat_map(|item| [item.get("path"), item.get("from")])
        .chain([document.get("kind")]);
    problems.extend(
        shown
            .flatten()
            .filter(|node| uses_secret(node))
            .map(|node| misplaced(node.line)),
    );
    each_text(document, &mut |text, is_key, line| {
        if names_an_object_by_a_secret(text) {
            let problem =
                Problem::new("a secret cannot be in the name or namespace of a manifest's object");
            problems.push(
                problem
                    .at_line(line)
                    .hint("plans show those; keep the secret in the object's data"),
            );
        }
        for name in names(text) {
            match name {
                Some(name) if NAMES.contains(&name) => {}
                Some(name)
                    if name
                        .strip_prefix(SECRET)
                        .is_some_and(|path| !path.is_empty()) =>
                {
                    if is_key {
                        problems.push(misplaced(line));
                    }
                }
                // The name is not quoted: the patch may come from an encrypted file.
                Some(name) => problems.push(
                    Problem::new("unknown `${kedge:…}` variable")
                        .at_line(line)
                        .hint(format!("use one of: {}, secret:PATH", NAMES.join(", ")))
                        .suggest(name, NAMES),
                ),
                None => {
                    problems.push(Problem::new("a `${kedge:` has no closing `}`").at_line(line))
                }
            }
        }
    });
}

/// For the text of an inline manifest.
fn names_an_object_by_a_secret(text: &str) -> bool {
    const STAND_IN: &str = "kedge-secret-stand-in";
    if secrets_in(text).next().is_none() {
        return false;
    }
    // A variable's braces would end a YAML flow mapping.
    let mut plain = text.to_owned();
    for name in names(text).flatten() {
        let word = if name.starts_with(SECRET) {
            STAND_IN
        } else {
            "variable"
        };
        plain = plain.replace(&format!("{OPENING}{name}}}"), word);
    }
    let objects = yaml::documents_with(&plain, Flavor::Rendered).unwrap_or_default();
    let metadata = objects.iter().filter_map(|object| object.get("metadata"));
    let mut shown = metadata
        .flat_map(|metadata| [metadata.get("name"), metadata.get("namespace")])
        .flatten();
    shown.any(|node| node.as_text().is_some_and(|text| text.contains(STAND_IN)))
}

pub fn uses_secret(node: &Node) -> bool {
    node.as_text()
        .is_some_and(|text| secrets_in(text).next().is_some())
}

pub fn used_in(documents: &[Node]) -> BTreeSet<String> {
    let mut used = BTreeSet::new();
    for document in documents {
        each_text(document, &mut |text, _, _| {
            used.extend(names(text).flatten().map(str::to_owned))
        });
    }
    used
}

impl Variables<'_> {
    /// Values are filled in after parsing and never looked at again, so one cannot add YAML or
    /// another variable.
    pub(super) fn substitute(&self, node: &mut Node, problems: &mut Vec<Problem>) {
        match &mut node.value {
            Value::Scalar(scalar) if scalar.text().contains(OPENING) => {
                match self.fill(scalar.text()) {
                    Ok(text) => node.value = Node::string(text.as_str()).value,
                    Err(problem) => problems.push(problem.at_line(node.line)),
                }
            }
            Value::Scalar(_) => {}
            Value::List(items) => {
                for item in items.iter_mut() {
                    self.substitute(item, problems);
                }
            }
            Value::Map(map) => {
                for node in map.values_mut() {
                    self.substitute(node, problems);
                }
                if map.keys().any(|key| key.contains(OPENING)) {
                    self.substitute_keys(map, problems);
                }
            }
        }
    }

    fn substitute_keys(&self, map: &mut Map, problems: &mut Vec<Problem>) {
        for (key, node) in std::mem::take(map) {
            let line = node.line;
            match self
                .fill(&key)
                .map(|filled| map.insert(filled.to_string(), node))
            {
                Ok(None) => {}
                Ok(Some(_)) => problems
                    .push(Problem::new("two keys are the same once filled in").at_line(line)),
                Err(problem) => problems.push(problem.at_line(line)),
            }
        }
    }

    fn fill(&self, text: &str) -> Result<Zeroizing<String>, Problem> {
        let mut pieces = text.split(OPENING);
        let mut filled = Zeroizing::new(pieces.next().unwrap_or_default().to_owned());
        for piece in pieces {
            let (name, rest) = piece.split_once('}').unwrap_or((piece, ""));
            filled.push_str(&self.value(name)?);
            filled.push_str(rest);
        }
        Ok(filled)
    }

    fn value(&self, name: &str) -> Result<Zeroizing<String>, Problem> {
        let Inputs {
            node_name,
            node_address,
            role,
            cluster_name,
            vip,
            ..
        } = self.inputs;
        Ok(Zeroizing::new(match name {
            "node.name" => node_name.clone(),
            "node.address" => {
                let missing = || {
                    Problem::new("a DHCP node has no `${kedge:node.address}`")
                        .hint("give it an `ip`")
                };
                node_address.ok_or_else(missing)?.to_string()
            }
            "node.role" => role.to_string(),
            "cluster.name" => cluster_name.clone(),
            "kubernetes.version" => self.inputs.kubernetes.to_string(),
            "cluster.vip" => {
                let missing = || {
                    Problem::new("the cluster has no VIP for `${kedge:cluster.vip}`")
                        .hint("set `network.vip`")
                };
                vip.ok_or_else(missing)?.to_string()
            }
            _ => {
                let path = name.strip_prefix(SECRET).unwrap_or(name);
                let missing = || {
                    Problem::new(format!("there is no secret `{path}`"))
                        .hint("add it with `kedge secret set`")
                };
                self.secrets
                    .get(path)
                    .ok_or_else(missing)?
                    .expose_secret()
                    .to_owned()
            }
        }))
    }
}
