//! Making the secret patches of a live config readable. Plans hide all of a file, a manifest or an
//! environment, since it may hold a secret. Here each secret in one becomes a variable.

use std::collections::BTreeMap;

use super::edit::{Patches, Path, put};
use super::{Scope, secret_text};
use crate::document::{self, LEGACY};
use crate::redact::Redactor;
use kedge_base::yaml::{Kind, Map, Node, Value};

/// Talos's fields that hold what people wrote.
const FREE_TEXT: [&str; 8] = [
    "content",
    "contents",
    "manifest",
    "env",
    "environment",
    "variables",
    "pod",
    "pods",
];
/// A shorter secret would be found in ordinary words.
const SHORTEST_KNOWN: usize = 6;

/// Stores a secret that stood under a key, and gives its name.
pub type Store<'a> = &'a mut dyn FnMut(&str, &str) -> String;

/// Only for patches that come from live configs, where nothing is secret because of its source.
pub fn make_readable(patches: &mut BTreeMap<Scope, Patches>, store: Store) {
    let mut known = Vec::new();
    for document in patches.values().flat_map(|patches| &patches.secret) {
        let shown = Redactor(&[]).document(document);
        note_secret_fields(document, &shown, &mut known);
    }
    for patches in patches.values_mut() {
        for document in std::mem::take(&mut patches.secret) {
            let shown = Redactor(&[]).document(&document);
            let is_legacy = document::kind_of(&document) == LEGACY;
            let (header, parts) = if is_legacy {
                (Value::Map(Map::new()).into(), patches.secret_parts.clone())
            } else {
                (document.clone(), vec![Path::new()])
            };
            let mut sorter = Sorter {
                patches,
                known: &known,
                store,
            };
            for path in &parts {
                let keys = Vec::from_iter(path.iter().map(String::as_str));
                let part = document.at(&keys).zip(shown.at(&keys));
                let (node, shown) = part.expect("with no secret noted, redacting renames no key");
                sorter.sort(&header, path, node, shown);
            }
        }
    }
}

/// The values of the fields in which Talos keeps secrets. People use them again in their files.
fn note_secret_fields(node: &Node, shown: &Node, known: &mut Vec<String>) {
    match (&node.value, &shown.value) {
        (Value::Map(map), Value::Map(shown)) => {
            for ((key, node), shown) in map.iter().zip(shown.values()) {
                if !FREE_TEXT.contains(&key.as_str()) {
                    note_secret_fields(node, shown, known);
                }
            }
        }
        (Value::List(items), Value::List(shown)) => {
            for (item, shown) in items.iter().zip(shown) {
                note_secret_fields(item, shown, known);
            }
        }
        (Value::Scalar(scalar), _) if node != shown && scalar.text().len() >= SHORTEST_KNOWN => {
            known.push(scalar.text().to_owned());
        }
        _ => {}
    }
}

/// Puts each part of a secret document into the patch that suits it.
struct Sorter<'a> {
    patches: &'a mut Patches,
    known: &'a [String],
    store: Store<'a>,
}

impl Sorter<'_> {
    fn sort(&mut self, header: &Node, path: &Path, node: &Node, shown: &Node) {
        let key = path.last().map_or("", String::as_str);
        let is_free_text = path.iter().any(|key| FREE_TEXT.contains(&key.as_str()));
        let at = Place {
            key,
            is_free_text,
            is_secret: is_free_text && secret_text::is_secret_key(key),
        };
        let mut trial = Masker::new(self.known, None);
        trial.mask(node, shown, at);
        let (documents, node) = if trial.secrets == 0 {
            (&mut self.patches.plain, node.clone())
        } else if trial.has_failed || !trial.shows_anything {
            (&mut self.patches.secret, node.clone())
        } else {
            let masked = Masker::new(self.known, Some(self.store)).mask(node, shown, at);
            (&mut self.patches.with_variables, masked)
        };
        put(documents, header, path, node);
    }
}

#[derive(Clone, Copy)]
struct Place<'a> {
    key: &'a str,
    is_free_text: bool,
    /// Something beside it says that all of it is secret.
    is_secret: bool,
}

struct Masker<'a, 's> {
    known: &'a [String],
    /// None to only count.
    store: Option<Store<'s>>,
    secrets: usize,
    shows_anything: bool,
    /// A secret is of a sort that no variable can stand for.
    has_failed: bool,
}

impl<'a, 's> Masker<'a, 's> {
    fn new(known: &'a [String], store: Option<Store<'s>>) -> Self {
        Self {
            known,
            store,
            secrets: 0,
            shows_anything: false,
            has_failed: false,
        }
    }

