//! Telling the documents of a config apart, and reaching into them.

use super::schema::{self, Dialect, Type};
use kedge_base::problem::Problem;
use kedge_base::yaml::{Map, Node, Value};

/// The kind that Talos gives the document with `machine` and `cluster`, which names none itself.
pub const LEGACY: &str = "v1alpha1";
pub const HEADER: [&str; 2] = ["apiVersion", "kind"];

/// What a patch's document is matched on. The v1alpha1 document sorts first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    kind: Option<String>,
    pub name: String,
}

impl Id {
    pub fn of(document: &Node) -> Self {
        let text = |key| text_at(document, &[key]).map(str::to_owned);
        Self {
            kind: text("kind"),
            name: text("name").unwrap_or_default(),
        }
    }

    pub fn kind(&self) -> &str {
        self.kind.as_deref().unwrap_or(LEGACY)
    }
}

pub fn kind_of(document: &Node) -> &str {
    text_at(document, &["kind"]).unwrap_or(LEGACY)
}

/// A kind that the release does not have is free-form.
pub fn type_of(document: &Node, dialect: Dialect) -> Type {
    let kind = schema::kind(kind_of(document)).filter(|kind| kind.since <= dialect.talos);
    kind.map_or(Type::Object, |kind| Type::Record(kind.name))
}

pub fn encode_all(documents: &[Node], dialect: Dialect) -> Vec<Node> {
    documents
        .iter()
        .map(|document| schema::encode(&type_of(document, dialect), document, dialect))
        .collect()
}

pub fn check_header(document: &Node) -> Result<(), Problem> {
    let has = |key| document.get(key).is_some();
    let names = |key| text_at(document, &[key]).is_some();
    let problem = if document.as_map().is_none() {
        Problem::new(format!(
            "a Talos document must be a map, not {}",
            document.describe()
        ))
    } else if names("kind") {
        if names("apiVersion") {
            return Ok(());
        }
        Problem::new("the document has no `apiVersion`").hint("add `apiVersion: v1alpha1`")
    } else if ["machine", "cluster", "debug", "persist"]
        .into_iter()
        .any(has)
    {
        return Ok(());
    } else if has("customization") || has("overlay") {
        Problem::new("this is an Image Factory schematic, not a machine config")
            .hint("name it under `schematic`")
    } else {
        Problem::new("the document has no `kind`, `machine` or `cluster`")
            .hint("start it with `machine:` or `cluster:`, or with `apiVersion:` and `kind:`")
    };
    Err(problem.at_line(document.line))
}

/// Whether a key of a JSON6902 path can be a position in a list.
pub fn is_index(key: &str) -> bool {
    key == "-" || key.parse::<isize>().is_ok()
}

pub fn find<'a>(documents: &'a [Node], kind: &str) -> Option<&'a Node> {
    documents.iter().find(|document| kind_of(document) == kind)
}

pub fn find_mut<'a>(documents: &'a mut [Node], kind: &str) -> Option<&'a mut Node> {
    documents
        .iter_mut()
        .find(|document| kind_of(document) == kind)
}

/// Text that is there and not empty.
pub fn text_at<'a>(node: &'a Node, path: &[&str]) -> Option<&'a str> {
    node.at(path)?.as_text().filter(|text| !text.is_empty())
}

pub fn items_at<'a>(node: &'a Node, path: &[&str]) -> &'a [Node] {
    node.at(path).and_then(Node::as_list).unwrap_or_default()
}

/// The first value at a path on which a list stands for any of its items.
pub fn reach<'a>(node: &'a Node, path: &[&str]) -> Option<&'a Node> {
    match (path.split_first(), node.as_list()) {
        (None, _) => Some(node),
        (Some(_), Some(items)) => items.iter().find_map(|item| reach(item, path)),
        (Some((key, rest)), None) => reach(node.get(key)?, rest),
    }
}

/// The value at a place such as `machine.install.image` or `KubeletConfig.image`.
pub fn lookup<'a>(documents: &'a [Node], place: &str) -> Option<&'a Node> {
    let (kind, path) = split(place);
    find(documents, kind)?
        .at(&path)
        .filter(|node| !node.is_null())
}

/// A place's kind and its path in that document.
pub fn split(place: &str) -> (&str, Vec<&str>) {
    let mut path: Vec<_> = place.split('.').collect();
    let kind = if place.starts_with(char::is_uppercase) {
        path.remove(0)
    } else {
        LEGACY
    };
    (kind, path)
}

/// Sets a value, making maps of whatever is on the way to it.
pub fn set(node: &mut Node, path: &[&str], value: Node) {
    let Some((key, rest)) = path.split_first() else {
        *node = value;
        return;
    };
    if node.as_map().is_none() {
        node.value = Value::Map(Map::new());
    }
    if let Some(map) = node.as_map_mut() {
        set(
            map.entry((*key).to_owned()).or_insert_with(Node::null),
            rest,
            value,
        );
    }
}
