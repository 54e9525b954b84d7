//! Keeps a component's secret values out of what is shown.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, LazyLock};

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use regex::{Captures, Regex};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use crate::model::REDACTED;

/// Anything shorter is in most texts.
const SHORTEST_SOUGHT: usize = 4;

static BASE64: LazyLock<Regex> = LazyLock::new(|| Regex::new("[A-Za-z0-9+/]{6,}").expect("a constant pattern"));

/// May hold secrets, so `Debug` shows none of it.
#[derive(Clone, PartialEq)]
pub struct Private<T>(Arc<T>);

impl<T> From<T> for Private<T> {
    fn from(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> fmt::Debug for Private<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(REDACTED)
    }
}

/// Helm and Kubernetes quote the values that they refuse. The longest is first, since it may hold another.
#[derive(Debug, Clone, Default)]
pub struct Secrets(Vec<SecretString>);

impl Secrets {
    pub fn note(&mut self, value: &Value) {
        match value {
            Value::Array(items) => items.iter().for_each(|item| self.note(item)),
            Value::Object(map) => map.values().for_each(|item| self.note(item)),
            Value::String(text) => self.note_text(text),
            Value::Number(number) => self.note_text(&number.to_string()),
            Value::Bool(_) | Value::Null => {}
        }
    }

    /// Line by line, because a template indents them; and as it looks once and twice in quotes.
    pub fn note_text(&mut self, text: &str) {
        let quoted = |text: &String| {
            let json = Value::from(&**text).to_string();
            Some(json[1..json.len() - 1].to_owned()).filter(|inner| inner != text)
        };
        for line in text.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_SOUGHT) {
            let go = line.replace('&', r"\u0026").replace('<', r"\u003c").replace('>', r"\u003e");
            let forms = std::iter::successors(Some(line.to_owned()), quoted).take(3);
            for form in forms.chain((go != line).then_some(go)) {
                let place = self.0.partition_point(|other| other.expose_secret().len() > form.len());
                self.0.insert(place, form.into());
            }
        }
    }

    pub fn scrub(&self, text: &str) -> String {
        let secrets = || self.0.iter().map(ExposeSecret::expose_secret);
        let decoded = BASE64.replace_all(text, |run: &Captures| {
            let plain = BASE64_STANDARD_NO_PAD.decode(&run[0]).unwrap_or_default();
            let plain = String::from_utf8_lossy(&plain);
            if secrets().any(|secret| plain.contains(secret)) { REDACTED.to_owned() } else { run[0].to_owned() }
        });
        secrets().fold(decoded.into_owned(), |text, secret| text.replace(secret, REDACTED))
    }
}
