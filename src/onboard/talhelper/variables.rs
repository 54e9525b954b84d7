//! talhelper's `${VARIABLES}`, and which of the values that they give are secret.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::{Captures, Regex};

use kedge_base::problem::{Problem, Problems};
use kedge_base::yaml::{Kind, Node, Scalar, Value};
use kedge_model::Version;

/// `$$`, `$NAME`, or `${NAME}` with any default.
static VARIABLE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)\$(?:\$|(\w+)|\{(\w+)(?::?[-=]((?u:[^}])*))?\})").expect("a constant pattern")
});

#[derive(Default)]
pub struct Variables {
    /// Each with whether it is secret.
    values: BTreeMap<String, (String, bool)>,
    /// The values used so far that were encrypted or came from the environment, and those that hold
    /// one.
    pub secrets: BTreeSet<String>,
    /// Of the file in hand.
    unset: Vec<Problem>,
}

fn name_in<'a>(found: &Captures<'a>) -> Option<&'a str> {
    found.get(1).or(found.get(2)).map(|name| name.as_str())
}

impl Variables {
    /// A value may name those above it in the same file.
    pub fn learn(&mut self, talenv: &Node, is_secret: bool) -> Result<(), Problem> {
        let expected = || Problem::new("expected names and their values").at_line(talenv.line);
        let mut own = BTreeMap::<String, String>::new();
        for (name, value) in talenv
            .as_map()
            .ok_or_else(|| expected().hint("write each as `NAME: value`"))?
        {
            let earlier = |found: &Captures| {
                name_in(found)
                    .and_then(|name| own.get(name))
                    .map_or(&found[0], String::as_str)
                    .to_owned()
            };
            let value = value
                .as_text()
                .map(|text| VARIABLE.replace_all(text, earlier).into_owned());
            own.extend(value.map(|value| (name.clone(), value)));
        }
        self.values.extend(
            own.into_iter()
                .map(|(name, value)| (name, (value, is_secret))),
        );
        Ok(())
    }

    /// talhelper fills in the file's text, so quotes keep a value text. sops does not keep quotes.
    pub fn fill(&mut self, node: &mut Node, was_encrypted: bool) {
        let line = node.line;
        match &mut node.value {
            Value::List(items) => {
                for item in items.iter_mut() {
                    self.fill(item, was_encrypted);
                }
            }
            Value::Map(map) => {
                for (key, mut value) in std::mem::take(map) {
                    self.fill(&mut value, was_encrypted);
                    map.insert(self.substituted(&key, value.line), value);
                }
            }
            Value::Scalar(scalar) if scalar.text().contains('$') => {
                let text = self.substituted(scalar.text(), line);
                *scalar = if scalar.is_plain() || was_encrypted {
                    Scalar::plain(text)
                } else {
                    Scalar::new(text, Kind::Str)
                };
            }
            Value::Scalar(_) => {}
        }
    }

    pub fn substituted(&mut self, text: &str, line: u32) -> String {
        let filled = VARIABLE.replace_all(text, |found: &Captures| {
            let Some(name) = name_in(found) else {
                return "$".into();
            };
            let known = self
                .values
                .get(name)
                .cloned()
                .or_else(|| Some((std::env::var(name).ok()?, true)));
            match (known.filter(|(value, _)| !value.is_empty()), found.get(3)) {
                (Some((value, is_secret)), _) => {
                    if is_secret {
                        self.keep_secret(Some(&value));
                    }
                    value
                }
                (None, Some(default)) => default.as_str().into(),
                (None, None) => {
                    let problem =
                        Problem::new(format!("the variable {name} is not set")).at_line(line);
                    self.unset
                        .push(problem.hint("put it into talenv.yaml, or export it"));
                    String::new()
                }
            }
        });
        filled.into_owned()
    }

    /// Marks the values that hold a secret, however short that is; or with `is_secret`, all text.
    pub fn taint(&mut self, document: &mut Node, is_secret: bool) {
        document.each_scalar(&mut |node| {
            let scalar = node.as_scalar().filter(|scalar| {
                (is_secret && scalar.kind() == Kind::Str)
                    || self.secrets.iter().any(|it| scalar.text().contains(it))
            });
            self.keep_secret(scalar.map(Scalar::text));
        });
    }

    fn keep_secret(&mut self, value: Option<&str>) {
        self.secrets.extend(
            value
                .filter(|it| !it.is_empty() && it.parse::<Version>().is_err())
                .map(String::from),
        );
    }

    /// Fails for each variable that was missed since the last call.
    pub fn all_were_set(&mut self, file: &str) -> Result<(), Problems> {
        let unset = Vec::from_iter(self.unset.drain(..).map(|problem| problem.in_file(file)));
        if unset.is_empty() {
            Ok(())
        } else {
            Err(Problems(unset))
        }
    }
}