    fn mask(&mut self, node: &Node, shown: &Node, at: Place) -> Node {
        match &node.value {
            Value::Map(map) => {
                let mut masked = Map::new();
                for (index, (key, value)) in map.iter().enumerate() {
                    let shown = shown.as_map().and_then(|shown| shown.get_index(index));
                    let below = Place {
                        key,
                        is_free_text: at.is_free_text || FREE_TEXT.contains(&key.as_str()),
                        is_secret: (at.is_free_text && secret_text::is_secret_key(key))
                            || is_secret_beside(node, key),
                    };
                    let shown = shown.map_or(value, |(_, shown)| shown);
                    masked.insert(key.clone(), self.mask(value, shown, below));
                }
                Value::Map(masked).into()
            }
            Value::List(items) => {
                let mut masked = Vec::new();
                let mut is_argument = false;
                for (item, shown) in items.iter().zip(shown.as_list().unwrap_or(items)) {
                    let is_secret = at.is_secret || is_argument;
                    masked.push(self.mask(item, shown, Place { is_secret, ..at }));
                    is_argument = item.as_text().is_some_and(secret_text::is_secret_option);
                }
                Value::List(masked.into()).into()
            }
            Value::Scalar(scalar) if matches!(scalar.kind(), Kind::Bool | Kind::Null) => {
                node.clone()
            }
            Value::Scalar(scalar) => {
                let text = scalar.text();
                let spans = if at.is_secret || (!at.is_free_text && node != shown) {
                    Vec::from_iter(Some(0..text.len()).filter(|_| !text.is_empty()))
                } else if at.is_free_text {
                    secret_text::spans(text, self.known)
                } else {
                    Vec::new()
                };
                self.shows_anything |= spans.first().is_none_or(|it| it.len() < text.len());
                if spans.is_empty() {
                    return node.clone();
                }
                self.has_failed |= scalar.kind() != Kind::Str;
                Node::string(self.with_variables(text, &spans, at.key))
            }
        }
    }

    fn with_variables(
        &mut self,
        text: &str,
        spans: &[std::ops::Range<usize>],
        key: &str,
    ) -> String {
        let mut masked = String::new();
        let mut end = 0;
        for span in spans {
            let name = secret_text::key_before(text, span).unwrap_or(key);
            let span = within_quotes(text, span);
            let secret = &text[span.clone()];
            self.secrets += 1;
            self.has_failed |= secret.contains("${kedge:");
            masked += &text[end..span.start];
            if let Some(store) = &mut self.store {
                masked += &format!("${{kedge:secret:{}}}", store(name, secret));
            }
            end = span.end;
        }
        masked + &text[end..]
    }
}

/// The quotes around a value in a file are no part of it, and the secret may be used elsewhere too.
fn within_quotes(text: &str, span: &std::ops::Range<usize>) -> std::ops::Range<usize> {
    let is_quoted_by = |quote: char| {
        let inner = text[span.clone()].strip_prefix(quote);
        let inner = inner.and_then(|it| it.strip_suffix(quote));
        inner.is_some_and(|it| !it.is_empty() && !it.contains([quote, '\\', '\n']))
    };
    if span.len() < text.len() && (is_quoted_by('"') || is_quoted_by('\'')) {
        span.start + 1..span.end - 1
    } else {
        span.clone()
    }
}

/// Whether the other keys of a map say that this one's value is secret: it is that of a secret
/// variable, or a file that is named or protected like a secret, or is one bare word.
fn is_secret_beside(map: &Node, key: &str) -> bool {
    let text = |key| map.get(key).and_then(Node::as_text);
    if key == "value" {
        return text("name").is_some_and(secret_text::is_secret_key);
    }
    let Some(content) = text(key).filter(|_| ["content", "contents"].contains(&key)) else {
        return false;
    };
    if secret_text::is_a_manifest(content) {
        return false;
    }
    let path = text("path").or(text("mountPath")).or(text("name"));
    let mut words = path.unwrap_or_default().split(['/', '.', '-', '_']);
    let is_named_so = |word| {
        secret_text::is_secret_key(word) || ["netrc", "shadow", "keytab", "id"].contains(&word)
    };
    let mode = map.get("permissions").or(map.get("mode"));
    let mode = mode.and_then(|mode| mode.as_scalar()?.as_int());
    words.any(is_named_so)
        || mode.is_some_and(|mode| mode != 0 && mode & 0o004 == 0)
        || !content.trim().contains([' ', '\n', '=', ':'])
}
