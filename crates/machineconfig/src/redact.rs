//! Makes the copy of a document that may be shown.

use std::sync::LazyLock;

use regex::Regex;

use super::document;
use super::generate;
use super::provenance::{Place, Redactions};
use super::schema::{self, Dialect, Type};
use kedge_base::yaml::{Kind, Map, Node, Scalar, Value};
use kedge_base::{REDACTED, Version};

static SENSITIVE_KEY: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i-u)(token|secret|password|passwd|passphrase|credentials?|authorization|(^|api|private|access|auth|[-_.])key)$")
        .expect("a constant pattern")
});
static SENSITIVE_TEXT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i-u)(token|secret|password|passwd|key|sig|signature)=|://[!-.0-~]*@|PRIVATE KEY|bearer ")
        .expect("a constant pattern")
});

/// Hides what any of some configs holds secret: a place that is secret in Git is so in the live
/// config too.
pub struct Redactor<'a>(pub &'a [&'a Redactions]);

/// How far down a document the redaction has come.
struct Position<'a> {
    place: Place,
    /// What is at this place in documents that may be shown.
    public: Vec<&'a Node>,
    /// Nothing tells where the document's values came from.
    is_live: bool,
    /// The field is secret in every config.
    hides_values: bool,
    /// What is here came from a secret, keys and all.
    is_secret: bool,
}

impl Redactor<'_> {
    /// For a document whose secrets are all noted. The copy has the same shape and order, but
    /// perhaps other keys.
    pub fn document(&self, document: &Node) -> Node {
        self.start(document, false, None)
    }

    /// For a document read from a node, where any value or free-form key may be from a secret that
    /// Git has since dropped. Only what is public anyway is shown: Talos's own words and defaults,
    /// and what `counterpart` has at that place.
    pub fn live_document(&self, document: &Node, counterpart: Option<&Node>) -> Node {
        self.start(document, true, counterpart)
    }

    fn start(&self, document: &Node, is_live: bool, counterpart: Option<&Node>) -> Node {
        let kind = document::kind_of(document);
        let of = document::type_of(document, Dialect::NEWEST);
        let place = Place::of_kind(kind);
        let mut public: Vec<&Node> = generate::defaults(kind).collect();
        public.extend(counterpart);
        // Nothing says which parts of an unknown kind are harmless.
        let hides_values = matches!(of, Type::Object);
        let at = Position {
            is_secret: self.covers(&place),
            place,
            public,
            is_live,
            hides_values,
        };
        match document.as_map() {
            Some(map) => self.map(&of, map, &at, true),
            None => self.node(&of, document, &at),
        }
    }

    fn covers(&self, place: &Place) -> bool {
        self.0.iter().any(|redactions| redactions.covers(place))
    }

    fn node(&self, of: &Type, node: &Node, at: &Position) -> Node {
        match &node.value {
            Value::List(items) => {
                let inner = if let Type::List(inner) = of {
                    inner
                } else {
                    &Type::Object
                };
                Value::List(
                    items
                        .iter()
                        .map(|item| self.node(inner, item, at))
                        .collect(),
                )
                .into()
            }
            Value::Map(map) => self.map(of, map, at, matches!(of.pointee(), Type::Record(_))),
            Value::Scalar(scalar) if self.shows_value(of, scalar, at) => node.clone(),
            Value::Scalar(_) => Node::string(REDACTED),
        }
    }

    /// `has_fields`: Talos names the keys here, and a node refuses any other.
    fn map(&self, of: &Type, map: &Map, at: &Position, has_fields: bool) -> Node {
        let mut shown = Map::with_capacity(map.len());
        for (key, node) in map {
            let (inner, is_secret_field) = child(of, key);
            let place = at.place.below(key);
            let public = at
                .public
                .iter()
                .filter_map(|node| node.get(key))
                .flat_map(items)
                .collect();
            let below = Position {
                is_secret: at.is_secret || self.covers(&place),
                hides_values: at.hides_values || is_secret_field,
                is_live: at.is_live,
                place,
                public,
            };
            let value = if below.place.is_header() {
                node.clone()
            } else {
                self.node(inner, node, &below)
            };
            let may_be_secret = at.is_live
                || at.is_secret
                || self
                    .0
                    .iter()
                    .any(|redactions| redactions.covers_key(&below.place));
            let mut label = key.clone();
            if may_be_secret && !has_fields && below.public.is_empty() {
                label = REDACTED.to_owned();
            }
            while shown.contains_key(&label) {
                label = format!("{label} {}", shown.len() + 1);
            }
            shown.insert(label, value);
        }
        Value::Map(shown).into()
    }

    fn shows_value(&self, of: &Type, scalar: &Scalar, at: &Position) -> bool {
        let text = scalar.text();
        if text.is_empty() {
            return true;
        }
        let is_revealing = || {
            SENSITIVE_TEXT.is_match(text)
                || self
                    .0
                    .iter()
                    .any(|redactions| redactions.is_revealed_by(text))
        };
        if at.is_secret || at.hides_values || is_revealing() {
            return false;
        }
        if !at.is_live || scalar.kind() == Kind::Bool {
            return true;
        }
        let is_choice = matches!(of.pointee(), Type::Choice(_, words) if words.contains(&text));
        let mut public = at.public.iter().filter_map(|node| node.as_text());
        is_choice || public.any(|public| public == text || is_other_release(text, public))
    }
}

/// The items of a list, or else the node itself.
fn items(node: &Node) -> &[Node] {
    node.as_list()
        .filter(|items| !items.is_empty())
        .unwrap_or(std::slice::from_ref(node))
}

/// The same image, with a plain version as its tag.
fn is_other_release(image: &str, public: &str) -> bool {
    let Some((repository, tag)) = image.rsplit_once(':') else {
        return false;
    };
    let is_version = |tag: &str| !tag.contains(['-', '+']) && tag.parse::<Version>().is_ok();
    is_version(tag)
        && public
            .rsplit_once(':')
            .is_some_and(|(own, tag)| own == repository && is_version(tag))
}

/// The type under a key, and whether all of it is secret.
fn child<'a>(of: &'a Type, key: &str) -> (&'a Type, bool) {
    match of.pointee() {
        Type::Record(name) => match schema::record(name).field(key, Dialect::NEWEST) {
            Some(field) => (&field.of, field.secret),
            None => (&Type::Object, true),
        },
        Type::Map(inner) => (inner, SENSITIVE_KEY.is_match(key)),
        _ => (&Type::Object, SENSITIVE_KEY.is_match(key)),
    }
}
