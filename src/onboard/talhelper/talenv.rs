//! A talenv. It looks like YAML, but talhelper reads it as a dotenv file.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use kedge_base::problem::Problem;

fn pattern(expression: &str) -> Regex {
    Regex::new(expression).expect("a constant pattern")
}

static SKIPPED: LazyLock<Regex> = LazyLock::new(|| pattern(r"\A(?:\s+|#.*|---\n)*"));
/// A quote after a backslash does not end a value, whatever is before the backslash.
static ENTRY: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"\A(?:export +)?([\w.]+)[ \t]*[:=][ \t\u{a0}]*(?:"((?:\\"|[^"])*)"|'((?:\\'|[^'])*)'|([^\r\n]*))"#,
    )
});
static ESCAPE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\\([^$])"));
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| pattern(r"(\\)?\$\(?\{?([A-Z0-9_]+)?\}?"));

pub fn read(text: &str) -> Result<BTreeMap<String, String>, Problem> {
    let text = text.replace("\r\n", "\n");
    let mut values = BTreeMap::new();
    let mut at = 0;
    loop {
        at += SKIPPED.find(&text[at..]).map_or(0, |skipped| skipped.len());
        if at == text.len() {
            return Ok(values);
        }
        let entry = ENTRY.captures(&text[at..]).ok_or_else(|| {
            Problem::new("expected a name and its value, or talhelper skips the whole file")
                .at_line(text[..at].split('\n').count() as u32)
                .hint("write each as `NAME: value` on one line")
        })?;
        let value = match (entry.get(2), entry.get(3)) {
            (Some(double_quoted), _) => expanded(&unescaped(double_quoted.as_str()), &values),
            (_, Some(single_quoted)) => single_quoted.as_str().to_owned(),
            _ => expanded(without_comment(&entry[4]).trim(), &values),
        };
        values.insert(entry[1].to_owned(), value);
        at += entry[0].len();
    }
}

/// Only the last `#` after a space begins one.
fn without_comment(value: &str) -> &str {
    let comment = value.rfind(" #").max(value.rfind("\t#"));
    comment.map_or(value, |start| &value[..start])
}

fn unescaped(value: &str) -> String {
    let unescape = |escape: &Captures| match &escape[1] {
        "n" => "\n".to_owned(),
        "r" => "\r".to_owned(),
        other => other.to_owned(),
    };
    ESCAPE.replace_all(value, unescape).into_owned()
}

/// A name in capitals gives the value above it in the same file, or nothing.
fn expanded(value: &str, above: &BTreeMap<String, String>) -> String {
    let expand = |reference: &Captures| match (reference.get(1), reference.get(2)) {
        (Some(_), _) => reference[0][1..].to_owned(),
        (None, Some(name)) => above.get(name.as_str()).cloned().unwrap_or_default(),
        (None, None) => reference[0].to_owned(),
    };
    REFERENCE.replace_all(value, expand).into_owned()
}
